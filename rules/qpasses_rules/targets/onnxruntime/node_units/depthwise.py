"""Which operators between two quantizers are quickest as an integer depthwise Conv.

That kernel has its channels last, like the convolutions around it.
"""

from math import prod
from typing import Any

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import attribute, input_at, operand
from qpasses.graph.quantization import Quantized
from qpasses.graph.sizes import dims, static_dims
from qpasses.ops import MICROSOFT
from qpasses.rewrite import (
    EXACT,
    ONE_STEP,
    ROUNDING,
    Array,
    Builder,
    Const,
    Dequantized,
    any_of,
    known,
    require,
    rule,
)
from qpasses.rewrite.steps import Replacement
from qpasses_rules.common.batch_norm import batch_norm_terms
from qpasses_rules.common.pools import has_whole_windows, is_padded
from qpasses_rules.lowering.qlinear import lower_qlinear_pool
from qpasses_rules.targets.onnxruntime.analysis.hazards import is_fine_enough
from qpasses_rules.targets.onnxruntime.analysis.node_units import (
    EIGHT_BIT,
    fits_accumulator,
    quantizer,
)
from qpasses_rules.targets.onnxruntime.node_units.operands import (
    any_layer,
    constant_bias,
    in_arithmetic,
)

_FACTOR_CODE = 127
"""Stands for a channel's whole factor. The larger it is, the finer the steps of the bias."""
_INTEGER_ALIGNMENT, _FLOAT_ALIGNMENT = 16, 4
"""The quick depthwise kernels on x86 take only multiples of these numbers of channels."""
_MANY_PRODUCTS = 12
"""From so many for each element of the input, the float kernel pays for the conversions."""


def _unit(node: Node, x: Dequantized) -> tuple[int, Quantized]:
    """The number of channels, and the quantizer of the result."""
    result = known(quantizer(node.outputs[0]), "it is not between uint8 quantizers")
    is_unit = all(
        codes.dtype == DataType.UINT8 and params.per_tensor and params.scale.dtype == DataType.FLOAT
        for codes, params in ((x.codes, x.params), (result.value, result.params))
    )
    require(is_unit, "it is not between uint8 quantizers")
    shape = dims(x.value) or ()
    channels = shape[1] if len(shape) > 2 and isinstance(shape[1], int) else None
    return known(channels, "the input is no image with a fixed number of channels"), result


def _depthwise(
    b: Builder, x: Value, codes: Array, scale: Array, bias: Value | None = None, **window: Any
) -> Value:
    zero_point = np.zeros(scale.shape, np.int8)
    axis = 0 if scale.ndim else None
    weight = b.DequantizeLinear(b.constant(codes.astype(np.int8)), scale, zero_point, axis=axis)
    return b.Conv(x, weight, bias, group=len(codes), **window)


def _in_float(b: Builder, parameter: Value) -> Const:
    """onnxruntime's quantizer stores a BatchNormalization's scale and bias as codes."""
    numbers = known(constant_bias(parameter), "a parameter is not constant")
    return known(Const.of(b.constant(numbers, DataType.FLOAT)), "a parameter is not constant")


def _is_global(pool: Node) -> bool:
    """onnxruntime hands such a window to its global kernel, which is quick."""
    image, kernel = (dims(operand(pool)) or ())[2:], attribute(pool, "kernel_shape")
    return list(image) == list(kernel) and not is_padded(pool)


@rule(any_of("AveragePool"), numerics=ROUNDING)
def average_pool_as_conv(b: Builder, x: Dequantized) -> Value:
    """Run a quantized AveragePool as a depthwise Conv with equal weights.

    onnxruntime would fuse the node unit into QLinearAveragePool, which is some ten times slower.
    """
    channels, _ = _unit(b.root, x)
    require(not _is_global(b.root), "the window is the whole image")
    require(has_whole_windows(b.root), "some windows count fewer elements")
    kernel = attribute(b.root, "kernel_shape")
    window = {
        name: b.root.attributes.get(name) for name in ("auto_pad", "dilations", "pads", "strides")
    }
    scale = np.asarray(1 / prod(kernel), np.float32)
    return _depthwise(b, x.value, np.ones((channels, 1, *kernel)), scale, bias=None, **window)


