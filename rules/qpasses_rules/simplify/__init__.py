"""Rewrites that suit every runtime and leave quantization as it is."""

from qpasses.rewrite import steps_in
from qpasses_rules.qdq.zero_points import fold_symmetric_zero_points
from qpasses_rules.simplify import (
    activations,
    arithmetic,
    casts,
    clamps,
    control_flow,
    decoder_inputs,
    elementwise,
    folding,
    gemm,
    layers,
    no_ops,
    normalization,
    padding,
    reductions,
    redundancy,
    reshapes,
    sequences,
    shape_arithmetic,
    slicing,
    transposes,
)

SIMPLIFY = (
    *steps_in(decoder_inputs),
    *steps_in(shape_arithmetic, folding, redundancy, no_ops, casts, arithmetic, clamps),
    *steps_in(transposes, elementwise, reshapes, slicing, reductions),
    *steps_in(sequences, control_flow, padding, layers, gemm, normalization, activations),
)

CLEAN_UP = (*SIMPLIFY, fold_symmetric_zero_points)
"""What every target starts from."""
