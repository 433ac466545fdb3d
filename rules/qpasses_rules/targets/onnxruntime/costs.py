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

# Both were measured on an Intel Xeon (Ice Lake), the first with its AVX-512 hidden.
_AVX2 = Rates(
    float_product=0.0202,
    int8_product=0.0119,
    block_product=0.021,
    float_depthwise=0.046,
    int8_depthwise=0.087,
    weight_byte=0.088,
    block=1.5,
    element=0.22,
    conversion=0.82,
    node=440,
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
