"""Complete the units that onnxruntime's optimizer turns into integer kernels."""

from onnx_ir import Value

from qpasses.analysis.units import EIGHT_BIT, bias_after, dequantizer
from qpasses.graph.operators import operand, operator
from qpasses.graph.quantization import DEQUANTIZE
from qpasses.rewrite import EXACT, Builder, Dequantized, any_of, require, rule
from qpasses_rules.quantization.zero_points import default_zero_point


@rule(any_of(*DEQUANTIZE), numerics=EXACT)
def state_gemm_zero_points(b: Builder, x: Value) -> Value:
    """Write out the absent zero point of a Gemm's operand, without which it stays in float."""
    require(not any(b.root.inputs[2:]), "the zero point is stated")
    is_operand = any(
        (operator(user) == "Gemm" or (operator(user) == "MatMul" and bias_after(user)))
        and position < 2
        and dequantizer(operand(user, 1 - position))
        for user, position in b.root.outputs[0].uses()
    )
    require(is_operand and x.dtype in EIGHT_BIT, "it is no operand of an 8-bit Gemm")
    assert x.dtype is not None
    return b.like_root(x, operand(b.root, 1), default_zero_point(b.root, x.dtype))


@rule(lambda op, x: op.QuantizeLinear(op.Softmax(x), _allow_other_inputs=True), numerics=EXACT)
def keep_softmax_in_float(b: Builder, x: Dequantized) -> Value:
    """Part a Softmax from its quantizer with an Abs, which changes no probability.

    onnxruntime would fuse the unit into QLinearSoftmax, a scalar loop that is several times
    slower than the float kernel with its conversions, and that rounds differently.
    """
    require(x.codes.dtype in EIGHT_BIT, "the codes are not 8-bit integers")
    return b.like_root(b.Abs(operand(b.root)), *b.root.inputs[1:])
