"""Symmetric Q/DQ, which is all that TensorRT and MIGraphX run in integers.

No GPU was measured. The CPU's rates stand in, to tell large layers from small ones.
"""

from qpasses_rules.quantize import forms
from qpasses_rules.quantize.machine import Machine
from qpasses_rules.quantize.planner import MachinePlanner
from qpasses_rules.targets.onnxruntime.costs import RATES

TENSORRT_PLANNER = MachinePlanner(
    ["tensorrt", "migraphx"], Machine(RATES, forms.STATIC[:2], has_tables=False, is_symmetric=True)
)
