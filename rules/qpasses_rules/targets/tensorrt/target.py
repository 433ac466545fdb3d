"""What TensorRT refuses, by the operator table and importer of onnx-tensorrt 10.15."""

from onnx_ir import DataType, Node

from qpasses.graph.operators import operand, operator
from qpasses.graph.quantization import DEQUANTIZE, QUANTIZE, Quantized, QuantParams, code_type
from qpasses.graph.sizes import dims, product, rank
from qpasses.rewrite import Const, steps_in
from qpasses_rules.lowering import QDQ_LOWERINGS, in_integers, quantizers, sums
from qpasses_rules.qdq.signedness import symmetric_uint8_to_int8
from qpasses_rules.targets.shared import conditions as where
from qpasses_rules.targets.shared.codes import float_bias, move_dequantized
from qpasses_rules.targets.shared.conditions import QUANTIZERS, objects_to, types
from qpasses_rules.targets.shared.objections import no_integer_products, standard_only, without
from qpasses_rules.targets.shared.runtime import lacks, runtime_target
from qpasses_rules.targets.tensorrt.operators import RESTRICTIONS
from qpasses_rules.targets.tensorrt.weights import (
    cast_by_dequantizing,
    center_weight,
    omits_axis,
    state_quantization_axis,
)

_MISSING = """
    AffineGrid Bernoulli BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CenterCropPad Col2Im
    Compress ConcatFromSequence DFT Det ImageDecoder MaxRoiPool MaxUnpool MelWeightMatrix
    Multinomial NegativeLogLikelihoodLoss Optional OptionalGetElement OptionalHasElement
    RegexFullMatch SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert
    SequenceLength SequenceMap SoftmaxCrossEntropyLoss SplitToSequence StringConcat
    StringNormalizer StringSplit Swish TfIdfVectorizer Unique
"""
_OPSETS = range(9, 25)
_FOUR_BIT = types("int4 float4e2m1")
_CODES = _FOUR_BIT | types("int8 float8e4m3fn")
_OUTPUT_CHANNEL_AXES = {"Conv": 0, "ConvTranspose": 1}

# Arithmetic would be exact, but would quietly turn an int8 engine into a float one.
_IN_FLOAT = {
    quantizers.lower_quantize,
    quantizers.lower_dequantize,
    quantizers.lower_dynamic_quantize,
    *steps_in(in_integers, sums),
} - {in_integers.lower_dynamic_quantize_matmul}


def _unknown_operator(node: Node) -> str | None:
    """Any operator outside `ai.onnx` but a plug-in: a `trt` domain, or a `plugin_version`."""
    if node.domain.partition(".")[0] == "trt" or "plugin_version" in node.attributes:
        return None
    if not node.domain and node.version not in _OPSETS:
        return f"is at opset {node.version}, outside {_OPSETS[0]} to {_OPSETS[-1]}"
    return standard_only(node)


def _unknown_codes(node: Node) -> str | None:
    """A quantizer whose codes are of a type that it has no kernel for."""
    codes = code_type(node) if operator(node) in QUANTIZERS else None
    return None if codes is None or codes in _CODES else f"has {codes.name.lower()} codes"


def _computes_on_codes(node: Node) -> str | None:
    """Any other operator that works on codes."""
    if node.domain or node.op_type in (*QUANTIZERS, "Constant", "Identity", "Shape", "Size"):
        return None
    refused = _CODES if node.op_type == "Cast" else _CODES | {DataType.UINT8}
    if refused.isdisjoint(where.types_at(node)):
        return None
    return "works on codes, which only quantizers may"


def _has_unusual_scale(node: Node) -> bool:
    scale = QuantParams.of(node).constant_scale
    return scale is not None and not (scale > 0).all()


def _has_odd_size(node: Node) -> bool:
    size = product(dims(operand(node)) or (2,))
    return code_type(node) in _FOUR_BIT and isinstance(size, int) and size % 2 == 1


def _has_wide_blocks(node: Node) -> bool:
    return bool(QuantParams.of(node).block_size) and code_type(node) not in _FOUR_BIT


def _is_activation(node: Node) -> bool:
    quantized = Quantized.of(operand(node))
    return not Const.of(quantized.source if quantized else operand(node))


def _is_fine_grained_activation(node: Node) -> bool:
    coarse = QuantParams.of(node).per_tensor and code_type(node) != DataType.INT4
    return not coarse and _is_activation(node)


def _scales_input_channels(dequantize: Node) -> bool:
    params, weight = QuantParams.of(dequantize), dequantize.outputs[0]
    return not params.per_tensor and any(
        operand(conv, 1) is weight
        and params.axis % (rank(weight) or 1) != _OUTPUT_CHANNEL_AXES[conv.op_type]
        for conv in where.readers(dequantize, *_OUTPUT_CHANNEL_AXES)
    )


TENSORRT = runtime_target(
    "tensorrt",
    "signed symmetric Q/DQ with float biases, by TensorRT's documents",
    first=[
        float_bias,
        symmetric_uint8_to_int8,
        center_weight,
        cast_by_dequantizing,
        state_quantization_axis,
    ],
    lowerings=[step for step in QDQ_LOWERINGS if step not in _IN_FLOAT],
    last=[move_dequantized],
    objections=[
        _unknown_operator,
        lacks(_MISSING),
        no_integer_products,
        without("DynamicQuantizeLinear", reason="quantizes at run time"),
        _unknown_codes,
        _computes_on_codes,
        where.lacks_types(types("int16 uint16 uint32 uint64 string")),
        objects_to(
            QUANTIZERS, where.has_computed_parameters, "has parameters that are not constant"
        ),
        objects_to(QUANTIZERS, where.has_zero_point, "has a zero point other than 0"),
        objects_to(QUANTIZERS, _has_unusual_scale, "has a scale that is not positive"),
        objects_to(QUANTIZERS, _has_wide_blocks, "has blocks of codes wider than 4 bits"),
        objects_to(QUANTIZERS, where.has_short_block, "has a short last block"),
        objects_to(QUANTIZERS, _has_odd_size, "has an odd number of 4-bit codes"),
        objects_to(QUANTIZE, _is_fine_grained_activation, "is an activation per axis or in int4"),
        objects_to(DEQUANTIZE, _scales_input_channels, "scales a convolution's input channels"),
        objects_to(QUANTIZERS, omits_axis, "omits `axis`, which TensorRT takes for 0"),
        *RESTRICTIONS,
    ],
    advice="Quantize the float model again: static Q/DQ, symmetric int8, with float biases",
)
