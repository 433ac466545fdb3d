"""The quantizers as plain arithmetic, bit for bit."""

from collections.abc import Callable, Sequence

from onnx_ir import DataType, Value

from qpasses.graph.constants import is_constant
from qpasses.graph.operators import attribute, operand
from qpasses.graph.quantization import DEQUANTIZE, QUANTIZE
from qpasses.graph.sizes import dims
from qpasses.rewrite import EXACT, Builder, Const, QuantParams, any_of, known, lowering, require
from qpasses_rules.qdq.broadcast import broadcast, reshaped, whole_blocks
from qpasses_rules.qdq.zero_points import unless_zero

FLOAT = DataType.FLOAT
_FIRST_OPSET_WITH_AXIS = 13
_FIRST_OPSET_WITH_PRECISION = 23

_Align = Callable[[Value, DataType], Value]
"""Gives a parameter in a type, and in the shape that pairs it with the tensor at hand."""


@lowering(any_of(*DEQUANTIZE), numerics=EXACT)
def lower_dequantize(b: Builder, x: Value) -> Value:
    """DequantizeLinear is `(x - zero_point) * scale`.

    The arithmetic is float32 whatever the output type, and subtracts before it multiplies.
    int32 codes subtract as integers, since float32 cannot hold them all.
    """
    real = dequantize_by_arithmetic(b, x, QuantParams.of(b.root))
    return b.cast(real, known(b.root.outputs[0].dtype, "the output type is unknown"))


@lowering(any_of(*QUANTIZE), numerics=EXACT)
def lower_quantize(b: Builder, x: Value) -> Value:
    """QuantizeLinear is `clip(round(x / scale) + zero_point)`, or a Cast of `x / scale` to float8.

    It divides, since multiplying by the reciprocal flips near-ties, and rounds before it adds.
    The division is float32 up to opset 22; from 23 it has the type of `precision`, else of the
    scale.
    """
    params = QuantParams.of(b.root)
    codes = known(b.root.outputs[0].dtype, "the code type is unknown")
    zero_point = unless_zero(params.zero_point)
    # Float codes take only 0, which ONNX would add and onnxruntime ignores.
    require(codes.is_integer() or not Const.of(zero_point), "float codes have a zero point")
    if codes.bitwidth < 8:
        b.require_opset(21, "a Cast to 4 bits")

    def quantize(real: Value, align: _Align) -> Value:
        steps = _divide(b, real, params.scale, align)
        if not codes.is_integer():
            return steps
        steps = b.Round(steps)
        if zero_point is not None:
            steps = b.Add(steps, align(zero_point, FLOAT))
        return b.Clip(steps, codes.min, codes.max)

    saturate = None if codes.is_integer() else attribute(b.root, "saturate")
    return b.Cast(_elementwise(b, x, params, quantize), to=codes, saturate=saturate)


@lowering(lambda op, x: op.DynamicQuantizeLinear(x), numerics=EXACT)
def lower_dynamic_quantize(b: Builder, x: Value) -> Sequence[Value]:
    """DynamicQuantizeLinear spreads the range of `x`, widened to hold 0, over the uint8 codes.

    A range of nothing but 0 gets the scale 1. The zero point is the code of `-low`.
    """
    low = b.Min(b.ReduceMin(x, keepdims=0), 0.0)
    high = b.Max(b.ReduceMax(x, keepdims=0), 0.0)
    scale = b.Where(b.Less(low, high), b.Div(b.Sub(high, low), 255.0), 1.0)
    zero_point = b.QuantizeLinear(b.Neg(low), scale)
    return b.QuantizeLinear(x, scale, zero_point), scale, zero_point


@lowering(any_of(*QUANTIZE, *DEQUANTIZE), numerics=EXACT)
def standardize_quantizer(b: Builder, x: Value) -> Value:
    """onnxruntime's own QuantizeLinear and DequantizeLinear are ONNX's, with more types sooner.

    Its QuantizeLinear divides in float32, which ONNX's has to be told from opset 23. It also
    takes a scale per axis before opset 13, where ONNX's has no `axis` yet.
    """
    params = QuantParams.of(b.root)
    lacks_axis = b.opset < _FIRST_OPSET_WITH_AXIS and not params.per_tensor
    require(b.root.domain or lacks_axis, "it is a standard quantizer already")
    divides_narrower = b.opset >= _FIRST_OPSET_WITH_PRECISION and params.scale.dtype != FLOAT
    precision = FLOAT if b.root.op_type == "QuantizeLinear" and divides_narrower else None
    return b.op(b.root.op_type, *b.root.inputs, precision=precision, **params.attributes)


def dequantize_by_arithmetic(b: Builder, codes: Value, params: QuantParams) -> Value:
    """The real values in float32. The zero point may be fractional."""
    zero_point = unless_zero(params.zero_point)

    def dequantize(steps: Value, align: _Align) -> Value:
        if zero_point is not None:
            steps = b.Sub(steps, align(zero_point, subtracted_as))
        return b.Mul(b.cast(steps, FLOAT), align(params.scale, FLOAT))

    subtracted_as = DataType.INT32 if codes.dtype == DataType.INT32 else FLOAT
    return _elementwise(b, b.cast(codes, subtracted_as), params, dequantize)


def _elementwise(
    b: Builder, x: Value, layout: QuantParams, compute: Callable[[Value, _Align], Value]
) -> Value:
    if (shapes := whole_blocks(dims(x), layout)) is None:
        return compute(x, lambda parameter, dtype: broadcast(b, parameter, layout, x, dtype))
    blocks, per_block = shapes

    def align(parameter: Value, dtype: DataType) -> Value:
        # Blocked parameters are large enough to be worth storing in their own type.
        stays_narrow = is_constant(parameter)
        return b.cast(reshaped(b, parameter, per_block, None if stays_narrow else dtype), dtype)

    return b.Reshape(compute(b.Reshape(x, blocks), align), dims(x))


def _divide(b: Builder, x: Value, scale: Value, align: _Align) -> Value:
    """The quotient in float32, rounded as the root's precision rounds it."""
    precision = FLOAT
    if not b.root.domain and b.opset >= _FIRST_OPSET_WITH_PRECISION:
        stated = attribute(b.root, "precision")
        precision = DataType(stated) if stated else operand(b.root, 1).dtype or FLOAT
    # A float32 quotient rounded to a narrower type is that type's own quotient.
    working = DataType.DOUBLE if precision == DataType.DOUBLE else FLOAT
    dividend, divisor = b.cast(x, precision), align(scale, precision)
    quotient = b.Div(b.cast(dividend, working), b.cast(divisor, working))
    return b.cast(b.cast(quotient, precision), FLOAT)
