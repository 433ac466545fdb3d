"""Fused products as MatMulInteger or ConvInteger and a rescaling, bit for bit."""

from onnx_ir import DataType, Value

from qpasses.graph.operators import attribute, input_at, operand
from qpasses.graph.quantization import is_single
from qpasses.graph.sizes import rank
from qpasses.ops import MICROSOFT
from qpasses.rewrite import EXACT, Builder, Const, QuantParams, any_of, known, lowering, require
from qpasses_rules.common.biases import plus
from qpasses_rules.lowering.operands import Coded, quantize
from qpasses_rules.lowering.products import ScaledProduct, per_column, per_output_column, per_row
from qpasses_rules.qdq.broadcast import broadcast
from qpasses_rules.qdq.parameters import optional, over, scalar, times
from qpasses_rules.qdq.zero_points import unless_zero

FLOAT = DataType.FLOAT


@lowering(any_of(f"{MICROSOFT}.DynamicQuantizeMatMul"), numerics=EXACT)
def lower_dynamic_quantize_matmul(b: Builder, x: Value) -> Value:
    """DynamicQuantizeMatMul is DynamicQuantizeLinear, then MatMulIntegerToFloat."""
    right, bias = Coded.at(b.root, 1), input_at(b.root, 4)
    return scaled_product(b, Coded(*b.multi("DynamicQuantizeLinear", 3, x)), right, bias)


@lowering(any_of(f"{MICROSOFT}.MatMulIntegerToFloat"), numerics=EXACT)
def matmul_integer_to_float_in_integers(b: Builder) -> Value:
    """MatMulIntegerToFloat is MatMulInteger, Cast, Mul and the Add of its bias.

    The two scales are multiplied first, as in the kernel. float16 is computed in float32, where
    the sums cannot overflow.
    """
    product = ScaledProduct.read(b)
    left, right = product.left, product.right
    factor = times(b, left.scale, per_output_column(b, right.scale, left.codes))
    return product.result(b, b.Mul(b.Cast(_sums(b, left, right), to=FLOAT), factor))


@lowering(any_of("QLinearMatMul"), numerics=EXACT)
def qlinear_matmul_in_integers(b: Builder) -> Value:
    """QLinearMatMul is MatMulInteger, then a rescaling by `a_scale * b_scale / y_scale`."""
    left, right = Coded.at(b.root, 0), Coded.at(b.root, 3)
    factor = times(b, per_row(b, left.scale), per_output_column(b, right.scale, left.codes))
    return _requantize(b, _sums(b, left, right), factor, output=6)


@lowering(any_of(f"{MICROSOFT}.QGemm"), numerics=EXACT)
def qgemm_in_integers(b: Builder) -> Value:
    """QGemm is MatMulInteger, the Add of its int32 bias, and a rescaling.

    Unlike in Gemm, `alpha` scales the bias too. Without an output scale the result is float.
    """
    left, right = _untransposed(b, 0, "transA"), _untransposed(b, 3, "transB")
    sums = plus(b, _sums(b, left, right), input_at(b.root, 6))
    alpha = b.constant(attribute(b.root, "alpha", 1.0), FLOAT)
    factor = times(b, times(b, alpha, scalar(b, left.scale)), per_column(b, right.scale))
    if input_at(b.root, 7) is None:
        return b.Mul(b.Cast(sums, to=FLOAT), factor)
    return _requantize(b, sums, factor, output=7)


@lowering(any_of("QLinearConv"), numerics=EXACT)
def qlinear_conv_in_integers(b: Builder) -> Value:
    """QLinearConv is ConvInteger, the Add of its int32 bias, and a rescaling.

    onnxruntime's ConvInteger takes one zero point for all the weights.
    """
    x, weight = Coded.at(b.root, 0), Coded.at(b.root, 3)
    shared = Const.of(weight.zero_point)
    if shared and shared.is_all(shared.array.flat[0]):
        weight = weight._replace(zero_point=b.constant(shared.array.flat[0]))
    require(is_single(weight.zero_point), "the weight's zero point varies by channel")
    zero_points = (optional(b, scalar, unless_zero(side.zero_point)) for side in (x, weight))
    sums = b.ConvInteger(x.codes, weight.codes, *zero_points, **b.root.attributes)
    channels = QuantParams(weight.scale, axis=1 - known(rank(weight.codes), "the rank is unknown"))
    if (bias := input_at(b.root, 8)) is not None:
        sums = b.Add(sums, broadcast(b, bias, channels, sums, DataType.INT32))
    factor = times(b, scalar(b, x.scale), broadcast(b, weight.scale, channels, sums, FLOAT))
    return _requantize(b, sums, factor, output=6)


def scaled_product(b: Builder, left: Coded, right: Coded, bias: Value | None) -> Value:
    """A MatMulIntegerToFloat, which each target then lowers its own way."""
    return b.op(
        f"{MICROSOFT}.MatMulIntegerToFloat",
        *(left.codes, right.codes, left.scale, right.scale, left.zero_point, right.zero_point),
        bias,
    )


def _sums(b: Builder, left: Coded, right: Coded) -> Value:
    rows = optional(b, per_row, unless_zero(left.zero_point))
    columns = optional(b, per_column, unless_zero(right.zero_point))
    return b.MatMulInteger(left.codes, right.codes, rows, columns)


def _requantize(b: Builder, sums: Value, factor: Value, output: int) -> Value:
    """Codes with the scale and zero point that the root takes from input `output` on."""
    scale, zero_point = operand(b.root, output), input_at(b.root, output + 1)
    require(is_single(scale), "the output is not quantized per tensor")
    steps = b.Mul(b.Cast(sums, to=FLOAT), over(b, factor, scalar(b, scale)))
    return quantize(b, steps, b.constant(1, FLOAT), zero_point)


def _untransposed(b: Builder, first: int, flag: str) -> Coded:
    x = Coded.at(b.root, first)
    if not attribute(b.root, flag):
        return x
    constant = Const.of(x.codes)
    codes = b.constant(constant.array.T) if constant else b.Transpose(x.codes, perm=[1, 0])
    return x._replace(codes=codes)
