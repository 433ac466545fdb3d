"""Complete the units that onnxruntime's optimizer turns into integer kernels."""

from onnx_ir import Value

from qpasses.analysis.units import EIGHT_BIT, bias_after, dequantizer
from qpasses.graph.operators import operand, operator
from qpasses.graph.quantization import DEQUANTIZE
from qpasses.rewrite import EXACT, Builder, any_of, require, rule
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
