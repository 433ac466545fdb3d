"""Faster forms of ConvInteger.

Its kernel unfolds the input a few bytes at a time, packs both operands on every call, runs one
small product for each group, and leaves the scale and bias to three more passes over the result.
"""

from math import prod
from typing import Any

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import attribute
from qpasses.graph.structure import use_count
from qpasses.rewrite import EXACT, ROUNDING, Array, Builder, Const, known, require, rule
from qpasses_rules.common.borders import Padded, total_pads
from qpasses_rules.quantization.signedness import flipped
from qpasses_rules.speed.channels import Channels, ScaleProduct
from qpasses_rules.speed.kernels.layout import quantize_instead
from qpasses_rules.speed.kernels.projections import MATMUL_TO_FLOAT
from qpasses_rules.speed.kernels.windows import Windows

# With fewer channels than this, moving the data costs more than the matmul saves.
_WIDE = 32

# The most products for each output at which the float kernel is the faster, by the number of
# spatial axes. It has direct code for images alone.
_SHALLOW = {1: 8, 2: 160}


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


def _unsigned(codes: Array) -> Array:
    return flipped(codes) if codes.dtype == np.int8 else codes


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
    return conv_as_matmul(b, conv, x, w, zx, zw, scale)


def conv_as_matmul(
    b: Builder, conv: Node, x: Value, w: Const, zx: Value | None, zw: Const | None,
    scale: ScaleProduct,
) -> Value:  # fmt: skip
    """The scaled sums of a convolution with the attributes of `conv`, without its bias."""
    filters, channels, *kernel = w.shape
    require(attribute(conv, "group") == 1, "the convolution has groups")
    require(min(filters, channels) >= _WIDE, "the convolution has few channels")
    require(x.dtype == DataType.UINT8, "the input is not uint8")
    windows = known(Windows.of(conv, tuple(kernel)), "the padding depends on the input's size")
    spatial = range(2, len(w.shape))
    rows = windows.rows(b, b.Transpose(x, perm=[0, *spatial, 1]), channels, fill=zx)
    matrix = _unsigned(w.array).transpose(*spatial, 1, 0).reshape(-1, filters)
    zero = _unsigned(zw.array if zw else np.zeros((), w.dtype.numpy()))
    y = b.op(MATMUL_TO_FLOAT, rows, matrix, scale.activation, scale.weight_operand(b), zx, zero)
    return b.Transpose(y, perm=[0, spatial[-1], *range(1, spatial[-1])])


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
    narrow = channels == 1 or (channels < _WIDE and attribute(conv, "group") == 1)
    require(narrow, "a filter reads many channels")
    require(channels * prod(kernel) <= _SHALLOW.get(len(kernel), 0), "the filters are large")
    _require_one_layer(conv, real, w, scale)
    per_filter = [-1] + [1] * (len(w.shape) - 1)
    weight = b.Cast(w, to=DataType.FLOAT)
    if zw is not None:
        weight = b.Sub(weight, zw.array.astype(np.float32).reshape(per_filter))
    weight = b.Mul(weight, scale.weight.array.reshape(per_filter))
    return b.Conv(b.DequantizeLinear(x, scale.activation, zx), weight, **conv.attributes)
