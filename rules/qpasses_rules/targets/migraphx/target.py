"""What MIGraphX refuses or miscomputes, by its operator table and the source of its parser."""

from onnx_ir import DataType, Node

from qpasses.graph.constants import Const
from qpasses.graph.operators import attribute, input_at, operand
from qpasses.graph.quantization import QUANTIZE
from qpasses.graph.sizes import dims, product, rank
from qpasses_rules.lowering import QDQ_LOWERINGS
from qpasses_rules.qdq.signedness import symmetric_uint8_to_int8
from qpasses_rules.targets.migraphx.forms import (
    has_loose_layout,
    state_n_bits_layout,
    state_skip_epsilon,
    uint8_to_int8,
)
from qpasses_rules.targets.shared import conditions as where
from qpasses_rules.targets.shared.conditions import QUANTIZERS, microsoft, objects_to, types
from qpasses_rules.targets.shared.defaults import state_conv_zero_points
from qpasses_rules.targets.shared.narrow_types import widen_quantized_pair, widen_weight
from qpasses_rules.targets.shared.runtime import lacks, runtime_target

# ONNX's Attention and RotaryEmbedding would reach the parsers of onnxruntime's, which differ.
_MISSING = """
    AffineGrid Attention Bernoulli BitCast BitShift BitwiseNot BitwiseOr BitwiseXor BlackmanWindow
    CausalConvWithState CenterCropPad Col2Im Compress ConcatFromSequence CumProd DFT DeformConv
    DequantizePacked Det Expm1 GeGLU GroupedMatMul HammingWindow HannWindow ImageDecoder
    LinearAttention Log1p LogCumSumExp MaxRoiPool MaxUnpool MelWeightMatrix Mish Optional
    OptionalGetElement OptionalHasElement Pack RMSNormalization RegexFullMatch RotaryEmbedding STFT
    SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength
    SequenceMap SplitToSequence StringConcat StringNormalizer StringSplit SwiGLU Swish
    TensorScatter TfIdfVectorizer Unpack
"""
# It parses MatMulIntegerToFloat too, but subtracts the bias and mislays the scales.
_CONTRIB = """
    BiasGelu DequantizeLinear FastGelu Gelu GroupQueryAttention MatMulNBits QLinearAdd
    QLinearAveragePool QLinearConcat QLinearGlobalAveragePool QLinearLeakyRelu QLinearMul
    QLinearSigmoid QuantizeLinear QuickGelu SkipSimplifiedLayerNormalization
"""
_MAX_ATTENTION_INPUTS = 11
_SKIP_NORM = microsoft("SkipSimplifiedLayerNormalization")
_FOUR_BIT = types("int4 uint4")


def _has_dynamic_shape(node: Node) -> bool:
    return any(map(where.has_free_size, node.inputs[:2]))


def _is_not_plain_int8(matmul: Node) -> bool:
    """It subtracts zero points in int8, where they wrap, and takes an absent uint8 one for 128."""
    signed = all(operand(matmul, position).dtype == DataType.INT8 for position in range(2))
    return not signed or bool(where.has_input(2, 3)(matmul))


def _leaves_out_a_zero_point(conv: Node) -> bool:
    absent = [position for position in range(2) if input_at(conv, position + 2) is None]
    return absent == [0] or any(operand(conv, at).dtype == DataType.UINT8 for at in absent)


def _has_odd_size(node: Node) -> bool:
    packed = (value for value in node.inputs if value and value.dtype in _FOUR_BIT)
    sizes = (product(dims(value) or ()) for value in packed)
    return any(isinstance(size, int) and size % 2 for size in sizes)


def _has_unusual_packing(matmul: Node) -> bool:
    zero_points = input_at(matmul, 3)
    packed = zero_points is None or zero_points.dtype == DataType.UINT8
    return not packed or attribute(matmul, "bits", 4) != 4 or attribute(matmul, "block_size") < 16


def _has_unread_options(attention: Node) -> bool:
    """It throws on a softcap and on a twelfth input, and passes over the others in silence."""
    is_set = where.has_attribute("softcap", "smooth_softmax", "qk_output")(attention)
    return bool(is_set) or any(attention.inputs[9:]) or attribute(attention, "causal", 1) == 0


