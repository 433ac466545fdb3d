"""Rewrites that suit every runtime and leave quantization as it is."""

from qpasses.rewrite import EXACT, steps_in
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

SIMPLIFY_EXACT = tuple(step for step in SIMPLIFY if step.numerics == EXACT)
"""The steps that keep every bit."""

SIMPLIFY_ROUNDING = tuple(step for step in SIMPLIFY if step.numerics != EXACT)
"""The steps that may change float rounding."""
