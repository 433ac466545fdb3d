"""Integer products as float operators on dequantized operands."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from onnx_ir import DataType, Node, Value

from qpasses.graph.constants import is_constant
from qpasses.graph.operators import attribute, input_at, operand, operator, producer
from qpasses.graph.quantization import is_single
from qpasses.graph.sizes import dims, rank
from qpasses.graph.structure import sole_user
from qpasses.ops import MICROSOFT
from qpasses.rewrite import ONE_STEP, ROUNDING, Builder, any_of, known, lowering
from qpasses_rules.lowering.operands import Coded, attributes_except, centered, dequantize, quantize
from qpasses_rules.lowering.products import ScaledProduct, casts_to_float, per_column, per_row
from qpasses_rules.qdq.broadcast import reshaped
from qpasses_rules.qdq.parameters import optional, scalar, shape_of, times

FLOAT = DataType.FLOAT


@lowering(any_of(f"{MICROSOFT}.MatMulIntegerToFloat"), numerics=ROUNDING)
def matmul_integer_to_float_in_qdq(b: Builder) -> Value:
    """MatMulIntegerToFloat is MatMul of its dequantized operands, plus its bias.

    A scale of the right operand's columns commutes with the sum over its rows. Any other vector
    of scales multiplies the result. float16 is computed in float32, as in the kernel.
    """
    product = ScaledProduct.read(b)
    return product.result(b, _matmul(b, product.left, product.right))


@lowering(any_of("QLinearMatMul"), numerics=ONE_STEP)
def qlinear_matmul_in_qdq(b: Builder) -> Value:
    """QLinearMatMul is MatMul between DQ and Q.

    The kernel sums integers and scales once, so a result near a tie may round the other way.
    """
    real = _matmul(b, Coded.at(b.root, 0), Coded.at(b.root, 3))
    return quantize(b, real, operand(b.root, 6), input_at(b.root, 7))


@lowering(any_of("QLinearConv"), numerics=ONE_STEP)
def qlinear_conv_in_qdq(b: Builder) -> Value:
    """QLinearConv is Conv between DQ and Q.

    The weight's parameters run along axis 0, and the int32 bias has the scale `x_scale * w_scale`.
    """
    x, weight = Coded.at(b.root, 0), Coded.at(b.root, 3)
    operands = dequantize(b, x), dequantize(b, weight), _bias(b, 8, x, weight)
    real = b.Conv(*operands, **b.root.attributes)
    return quantize(b, real, operand(b.root, 6), input_at(b.root, 7))


@lowering(any_of(f"{MICROSOFT}.QGemm"), numerics=ONE_STEP)
def qgemm_in_qdq(b: Builder) -> Value:
    """QGemm is Gemm after DQ, and before Q if it has an output scale.

    Its `alpha` scales the bias too, so it is Gemm's `beta` as well.
    """
    left, right = Coded.at(b.root, 0), Coded.at(b.root, 3)
    columns = 0 if attribute(b.root, "transB") else 1
    operands = dequantize(b, left), dequantize(b, right, columns), _bias(b, 6, left, right)
    alpha = attribute(b.root, "alpha", 1.0)
    scaled = {} if alpha == 1 else {"alpha": alpha, "beta": alpha}
    real = b.Gemm(*operands, **scaled, **attributes_except(b.root, "alpha"))
    scale = input_at(b.root, 7)
    return real if scale is None else quantize(b, real, scale, input_at(b.root, 8))


@lowering(any_of("MatMulInteger", "ConvInteger"), numerics=ROUNDING)
def rescaled_sums_in_qdq(b: Builder, x: Value) -> list[Value]:
    """MatMulInteger or ConvInteger, Cast and Mul are the float operator on dequantized operands.

    This is what dynamic quantization writes. The factor is taken apart into one number for the
    left operand and one per output channel for the right; only their product matters.
    """
    rescaled = known(_Rescaled.after(b.root), "the sums are not just cast to float and scaled")
    left_scale, right_scale = _two_scales(b, rescaled.factor)
    weight, is_conv = operand(b.root, 1), b.root.op_type == "ConvInteger"
    channels = _along_channels(b, right_scale, weight, is_conv) if is_single(left_scale) else None
    channels = known(channels, "the factor is not per tensor or output channel")
    left = Coded(x, left_scale, input_at(b.root, 2))
    right = Coded(weight, channels, input_at(b.root, 3))
    if is_conv:
        real = b.Conv(dequantize(b, left), dequantize(b, right), **b.root.attributes)
    else:
        real = _matmul(b, left, right)
    b.also_replace(rescaled.result, real)
    return []


class _Rescaled(NamedTuple):
    """`result = Cast(sums) * factor`, which is all that reads the sums."""

    result: Value
    factor: Value

    @classmethod
    def after(cls, product: Node) -> _Rescaled | None:
        sums = product.outputs[0]
        cast = sole_user(sums)
        if cast is None or not casts_to_float(cast):
            return None
        mul = sole_user(cast.outputs[0])
        if mul is None or operator(mul) != "Mul" or mul.graph is not product.graph:
            return None
        factor = operand(mul, 1 if mul.inputs[0] is cast.outputs[0] else 0)
        return cls(mul.outputs[0], factor) if dims(mul.outputs[0]) == dims(sums) else None


def _two_scales(b: Builder, factor: Value) -> tuple[Value, Value]:
    if (product := producer(factor, "Mul")) is not None:
        first, second = operand(product), operand(product, 1)
        is_swapped = not is_single(first) or (is_single(second) and is_constant(first))
        return (second, first) if is_swapped else (first, second)
    one = b.constant(1, FLOAT)
    return (factor, one) if is_single(factor) and not is_constant(factor) else (one, factor)


def _along_channels(b: Builder, scale: Value, weight: Value, is_conv: bool) -> Value | None:
    """The scale as one number or a vector, if no other axis of the sums changes it."""
    shape, kernel = dims(scale), dims(weight)
    if shape is None or kernel is None:
        return None
    if all(size == 1 for size in shape):
        return scalar(b, scale)
    channels, trailing = (kernel[0], len(kernel) - 2) if is_conv else (kernel[-1], 0)
    expected = (1,) * (len(shape) - 1 - trailing) + (channels,) + (1,) * trailing
    return reshaped(b, scale, [-1]) if len(kernel) > 1 and shape == expected else None


def _matmul(b: Builder, left: Coded, right: Coded) -> Value:
    return b.MatMul(_matrix(b, left, per_row, -2), _matrix(b, right, per_column, -1))


def _matrix(b: Builder, x: Coded, lay_out: Callable[[Builder, Value], Value], axis: int) -> Value:
    """A dequantized operand of MatMul, whose parameters run along `axis`."""
    if all(len(shape_of(parameter)) <= 1 for parameter in x.parameters):
        return dequantize(b, x, axis)
    x = Coded(x.codes, lay_out(b, x.scale), optional(b, lay_out, x.zero_point))
    if all(len(shape_of(parameter)) <= 1 for parameter in x.parameters):
        return dequantize(b, x, axis)
    # DequantizeLinear has no form for parameters that differ from one batch to the next.
    return b.Mul(centered(b, x.codes, x.zero_point, FLOAT), b.cast(x.scale, FLOAT))


def _bias(b: Builder, position: int, x: Coded, weight: Coded) -> Value | None:
    """An int32 bias, dequantized with the scale of the sums."""
    if (bias := input_at(b.root, position)) is None:
        return None
    scale = times(b, scalar(b, x.scale), weight.scale)
    if is_single(scale) or (rank(bias) and shape_of(bias)[-1:] == dims(scale)):
        return dequantize(b, Coded(bias, scale, None), axis=-1)
    return b.Mul(b.Cast(bias, to=FLOAT), scale)  # One bias for many columns.
