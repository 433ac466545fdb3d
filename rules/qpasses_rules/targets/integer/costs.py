"""Static int8 throughout, which is all that the integer target can lower."""

from qpasses_rules import quantize
from qpasses_rules.quantize.machine import Machine
from qpasses_rules.quantize.planner import MachinePlanner
from qpasses_rules.quantize.schemes import (
    StaticQDQ,
)
from qpasses_rules.targets.onnxruntime.costs import RATES

INTEGER_PLANNER = MachinePlanner(
    ["integer"],
    Machine(RATES.vnni, [StaticQDQ()], quantize.QDQ_RULES, has_float=False, widens_halves=True),
)