def _has_trailing_blanks(attention: Node) -> bool:
    return len(attention.inputs) > _MAX_ATTENTION_INPUTS


def _adds_more_than_a_like_skip(norm: Node) -> bool:
    """It adds the bias after normalizing instead of before, and does not broadcast ranks."""
    return input_at(norm, 3) is not None or rank(operand(norm)) != rank(operand(norm, 1))


def _resizes_unusually(resize: Node) -> bool:
    crops = attribute(resize, "coordinate_transformation_mode") == "tf_crop_and_resize"
    keeps_ratio = attribute(resize, "keep_aspect_ratio_policy", "stretch") != "stretch"
    return bool(crops or keeps_ratio or attribute(resize, "exclude_outside"))


def _has_computed_settings(pad: Node) -> bool:
    return any(value and Const.of(value) is None for value in pad.inputs[1:])


def _mirrors_free_size(pad: Node) -> bool:
    return attribute(pad, "mode") in ("reflect", "edge") and where.has_free_size(operand(pad))


def _has_mixed_types(quantize: Node) -> bool:
    return operand(quantize).dtype != operand(quantize, 1).dtype


MIGRAPHX = runtime_target(
    "migraphx",
    "signed forms that MIGraphX parses correctly and fuses, by its documents and source",
    first=[
        symmetric_uint8_to_int8,
        widen_quantized_pair,
        state_conv_zero_points,
        state_n_bits_layout,
        state_skip_epsilon,
    ],
    lowerings=QDQ_LOWERINGS,
    last=[widen_weight, uint8_to_int8],
    objections=[
        lacks(_MISSING),
        where.extensions(*microsoft(_CONTRIB)),
        where.lacks_types(types("int2 uint2 string")),
        # Before any other objection to it, so that no clean-up drops a zero point once stated.
        objects_to("ConvInteger", _leaves_out_a_zero_point, "leaves out a zero point"),
        objects_to(
            ("ConvInteger", "DynamicQuantizeLinear", "MatMulInteger"),
            _has_dynamic_shape,
            "has a free size",
        ),
        objects_to("MatMulInteger", _is_not_plain_int8, "is not int8 with zero point 0"),
        objects_to("QLinearMatMul", where.has_vector(1, 2, 4, 5), "is per channel"),
        objects_to((*QUANTIZERS, "Cast"), _has_odd_size, "has an odd number of 4-bit codes"),
        objects_to(
            (*QUANTIZE, "Cast"), lambda node: attribute(node, "saturate") == 0, "does not saturate"
        ),
        objects_to(microsoft("MatMulNBits"), _has_unusual_packing, "is not in plain 4-bit blocks"),
        objects_to(microsoft("MatMulNBits"), where.has_input(4, 5), "has a bias or group indices"),
        objects_to(
            microsoft("MatMulNBits"), has_loose_layout, "omits `bits` or has another layout"
        ),
        objects_to(microsoft("GroupQueryAttention"), _has_unread_options, "has options it lacks"),
        objects_to(microsoft("GroupQueryAttention"), _has_trailing_blanks, "has over 11 inputs"),
        objects_to(
            _SKIP_NORM, _adds_more_than_a_like_skip, "has a bias, or a skip of another rank"
        ),
        objects_to(_SKIP_NORM, where.omits("epsilon"), "omits `epsilon`"),
        objects_to(QUANTIZE, _has_mixed_types, "has a scale of another type than its input"),
        objects_to("Pad", lambda node: attribute(node, "mode") == "wrap", "wraps around"),
        objects_to("Pad", _has_computed_settings, "computes its amounts, value or axes"),
        objects_to("Pad", _mirrors_free_size, "reflects or repeats an edge, and has a free size"),
        objects_to("Resize", where.has_attribute("antialias"), "antialiases"),
        objects_to(
            "Resize", _resizes_unusually, "crops, keeps the aspect ratio or excludes outside"
        ),
        objects_to(
            microsoft("QLinearAveragePool QLinearGlobalAveragePool"),
            where.has_attribute("channels_last"),
            "has its channels last",
        ),
    ],
)
