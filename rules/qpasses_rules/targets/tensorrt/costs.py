"""Symmetric Q/DQ, which is all that TensorRT and MIGraphX run in integers.

No GPU was measured. The CPU's rates stand in, to tell large layers from small ones.
"""

from qpasses_rules import quantize
from qpasses_rules.quantize.conditioning import Conditioning
from qpasses_rules.quantize.machine import Machine
from qpasses_rules.quantize.planner import MachinePlanner
from qpasses_rules.quantize.schemes import (
    StaticQDQ,
)
from qpasses_rules.targets.onnxruntime.costs import RATES

TENSORRT_PLANNER = MachinePlanner(
    ["tensorrt", "migraphx"],
    Machine(
        RATES.vnni,
        [StaticQDQ(kind, is_symmetric=True) for kind in (Conditioning.NONE, Conditioning.SMOOTHED)],
        [quantize.quantize_matmul, quantize.quantize_unit, quantize.quantize_product],
    ),
)
