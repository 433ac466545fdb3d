"""The forms that onnxruntime's CPU provider runs in integers, and how quickly."""

from qpasses_rules.quantize import forms
from qpasses_rules.quantize.machine import Machine, Rates
from qpasses_rules.quantize.planner import MachinePlanner
from qpasses_rules.targets.onnxruntime.kernels.subpixel import subpixel_work

RATES = Rates(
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

ONNXRUNTIME_PLANNER = MachinePlanner(
    ["onnxruntime", "onnxruntime-arm"],
    Machine(
        RATES,
        (*forms.STATIC, forms.DYNAMIC, *forms.PER_TOKEN, *forms.INTEGER_BLOCKS),
        has_contrib=True,
        saturates=True,
        widens_halves=True,
        transposed_work=subpixel_work,
    ),
    preparation="onnxruntime",
    opset=14,
)
