"""QuantizeLinear and DequantizeLinear as plain arithmetic, bit for bit."""

from onnx_ir import DataType, Value

from qpasses.graph.quantization import DEQUANTIZE, QUANTIZE
from qpasses.rewrite import EXACT, Builder, QuantParams, any_of, known, lowering, require
from qpasses_rules.quantization.broadcast import broadcast
from qpasses_rules.quantization.zero_points import is_zero

FLOAT = DataType.FLOAT


@lowering(any_of(*DEQUANTIZE), numerics=EXACT)
def lower_dequantize(b: Builder, x: Value) -> Value:
    """DequantizeLinear is `(x - zero_point) * scale`.

    The arithmetic is float32 whatever the output type, and subtracts before it multiplies.
    """
    params = QuantParams.of(b.root)
    real = b.cast(x, FLOAT)
    if params.zero_point is not None and not is_zero(params.zero_point):
        require(x.dtype != DataType.INT32, "int32 codes have a zero point")
        real = b.Sub(real, broadcast(b, params.zero_point, params, x, FLOAT))
    real = b.Mul(real, broadcast(b, params.scale, params, x, FLOAT))
    return b.cast(real, b.root.outputs[0].dtype or FLOAT)


@lowering(any_of(*QUANTIZE), numerics=EXACT)
def lower_quantize(b: Builder, x: Value) -> Value:
    """QuantizeLinear is `clip(round(x / scale) + zero_point)`.

    It divides, since multiplying by the reciprocal flips near-ties, and rounds before it adds.
    """
    params = QuantParams.of(b.root)
    codes = known(b.root.outputs[0].dtype, "the code type is unknown")
    steps = b.Round(b.Div(b.cast(x, FLOAT), broadcast(b, params.scale, params, x, FLOAT)))
    if params.zero_point is not None and not is_zero(params.zero_point):
        steps = b.Add(steps, broadcast(b, params.zero_point, params, x, FLOAT))
    return b.Cast(b.Clip(steps, codes.min, codes.max), to=codes)
