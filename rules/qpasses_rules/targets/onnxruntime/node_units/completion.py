"""Complete the Q/DQ node units that onnxruntime should fuse."""

from onnx_ir import Node, Value

from qpasses.graph.operators import operand, operator
from qpasses.graph.quantization import DEQUANTIZE
from qpasses.rewrite import EXACT, ROUNDING, Builder, Dequantized, any_of, known, require, rule
from qpasses_rules.common.borders import Padded, total_pads
from qpasses_rules.qdq.zero_points import default_zero_point
from qpasses_rules.targets.onnxruntime.analysis.node_units import (
    EIGHT_BIT,
    bias_after,
    bias_of,
    dequantizer,
    fits_accumulator,
    has_kernel_bias,
)
from qpasses_rules.targets.onnxruntime.node_units.operands import (
    constant_bias,
    in_arithmetic,
    suits_a_kernel,
)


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


@rule(
    lambda op, x, w, bias: op.Conv(x, w, bias, _outputs=["layer"]),
    lambda op, x, w, bias: op.Gemm(x, w, bias, _outputs=["layer"]),
    lambda op, x, w, bias: op.Add(op.MatMul(x, w, _outputs=["layer"]), bias),
    numerics=EXACT,
)
def odd_bias_to_float(
    b: Builder, x: Dequantized, w: Dequantized, bias: Dequantized, layer: Node
) -> Value:
    """Hand onnxruntime in float a bias that is not int32 in steps of the layer's sums.

    It then quantizes the bias as its kernel needs. As it stands, such a bias keeps a Conv in
    float, and goes into QGemm with the wrong scale.
    """
    require(suits_a_kernel(layer), "no integer kernel takes these operands")
    require(bias_of(layer) is bias.value, "the addend is no bias")
    require(not has_kernel_bias(layer), "the bias suits the kernel")
    numbers = known(constant_bias(bias.value), "the bias or a scale is not constant")
    sx = known(x.params.constant_scale, "the bias or a scale is not constant")
    sw = known(w.params.constant_scale, "the bias or a scale is not constant")
    require(fits_accumulator(numbers, sx * sw), "the bias would overflow the sums")
    real = in_arithmetic(b, bias)
    return b.like_root(*(real if value is bias.value else value for value in b.root.inputs))


@rule(any_of("Conv"), numerics=ROUNDING)
def pad_into_quantized_conv(b: Builder, x: Dequantized) -> Value:
    """Fold a border of the zero point, which stands for 0, into the Conv that reads it."""
    padded = known(Padded.of(x.codes), "the codes have no border")
    zero_point = x.params.constant_zero_point
    is_zero = x.params.per_tensor and zero_point is not None and zero_point == padded.fill
    require(is_zero, "the border is not the zero point")
    real = b.like(x.node, padded.source, *x.node.inputs[1:])
    return b.like_root(real, *b.root.inputs[1:], pads=total_pads(b, padded), auto_pad=None)
