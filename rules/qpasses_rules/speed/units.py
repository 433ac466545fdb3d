"""Complete the units that onnxruntime should fuse, and break up those that it should not."""

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.analysis.units import (
    EIGHT_BIT,
    bias_after,
    dequantizer,
    has_kernel_bias,
    has_kernel_layout,
)
from qpasses.graph.operators import input_at, operand, operator, producer
from qpasses.graph.quantization import DEQUANTIZE, QUANTIZE
from qpasses.rewrite import (
    EXACT,
    ROUNDING,
    Builder,
    Dequantized,
    QuantParams,
    any_of,
    known,
    require,
    rule,
)
from qpasses_rules.quantization.signedness import flipped
from qpasses_rules.quantization.zero_points import default_zero_point
from qpasses_rules.simplify.padding import Padded, total_pads
from qpasses_rules.speed.layers import (
    LAYERS,
    constant_bias,
    fits_accumulator,
    in_arithmetic,
    layer,
    suits_a_kernel,
)
from qpasses_rules.speed.pairs import survives_rounding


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


@rule(layer(*LAYERS), numerics=EXACT)
def requantize_signed_operands(b: Builder, x: Dequantized, w: Dequantized) -> Value:
    """Give a layer a uint8 copy of an activation that has to stay int8, such as a model input.

    With the zero point 128 higher the new pair has the same grid, so it changes no value.
    """
    require(_is_signed_activation(x) or _is_signed_activation(w), "no activation is int8")
    require(suits_a_kernel(b.root), "no integer kernel takes these operands")

    def unsigned(real: Dequantized) -> Value:
        if not _is_signed_activation(real):
            return real.value
        params = _made_unsigned(b, real.params)
        return b.dequantize(b.quantize(real, params), params)

    return b.like_root(unsigned(x), unsigned(w), *b.root.inputs[2:])


@rule(any_of(*QUANTIZE), numerics=EXACT)
def requantize_signed_result(b: Builder, x: Node) -> Value:
    """Let a layer write uint8 where its result has to be int8, such as a model output."""
    params = QuantParams.of(b.root)
    require(b.root.outputs[0].dtype == DataType.INT8, "the result is not int8")
    require(operator(x) in LAYERS and suits_a_kernel(x), "no integer kernel takes these operands")
    require(_is_shiftable(params), "the quantizer is not a constant one per tensor")
    unsigned = _made_unsigned(b, params)
    real = b.dequantize(b.quantize(x.outputs[0], unsigned), unsigned)
    return b.like_root(real, *b.root.inputs[1:])


def _is_signed_activation(real: Dequantized) -> bool:
    source = real.codes
    while node := producer(source, "Transpose", *QUANTIZE):
        source = operand(node)
    is_signed = real.codes.dtype == DataType.INT8 and not source.is_initializer()
    return is_signed and _is_shiftable(real.params)


def _is_shiftable(params: QuantParams) -> bool:
    is_constant = params.per_tensor and params.constant_zero_point is not None
    return is_constant and survives_rounding(params, DataType.INT8)


def _made_unsigned(b: Builder, params: QuantParams) -> QuantParams:
    zero_point = np.asarray(params.constant_zero_point, np.int8)
    return QuantParams(params.scale, b.constant(flipped(zero_point)))


@rule(
    lambda op, x, w, bias: op.Conv(x, w, bias),
    lambda op, x, w, bias: op.Gemm(x, w, bias),
    numerics=EXACT,
)
def odd_bias_to_float(b: Builder, x: Dequantized, w: Dequantized, bias: Dequantized) -> Value:
    """Hand onnxruntime in float a bias that is not int32 in steps of the layer's sums.

    It then quantizes the bias as its kernel needs. As it stands, such a bias keeps a Conv in
    float, and goes into QGemm with the wrong scale.
    """
    require(suits_a_kernel(b.root), "no integer kernel takes these operands")
    require(not has_kernel_bias(b.root), "the bias suits the kernel")
    numbers = known(constant_bias(bias.value), "the bias or a scale is not constant")
    sx = known(x.params.constant_scale, "the bias or a scale is not constant")
    sw = known(w.params.constant_scale, "the bias or a scale is not constant")
    require(fits_accumulator(numbers, sx * sw), "the bias would overflow the sums")
    return b.like_root(x, w, in_arithmetic(b, bias))


@rule(layer(*LAYERS), numerics=EXACT)
def part_unsound_unit(b: Builder, x: Dequantized, w: Dequantized) -> Value:
    """Keep onnxruntime from fusing a layer that its integer kernels would get wrong.

    It takes a vector of weight scales to run along the output channels, and a Gemm's bias to be
    in steps of the sums, without always checking. Dequantized by arithmetic, the operands form no
    unit.
    """
    require({x.codes.dtype, w.codes.dtype} <= {*EIGHT_BIT}, "the codes are not 8-bit integers")
    require(not has_kernel_layout(b.root) or _has_misscaled_bias(b.root), "the unit is sound")
    return b.like_root(in_arithmetic(b, x), in_arithmetic(b, w), *b.root.inputs[2:])


def _has_misscaled_bias(node: Node) -> bool:
    operands = [Dequantized.of(input_at(node, position)) for position in range(3)]
    is_known = all(one and one.params.constant_scale is not None for one in operands)
    return node.op_type == "Gemm" and is_known and not has_kernel_bias(node)


@rule(any_of("Conv"), numerics=ROUNDING)
def pad_into_quantized_conv(b: Builder, x: Dequantized) -> Value:
    """Fold a border of the zero point, which stands for 0, into the Conv that reads it."""
    padded = known(Padded.of(x.codes), "the codes have no border")
    zero_point = x.params.constant_zero_point
    is_zero = x.params.per_tensor and zero_point is not None and zero_point == padded.fill
    require(is_zero, "the border is not the zero point")
    real = b.like(x.node, padded.source, *x.node.inputs[1:])
    return b.like_root(real, *b.root.inputs[1:], pads=total_pads(b, padded), auto_pad=None)


@rule(lambda op, x: op.QuantizeLinear(op.Softmax(x), _allow_other_inputs=True), numerics=EXACT)
def keep_softmax_in_float(b: Builder, x: Dequantized) -> Value:
    """Part a Softmax from its quantizer with an Abs, which changes no probability.

    onnxruntime would fuse the unit into QLinearSoftmax, a scalar loop that is several times
    slower than the float kernel with its conversions, and that rounds differently.
    """
    require(x.codes.dtype in EIGHT_BIT, "the codes are not 8-bit integers")
    return b.like_root(b.Abs(operand(b.root)), *b.root.inputs[1:])
