"""The default target."""

from qpasses.rewrite import Target
from qpasses_rules.quantization.zero_points import fold_symmetric_zero_points
from qpasses_rules.simplify import SIMPLIFY
from qpasses_rules.simplify.adjacency import invites_lossy_fusion
from qpasses_rules.simplify.idle_units import drop_idle_units
from qpasses_rules.simplify.int8_pairs import shares_int8_pair, unshares_table_pair
from qpasses_rules.speed.floats.residuals import residual_as_sum

CLEAN_UP = (*SIMPLIFY, fold_symmetric_zero_points)

GENERIC = Target(
    "generic",
    "cleaned up for any runtime: same opset, no new domain, same quantization",
    stages=[[drop_idle_units], CLEAN_UP, [residual_as_sum]],
    vetoes=[invites_lossy_fusion, shares_int8_pair, unshares_table_pair],
)
