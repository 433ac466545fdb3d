"""The default target."""

from qpasses.rewrite import Target
from qpasses_rules.quantization.zero_points import fold_symmetric_zero_points
from qpasses_rules.simplify import SIMPLIFY

CLEAN_UP = (*SIMPLIFY, fold_symmetric_zero_points)

GENERIC = Target(
    "generic",
    "cleaned up for any runtime: same opset, no new domain, same quantization",
    stages=[CLEAN_UP],
)
