"""Q/DQ forms, for any runtime that fuses them. Its rates are taken to be onnxruntime's."""

from qpasses_rules import quantize
from qpasses_rules.quantize.conditioning import Conditioning
from qpasses_rules.quantize.machine import Machine
from qpasses_rules.quantize.planner import MachinePlanner
from qpasses_rules.quantize.schemes import (
    StaticQDQ,
)
from qpasses_rules.targets.onnxruntime.costs import RATES

QDQ_PLANNER = MachinePlanner(
    ["qdq", "standard", "openvino", "opencv", "tract"],
    Machine(
        RATES,
        [StaticQDQ(kind, saturates=True) for kind in Conditioning],
        quantize.QDQ_RULES,
        widens_halves=True,
    ),
)
