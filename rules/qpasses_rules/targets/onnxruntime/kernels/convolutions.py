"""Faster forms of ConvInteger.

Its kernel unfolds the input a few bytes at a time, packs both operands on every call, runs one
small product for each group, and leaves the scale and bias to three more passes over the result.
"""

from math import prod
from typing import Any

import numpy as np
from onnx_ir import Node, Value

from qpasses.graph.operators import attribute
from qpasses.graph.sizes import dims, product
from qpasses.graph.structure import use_count
from qpasses.rewrite import (
    EXACT,
    ROUNDING,
    Builder,
    Const,
    QuantParams,
    require,
    rule,
)
from qpasses_rules.common.borders import Padded, total_pads
from qpasses_rules.lowering.quantizers import dequantize_by_arithmetic
from qpasses_rules.targets.onnxruntime.channels import Channels, ScaleProduct
from qpasses_rules.targets.onnxruntime.kernels.layout import (
    has_channels_last_neighbour,
    quantize_instead,
)
from qpasses_rules.targets.onnxruntime.kernels.windows import WIDE, conv_as_matmul

# On its own a layer gains up to this many outputs a channel, or with windows this many channels.
_FEW_POSITIONS, _VERY_WIDE = 144, 128

# With this many products for each output, unfolding is most of what the kernel does.
_DEEP = 2048

# The most products for each output at which the float kernel is the faster, by the number of
# spatial axes. It has direct code for images alone.
_SHALLOW = {1: 8, 2: 160}
_SHALLOW_ON_WAVEFORMS = 16


def _dynamic_conv(op: Any, x: Any, w: Any, zw: Any) -> Any:
    codes, _, zero = op.DynamicQuantizeLinear(x, _outputs=["codes", "scale", "zero"])
    return op.ConvInteger(codes, w, zero, zw)


def _scaled_conv(op: Any, x: Any, w: Any, zx: Any, zw: Any, scale: Any) -> Any:
    sums = op.ConvInteger(x, w, zx, zw, _outputs=["conv"])
    return op.Mul(op.Cast(sums, _outputs=["real"]), scale)


def _require_one_layer(conv: Node, real: Value, w: Const, scale: ScaleProduct) -> None:
    require(use_count(conv.outputs[0]) == use_count(real) == 1, "the sums have another reader")
    channels = Channels(w.shape[0], len(w.shape), axis=1)
    require(channels.fit(scale.value), "the scale is not per channel")


@rule(_dynamic_conv, numerics=EXACT)
def pad_into_dynamic_conv(
    b: Builder, x: Padded, w: Value, zw: Value | None, codes: Value, scale: Value, zero: Value
) -> Value:
    """Fold a border of zeros into the ConvInteger behind a DynamicQuantizeLinear.

    The quantizer's range includes 0 with or without the border, and it maps 0 to the zero point,
    which is what the convolution pads with.
    """
    require(x.fill == 0, "the border is not 0")
    require(use_count(codes) == 1, "the codes have another reader")
    pads = total_pads(b, x)
    inner, inner_zero = quantize_instead(b, x.source, scale, zero)
    return b.like_root(inner, w, inner_zero, zw, pads=pads, auto_pad=None)


@rule(_scaled_conv, numerics=EXACT)
def integer_conv_as_matmul(
    b: Builder, x: Value, w: Const, zx: Value | None, zw: Const | None, scale: ScaleProduct,
    conv: Node, real: Value,
) -> Value:  # fmt: skip
    """Run ConvInteger, Cast and Mul as a fused integer matmul over windows, channels last.

    The integer sums are the same, as padding with the zero point adds nothing to them. The weight
    becomes uint8, because a matmul with int8 may saturate where ConvInteger does not. onnxruntime
    cancels the Transposes between one such layer and the next.
    """
    _require_one_layer(conv, real, w, scale)
    gains = _gains_alone(conv, w) or has_channels_last_neighbour(x, b.root)
    require(gains, "its Transposes would cost more")
    return conv_as_matmul(b, conv, x, w, zx, zw, scale)


def _gains_alone(conv: Node, w: Const) -> bool:
    """Whether packing the weight once, or gathering its windows, pays for two Transposes."""
    positions = product(shape[2:]) if (shape := dims(conv.outputs[0])) else None
    if isinstance(positions, int) and positions <= _FEW_POSITIONS:
        return True
    is_strided = max(attribute(conv, "strides", [1])) > 1
    is_large = w.shape[1] >= _VERY_WIDE or prod(w.shape[1:]) >= _DEEP
    return prod(w.shape[2:]) > 1 and (is_strided or is_large)


@rule(_scaled_conv, numerics=EXACT)
def split_integer_conv_groups(
    b: Builder, x: Value, w: Const, zx: Value | None, zw: Const | None, scale: ScaleProduct,
    conv: Node, real: Value,
) -> Value:  # fmt: skip
    """Give each group of a deep ConvInteger a layer of its own, which can then become a matmul.

    The positional convolution of a speech encoder is one. Groups share nothing but the scale.
    """
    (filters, channels, *kernel), groups = w.shape, attribute(conv, "group")
    is_deep = min(filters // groups, channels) >= WIDE and channels * prod(kernel) >= _DEEP
    require(groups > 1 and is_deep, "it has no wide and deep groups")
    require(scale.weight.size == 1 and not (zw and zw.size > 1), "the weight has several scales")
    _require_one_layer(conv, real, w, scale)
    parts = b.multi("Split", groups, x, split=[channels] * groups, axis=1)
    sums = [
        b.like(conv, part, b.constant(weight), zx, zw, group=None)
        for part, weight in zip(parts, np.split(w.array, groups), strict=True)
    ]
    return b.Concat(*(b.Mul(b.Cast(part, to=real.dtype), scale.value) for part in sums), axis=1)


@rule(_scaled_conv, numerics=ROUNDING)
def narrow_integer_conv_in_float(
    b: Builder, x: Value, w: Const, zx: Value | None, zw: Const | None, scale: ScaleProduct,
    conv: Node, real: Value,
) -> Value:  # fmt: skip
    """Run a depthwise or narrow ConvInteger with the float kernel, on the same codes.

    The input is still quantized, and the weight stays 8-bit in the file. It is dequantized by
    Cast, Sub and Mul, which onnxruntime folds at load, as it does not fold DequantizeLinear.
    """
    _, channels, *kernel = w.shape
    require(scale.is_dynamic, "the input is quantized statically")
    narrow = channels == 1 or (channels < WIDE and attribute(conv, "group") == 1)
    require(narrow, "a filter reads many channels")
    is_waveform = channels == len(kernel) == attribute(conv, "group") == 1
    limit = _SHALLOW_ON_WAVEFORMS if is_waveform else _SHALLOW.get(len(kernel), 0)
    require(channels * prod(kernel) <= limit, "the filters are large")
    _require_one_layer(conv, real, w, scale)
    params = QuantParams(scale.weight_operand(b), zw.value if zw else None, axis=0)
    weight = dequantize_by_arithmetic(b, w.value, params)
    return b.Conv(b.DequantizeLinear(x, scale.activation, zx), weight, **conv.attributes)
