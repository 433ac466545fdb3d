"""Weight-only forms, which keep every activation on the GPU. They are chosen by size."""

from qpasses_rules.quantize import forms
from qpasses_rules.quantize.machine import Machine
from qpasses_rules.quantize.planner import MachinePlanner
from qpasses_rules.targets.onnxruntime.costs import RATES

WEBGPU_PLANNER = MachinePlanner(
    ["webgpu"], Machine(RATES, forms.WEIGHT_ONLY, has_int8_activations=False, is_timed=False)
)
