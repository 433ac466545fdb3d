"""The forms that onnxruntime's CPU provider runs in integers, and how quickly."""

from qpasses_rules import quantize
from qpasses_rules.quantize.conditioning import Conditioning
from qpasses_rules.quantize.machine import Machine
from qpasses_rules.quantize.planner import MachinePlanner
from qpasses_rules.quantize.rates import Rates, RatesByCpu
from qpasses_rules.quantize.schemes import (
    DynamicInt8,
    IntegerBlocks,
    PerTokenInt8,
    StaticInt8,
)
from qpasses_rules.targets.onnxruntime.kernels.subpixel import subpixel_work

# Measured on an AMD EPYC (Zen 3), and on an Intel Xeon (Ice Lake).
_AVX2 = Rates(
    float_product=0.0208,
    int8_product=0.0106,
    block_product=0.0207,
    float_depthwise=0.043,
    int8_depthwise=0.063,
    weight_byte=0.073,
    block=0.85,
    element=0.21,
    conversion=0.64,
    node=490,
)
_VNNI = Rates(
    float_product=0.0117,
    int8_product=0.0033,
    block_product=0.0122,
    float_depthwise=0.032,
    int8_depthwise=0.041,
    weight_byte=0.077,
    block=0.8,
    element=0.22,
    conversion=0.75,
    node=440,
)
RATES = RatesByCpu(_AVX2, _VNNI, arm=_VNNI)
"""ARM's are borrowed, not measured: like VNNI, its SDOT does four products in place of one."""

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
