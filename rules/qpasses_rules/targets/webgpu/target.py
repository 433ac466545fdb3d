"""What leaves the GPU on onnxruntime's WebGPU provider, and the steps that keep it there."""

from onnx_ir import DataType, Node

from qpasses.graph.operators import attribute, input_at, operand, operator
from qpasses.graph.quantization import DEQUANTIZE, QUANTIZE
from qpasses.rewrite import Const, Quantized, Target, steps_in
from qpasses_rules.lowering import QDQ_LOWERINGS, quantizers, sums
from qpasses_rules.lowering.imports import drop_unused_imports
from qpasses_rules.qdq.pairs import cancel_dequantize_quantize
from qpasses_rules.simplify import CLEAN_UP
from qpasses_rules.targets.shared import conditions as where
from qpasses_rules.targets.shared.centering import center_before_normalizing, no_large_mean
from qpasses_rules.targets.shared.codes import float_bias, move_dequantized
from qpasses_rules.targets.shared.conditions import microsoft, objects_to, types
from qpasses_rules.targets.shared.objections import no_integer_products, without
from qpasses_rules.targets.shared.runtime import FALLBACKS
from qpasses_rules.targets.webgpu import activations, convolutions, forms, recurrent, weights

_CONTRIB = """
    Attention BiasGelu FastGelu FusedConv GatherBlockQuantized Gelu GroupQueryAttention MatMulBnb4
    MatMulNBits MultiHeadAttention QMoE QuickGelu RotaryEmbedding SkipLayerNormalization
    SkipSimplifiedLayerNormalization
"""
_DEQUANTIZED_TYPES = types("int4 uint4 int8 uint8 int32")
_LAST_DEQUANTIZE_OPSET = 23

# A quantizer in arithmetic would hide from the stage that drops it.
_TO_QDQ = [
    step
    for step in QDQ_LOWERINGS
    if step is quantizers.standardize_quantizer or step not in steps_in(quantizers, sums)
]


def _quantizes_inside(quantize: Node) -> bool:
    """Codes that only leave the model are made on the CPU, where the result goes anyway."""
    return bool(quantize.outputs[0].uses())


def _works_on_codes(node: Node) -> str | None:
    """Any operator that works on the codes of an activation."""
    reads_codes = any(map(Quantized.of, node.inputs))
    is_allowed = operator(node) in (*DEQUANTIZE, "Shape", "Size")
    return "works on the codes of an activation" if reads_codes and not is_allowed else None


def _has_no_kernel(dequantize: Node) -> bool:
    is_late = (dequantize.version or 0) > _LAST_DEQUANTIZE_OPSET
    is_unusual = is_late or operand(dequantize).dtype not in _DEQUANTIZED_TYPES
    return is_unusual and not Quantized.of(operand(dequantize))


def _is_int32_bias(dequantize: Node) -> bool:
    return operand(dequantize).dtype == DataType.INT32 and bool(Const.of(operand(dequantize)))


def _has_bytes(matmul: Node) -> bool:
    return bool(attribute(matmul, "bits") == 8)


def _has_float_zero_points(matmul: Node) -> bool:
    zero_points = input_at(matmul, 3)
    return zero_points is not None and zero_points.dtype != DataType.UINT8


WEBGPU = Target(
    "webgpu",
    "every layer on onnxruntime's WebGPU provider: float activations, quantized weights (lossy)",
    stages=[
        (activations.drop_bias_quantizer, recurrent.drop_lstm_quantizers),
        (
            *CLEAN_UP,
            *(float_bias, weights.quantize_weight_ahead, weights.gather_unsigned),
            *(weights.dequantize_before_transposing, weights.split_bytes_into_nibbles),
            *(*_TO_QDQ, move_dequantized, cancel_dequantize_quantize),
        ),
        (activations.drop_activation_quantizer, activations.drop_dynamic_quantizer),
        (*CLEAN_UP, activations.drop_repeated_clip),
        (weights.matmul_as_n_bits, weights.gather_table_as_bytes, center_before_normalizing),
        [convolutions.pad_channels_to_fours],
        (quantizers.lower_dequantize, *steps_in(sums), *CLEAN_UP, drop_unused_imports),
    ],
    objections=[
        where.extensions(*microsoft(_CONTRIB)),
        no_integer_products,
        without("DynamicQuantizeLinear", reason="quantizes, which only the CPU can"),
        objects_to(QUANTIZE, _quantizes_inside, "quantizes, which only the CPU can"),
        _works_on_codes,
        no_large_mean,
        objects_to("Conv", convolutions.reads_threes, "has channels that are read in threes"),
        objects_to(DEQUANTIZE, _has_no_kernel, "has no GPU kernel for its type and opset"),
        objects_to(DEQUANTIZE, _is_int32_bias, "dequantizes a bias on every run"),
        objects_to(microsoft("MatMulNBits"), _has_float_zero_points, "has float zero points"),
        objects_to(microsoft("MatMulNBits"), _has_bytes, "has 8 bits, which onnxruntime-web lacks"),
        objects_to(microsoft("Attention"), where.has_input(3), "has a mask"),
        objects_to(microsoft("MultiHeadAttention"), where.has_input(4), "has a padding mask"),
    ],
    runtime="webgpu",
    fallbacks=(*steps_in(forms), *FALLBACKS),
    advice=(
        "`--why drop_activation_quantizer` says why a quantizer stays; "
        "or start from the float model, with `qpasses quantize --target webgpu`"
    ),
)
