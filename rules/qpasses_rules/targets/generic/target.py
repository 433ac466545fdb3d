"""The default target."""

from qpasses.rewrite import Target
from qpasses_rules.simplify import CLEAN_UP
from qpasses_rules.simplify.idle_units import drop_idle_units
from qpasses_rules.targets.onnxruntime.floats.residuals import residual_as_sum
from qpasses_rules.targets.onnxruntime.vetoes import (
    invites_lossy_fusion,
    shares_int8_pair,
    unshares_table_pair,
)

GENERIC = Target(
    "generic",
    "cleaned up for any runtime: same opset, no new domain, same quantization",
    stages=[[drop_idle_units], CLEAN_UP, [residual_as_sum]],
    vetoes=[invites_lossy_fusion, shares_int8_pair, unshares_table_pair],
)
