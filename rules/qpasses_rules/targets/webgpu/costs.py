"""Weight-only forms, which keep every activation on the GPU. They are chosen by size."""

from qpasses_rules import quantize
from qpasses_rules.quantize.conditioning import Conditioning
from qpasses_rules.quantize.machine import Machine
from qpasses_rules.quantize.planner import MachinePlanner
from qpasses_rules.quantize.schemes import (
    WeightOnly,
)
from qpasses_rules.targets.onnxruntime.costs import RATES

_SCHEMES = (
    WeightOnly(bits=8, block=128),
    WeightOnly(bits=4, block=32),
    WeightOnly(Conditioning.SMOOTHED, bits=4, block=32),
)
_RULES = (quantize.quantize_matmul, quantize.quantize_table, quantize.quantize_filters)

WEBGPU_PLANNER = MachinePlanner(["webgpu"], Machine(RATES.vnni, _SCHEMES, _RULES, is_timed=False))
