"""Faster forms of ConvInteger.

Its kernel unfolds the input a few bytes at a time, packs both operands on every call, runs one
small product for each group, and leaves the scale and bias to three more passes over the result.
"""

from math import prod
from typing import Any

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import attribute, operand, producer
from qpasses.graph.quantization import QUANTIZE, flipped
from qpasses.graph.sizes import dims, product, static_dims
from qpasses.graph.structure import use_count
from qpasses.rewrite import (
    EXACT,
    ROUNDING,
    Array,
    Builder,
    Const,
    QuantParams,
    known,
    require,
    rule,
)
from qpasses_rules.common.borders import Padded, total_pads
from qpasses_rules.lowering.quantizers import dequantize_by_arithmetic
from qpasses_rules.speed.channels import Channels, ScaleProduct
from qpasses_rules.speed.kernels.layout import nearby, quantize_instead
from qpasses_rules.speed.kernels.projections import MATMUL_TO_FLOAT
from qpasses_rules.speed.kernels.windows import Windows

# With fewer channels than this, moving the data costs more than the matmul saves.
_WIDE = 32

# On its own a layer gains up to this many outputs a channel, or with windows this many channels.
_FEW_POSITIONS, _VERY_WIDE = 144, 128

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
    y = conv_as_matmul(b, conv, x, w, zx, zw, scale)
    require(_gains_alone(conv, w) or _has_neighbour(x, b.root), "its Transposes would cost more")
    return y


def _gains_alone(conv: Node, w: Const) -> bool:
    """Whether packing the weight once, or gathering its windows, pays for two Transposes."""
    positions = product(shape[2:]) if (shape := dims(conv.outputs[0])) else None
    if isinstance(positions, int) and positions <= _FEW_POSITIONS:
        return True
    is_strided = max(attribute(conv, "strides", [1])) > 1
    return prod(w.shape[2:]) > 1 and (is_strided or w.shape[1] >= _VERY_WIDE)


def _has_neighbour(codes: Value, last: Node) -> bool:
    """Whether a layer next to this one is channels last, or will be."""
    quantize = producer(codes, "DynamicQuantizeLinear", *QUANTIZE)
    before = nearby([(operand(quantize) if quantize else codes).producer()], upward=True)
    after = nearby(last.successors(), upward=False)
    before += [one for node in before if node.op_type == "Cast" for one in node.predecessors()]
    after += [one for node in after if "Quantize" in node.op_type for one in node.successors()]
    return any(
        node.op_type == "Transpose" or (node.op_type == "ConvInteger" and _is_dense(node))
        for node in before + after
    )


def _is_dense(conv: Node) -> bool:
    shape = static_dims(operand(conv, 1))
    return attribute(conv, "group") == 1 and shape is not None and min(shape[:2]) >= _WIDE


def conv_as_matmul(
    b: Builder, conv: Node, x: Value, w: Const, zx: Value | None, zw: Const | None,
    scale: ScaleProduct,
) -> Value:  # fmt: skip
    """The scaled sums of a convolution with the attributes of `conv`, without its bias."""
    filters, channels, *kernel = w.shape
    require(_is_dense(conv), "the convolution has groups or few channels")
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
    params = QuantParams(scale.weight_operand(b), zw.value if zw else None, axis=0)
    weight = dequantize_by_arithmetic(b, w.value, params)
    return b.Conv(b.DequantizeLinear(x, scale.activation, zx), weight, **conv.attributes)