@rule(
    lambda op, x: op.QuantizeLinear(op.AveragePool(x, _outputs=["pool"]), _allow_other_inputs=True),
    numerics=EXACT,
)
def keep_average_pool_in_float(b: Builder, x: Dequantized, pool: Node) -> Value:
    """Part an AveragePool that no Conv can stand for from its quantizer, with `Max(-inf, y)`.

    The float kernel with its conversions is several times quicker than QLinearAveragePool, which
    also miscounts a window that overhangs the image.
    """
    require(x.codes.dtype in EIGHT_BIT, "the codes are not 8-bit integers")
    require(not _is_global(pool), "the window is the whole image")
    require(not has_whole_windows(pool), "a Conv can stand for it")
    return b.like_root(b.Max(-np.inf, pool.outputs[0]), *b.root.inputs[1:])


@rule(any_of(f"{MICROSOFT}.QLinearAveragePool"), numerics=ONE_STEP)
def unfuse_qlinear_average_pool(b: Builder, x: Value) -> Replacement:
    """Spell a QLinearAveragePool out as AveragePool between DQ and Q, for a quicker kernel."""
    require(not attribute(b.root, "channels_last"), "the channels come last")
    require(not _is_global(b.root), "the window is the whole image")
    return lower_qlinear_pool.function(b, x)


@rule(
    lambda op, x, scale, bias, mean, variance: op.BatchNormalization(
        x, scale, bias, mean, variance
    ),
    numerics=ROUNDING,
)
def batch_norm_as_conv(
    b: Builder, x: Dequantized, scale: Value, bias: Value, mean: Const, variance: Const
) -> Value:
    """Run a quantized BatchNormalization that follows no layer as a depthwise Conv of size 1.

    Each channel's factor becomes its weight's scale, so no number is rounded to a code. It has no
    integer kernel of its own, and the tensor would be transposed on the way in and out.
    """
    channels, result = _unit(b.root, x)
    sx, sy = (
        known(side.params.constant_scale, "a parameter is not constant") for side in (x, result)
    )
    gain, offset = (_in_float(b, parameter) for parameter in (scale, bias))
    factor, shift = batch_norm_terms(b.root, channels, gain, offset, mean, variance)
    sizes = np.where(factor == 0, np.abs(factor).max(), np.abs(factor))
    scales = (sizes / _FACTOR_CODE).astype(np.float32)
    step = np.abs(sx) * scales
    require(fits_accumulator(shift, step) and is_fine_enough(step, sy), "sums cannot hold the bias")
    shape = (channels, *[1] * (len(dims(x.value) or ()) - 1))
    codes = _FACTOR_CODE * np.sign(factor).reshape(shape)
    return _depthwise(b, x.value, codes, scales, b.constant(shift, DataType.FLOAT))


@rule(any_layer("Conv"), numerics=EXACT)
def keep_depthwise_conv_in_float(b: Builder, x: Dequantized, w: Dequantized) -> Value:
    """Part a depthwise Conv with a large window from its quantizer, if no quick kernel takes it.

    The general integer kernel is slower than the float one on x86, and in wasm it has no vector
    code at all. The weight keeps its codes, and is dequantized at load.
    """
    channels, _ = _unit(b.root, x)
    shape = static_dims(w.codes) or ()
    is_depthwise = len(shape) == 4 and shape[:2] == (channels, 1) and channels > 1
    require(is_depthwise and Const.of(w.codes), "it is no depthwise Conv of a stored 2-D window")
    require(channels % _INTEGER_ALIGNMENT, "the quick integer kernel takes these channels")
    require(channels % _FLOAT_ALIGNMENT == 0, "the quick float kernel does not take these channels")
    products = prod(shape[2:]) / prod(attribute(b.root, "strides") or ())
    require(products >= _MANY_PRODUCTS, "the window is too small to pay for the conversions")
    bias = input_at(b.root, 2)
    if stored := Dequantized.of(bias):
        bias = in_arithmetic(b, stored)
    return b.Max(-np.inf, b.like_root(x, in_arithmetic(b, w), bias))
