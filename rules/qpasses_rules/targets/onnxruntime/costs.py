"""The forms that onnxruntime's CPU provider runs in integers, and how quickly."""

from qpasses_rules import quantize
from qpasses_rules.quantize.conditioning import Conditioning
from qpasses_rules.quantize.costs import Rates, RatesByCpu
from qpasses_rules.quantize.machine import Machine
from qpasses_rules.quantize.planner import MachinePlanner
from qpasses_rules.quantize.schemes import (
    DynamicInt8,
    IntegerBlocks,
    PerTokenInt8,
    StaticInt8,
)
from qpasses_rules.targets.onnxruntime.kernels.subpixel import subpixel_work

_VNNI = Rates(
    float_product=0.0086,
    int8_product=0.0025,
    block_product=0.0075,
    float_depthwise=0.021,
    int8_depthwise=0.022,
    weight_byte=0.039,
    block=0.65,
    element=0.12,
    conversion=0.36,
    node=300,
)
"""Measured on an AMD EPYC with AVX-512 VNNI."""
RATES = RatesByCpu(avx2=_VNNI, vnni=_VNNI, arm=_VNNI)

# No blocks have 8 bits, which onnxruntime loads only since 1.22.
_SCHEMES = (
    *(StaticInt8(kind, saturates=True) for kind in Conditioning),
    DynamicInt8(),
    PerTokenInt8(Conditioning.SMOOTHED),
    PerTokenInt8(Conditioning.ROTATED),
    IntegerBlocks(Conditioning.ROTATED, bits=4, block=64),
    IntegerBlocks(Conditioning.SMOOTHED, bits=4, block=128),
    IntegerBlocks(Conditioning.ROTATED, bits=4, block=128),
)
_RULES = (
    *quantize.QDQ_RULES,
    quantize.quantize_windows,
    quantize.quantize_attention,
    quantize.quantize_lstm,
    quantize.quantize_steps,
    quantize.raise_accuracy_level,
)

ONNXRUNTIME_PLANNER = MachinePlanner(
    ["onnxruntime", "onnxruntime-arm"],
    Machine(
        RATES,
        _SCHEMES,
        _RULES,
        widens_halves=True,
        transposed_work=subpixel_work,
    ),
    preparation="onnxruntime",
    opset=14,
)
