"""Rewrites that suit every runtime and leave quantization as it is."""

from qpasses.rewrite import steps_in
from qpasses_rules.simplify import no_ops, redundancy

SIMPLIFY = steps_in(redundancy, no_ops)
