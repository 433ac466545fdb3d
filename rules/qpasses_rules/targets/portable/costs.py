"""Q/DQ forms, for any runtime that fuses them. Its rates are taken to be onnxruntime's."""

from qpasses_rules.quantize import forms
from qpasses_rules.quantize.machine import Machine
from qpasses_rules.quantize.planner import MachinePlanner
from qpasses_rules.targets.onnxruntime.costs import RATES

QDQ_PLANNER = MachinePlanner(
    ["qdq", "standard", "openvino", "opencv", "tract"],
    Machine(RATES, forms.STATIC, saturates=True, widens_halves=True),
)
