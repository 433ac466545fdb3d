"""Rewrites that suit every runtime and leave quantization as it is."""

from qpasses.rewrite import EXACT, steps_in
from qpasses_rules.simplify import (
    arithmetic,
    casts,
    folding,
    no_ops,
    redundancy,
    reshapes,
    shape_arithmetic,
)

SIMPLIFY = steps_in(shape_arithmetic, folding, redundancy, no_ops, casts, arithmetic, reshapes)

SIMPLIFY_EXACT = tuple(step for step in SIMPLIFY if step.numerics == EXACT)
"""The steps that keep every bit."""

SIMPLIFY_ROUNDING = tuple(step for step in SIMPLIFY if step.numerics != EXACT)
