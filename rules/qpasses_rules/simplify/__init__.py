"""Rewrites that suit every runtime and leave quantization as it is."""

from qpasses.rewrite import steps_in
from qpasses_rules.simplify import (
    activations,
    arithmetic,
    casts,
    control_flow,
    folding,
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

SIMPLIFY = steps_in(
    shape_arithmetic, folding, redundancy, no_ops, casts, arithmetic, transposes, reshapes, slicing,
    reductions, sequences, control_flow, padding, layers, normalization, activations,
)  # fmt: skip
