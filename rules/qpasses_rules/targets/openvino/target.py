"""What OpenVINO's CPU plug-in refuses or miscomputes. The tests run each form on it."""

from dataclasses import replace
from math import inf, prod

from onnx_ir import Node

from qpasses.graph.operators import attribute, input_at, operand, producer, weight_position
from qpasses.graph.quantization import DEQUANTIZE, QUANTIZE, QuantParams
from qpasses.graph.sizes import rank
from qpasses.rewrite import Const
from qpasses_rules.lowering import in_qdq, preferring
from qpasses_rules.simplify.one_position import compute_one_position
from qpasses_rules.targets.openvino import codes, post_ops, saturation
from qpasses_rules.targets.openvino.channels import (
    regroups_channels,
    shield_channel_arithmetic,
    shifts_across_channels,
)
from qpasses_rules.targets.openvino.concat import concatenate_unsigned, joins_signed_codes
from qpasses_rules.targets.openvino.forms import average_by_convolution, state_matmul_zero_points
from qpasses_rules.targets.openvino.pointwise import matmuls_as_convolutions
from qpasses_rules.targets.openvino.weights import (
    InnerScale,
    matrix_of,
    scale_input_instead_of_weight,
    spread_blocks,
)
from qpasses_rules.targets.shared import conditions as where
from qpasses_rules.targets.shared.conditions import (
    ARITHMETIC,
    QUANTIZERS,
    microsoft,
    objects_to,
    stored,
    types,
)
from qpasses_rules.targets.shared.defaults import state_conv_zero_points, state_rotary_layout
from qpasses_rules.targets.shared.narrow_types import look_up_float8_weight, widen_weight
from qpasses_rules.targets.shared.padding import may_crop_by_a_size, pad_by_gather, wraps
from qpasses_rules.targets.shared.runtime import lacks, runtime_target
from qpasses_rules.targets.shared.squeeze import omits_axes, state_squeeze_axes

_MISSING = """
    Bernoulli BitCast CausalConvWithState CumProd DequantizePacked Det Expm1 GeGLU GroupedMatMul
    ImageDecoder LinearAttention Log1p LogCumSumExp MelWeightMatrix OptionalGetElement
    OptionalHasElement Pack RegexFullMatch StringConcat StringNormalizer StringSplit SwiGLU
    TfIdfVectorizer Unpack
"""
_CONTRIB = """
    Attention BiasGelu DequantizeLinear EmbedLayerNormalization FastGelu FusedConv FusedGemm
    FusedMatMul GatherBlockQuantized Gelu GroupQueryAttention MatMulIntegerToFloat MatMulNBits
    MultiHeadAttention QuantizeLinear QuickGelu RotaryEmbedding SkipLayerNormalization
    SkipSimplifiedLayerNormalization
"""


def _is_constant_operand(quantize: Node) -> bool:
    pairs = where.readers(quantize, *DEQUANTIZE) if Const.of(operand(quantize)) else []
    return any(where.readers(dequantize, *ARITHMETIC) for dequantize in pairs)


def _folds_a_mask(quantize: Node) -> bool:
    """It folds the arithmetic before a quantizer into its range, which float32 cannot then hold."""
    barrier = where.origin(operand(quantize), ARITHMETIC, "Max")
    if barrier and (floor := Const.of(operand(barrier))) and floor.is_all(-inf):
        return False
    return bool(where.reads_a_mask(2**18)(quantize))


def _has_negative_scale(quantize: Node) -> bool:
    scale = QuantParams.of(quantize).constant_scale
    return scale is not None and bool((scale < 0).any())


def _is_laid_out_across_its_layer(dequantize: Node) -> bool:
    """Scales belong along a weight's output channels, and blocks along the other axis."""
    params, weight = QuantParams.of(dequantize), dequantize.outputs[0]
    if params.per_tensor or rank(weight) != 2 or not Const.of(operand(dequantize)):
        return False
    sources = [dequantize, *where.readers(dequantize, "Transpose")]
    layers = [layer for source in sources for layer in where.readers(source, "Gemm", "MatMul")]
    summed_axes = {int(turned) for matrix, turned in map(matrix_of, layers) if matrix is weight}
    return any((params.axis % 2 == axis) != bool(params.block_size) for axis in summed_axes)


def _stacks_rows_for_a_matmul(quantize: Node) -> bool:
    """It would give each concatenated part a zero point of its own, and fail to compile."""
    if (concat := producer(operand(quantize), "Concat")) is None:
        return False
    if attribute(concat, "axis") in (-1, (rank(operand(concat)) or 0) - 1):
        return False
    layers = where.reached(quantize, DEQUANTIZE, "Gemm", "MatMul", "QLinearMatMul")
    weights = (operand(layer, weight_position(layer) or 1) for layer in layers)
    return where.has_zero_point(quantize) and any(map(stored, weights))


def _embeds_patches(quantize: Node) -> bool:
    """With a free batch size, it scrambles the patches that a class token is put before."""
    if not producer(operand(quantize), "Conv") or not where.has_free_size(operand(quantize)):
        return False
    joins = where.reached(quantize, (*QUANTIZERS, "Flatten", "Reshape", "Transpose"), "Concat")
    parts = (part for concat in joins for part in concat.inputs if part)
    return any(where.origin(part, QUANTIZERS, "Expand") for part in parts)


def _precedes_a_constant_per_head(quantize: Node) -> bool:
    """It would fuse the constant into the integer matmul as if heads were its output channels."""
    if not producer(operand(quantize), "MatMul") or rank(operand(quantize)) != 4:
        return False
    steps = where.reached(quantize, DEQUANTIZE, *ARITHMETIC)
    shapes = (one.shape for step in steps for value in step.inputs if (one := stored(value)))
    return any(len(shape) > 2 and prod(shape) == shape[-3] > 1 for shape in shapes)


def _squeezes_free_sizes(squeeze: Node) -> bool:
    return omits_axes(squeeze) and where.has_free_size(operand(squeeze))


def _has_computed_table(gather: Node) -> bool:
    return Const.of(operand(gather)) is None


def _skips_a_zero_point(node: Node) -> bool:
    return input_at(node, 2) is None and input_at(node, 3) is not None


def _has_unusual_activation(gemm: Node) -> bool:
    return attribute(gemm, "activation") not in ("LeakyRelu", "Relu")


_LEGAL = runtime_target(
    "openvino",
    "what OpenVINO loads and computes correctly",
    runtime="openvino",
    first=[
        compute_one_position,
        concatenate_unsigned,
        state_conv_zero_points,
        state_matmul_zero_points,
        state_rotary_layout,
        scale_input_instead_of_weight,
        spread_blocks,
        average_by_convolution,
        shield_channel_arithmetic,
        codes.shield_dequantized,
        codes.shield_normalization,
        post_ops.shield_post_op,
        state_squeeze_axes,
    ],
    # Its integer kernels are built from Q/DQ node units.
    lowerings=preferring(
        in_qdq.qlinear_conv_in_qdq,
        in_qdq.qlinear_matmul_in_qdq,
        in_qdq.qgemm_in_qdq,
        in_qdq.matmul_integer_to_float_in_qdq,
    ),
    last=[
        pad_by_gather,
        widen_weight,
        look_up_float8_weight,
        saturation.halve_filters,
        saturation.shield_saturating_layer,
    ],
    objections=[
        lacks(_MISSING),
        where.extensions(*microsoft(_CONTRIB)),
        where.lacks_types(types("int2 uint2 float8e4m3fnuz float8e5m2fnuz")),
        objects_to(QUANTIZE, where.has_codes(types("int16 uint16")), "has 16-bit codes"),
        objects_to(QUANTIZE, _has_negative_scale, "has a negative scale"),
        objects_to(
            QUANTIZE, _is_constant_operand, "quantizes a constant for elementwise arithmetic"
        ),
        objects_to(QUANTIZE, _folds_a_mask, "reads a mask far outside its range"),
        objects_to(QUANTIZE, joins_signed_codes, "has int8 codes between a Concat and a Conv"),
        objects_to(
            QUANTIZE, _stacks_rows_for_a_matmul, "is asymmetric between a Concat and a matmul"
        ),
        objects_to(QUANTIZE, codes.follows_a_float_extreme, "is asymmetric after a float extreme"),
        objects_to(QUANTIZE, _embeds_patches, "quantizes patches that are joined to a class token"),
        objects_to(
            QUANTIZE, _precedes_a_constant_per_head, "lies between a matmul and a constant per head"
        ),
        objects_to(QUANTIZERS, where.has_short_block, "has a short last block"),
        objects_to(
            DEQUANTIZE, _is_laid_out_across_its_layer, "scales a weight along the wrong axis"
        ),
        objects_to(("Gemm", "MatMul"), InnerScale.at, "has a weight scaled along the summed axis"),
        objects_to(
            "AveragePool", codes.averages_padded_codes, "averages padding into asymmetric codes"
        ),
        objects_to("Pad", codes.pads_asymmetric_codes, "pads asymmetric codes"),
        objects_to("Pad", may_crop_by_a_size, "has an amount that is negative for some sizes"),
        objects_to("Pad", wraps, "wraps around"),
        objects_to(
            codes.REDUCTIONS, codes.reduces_with_shared_zero_point, "has a shared zero point"
        ),
        objects_to(("ReduceMean", "ReduceSum"), codes.sums_across_rows, "sums codes across rows"),
        objects_to(
            codes.NORMALIZATIONS,
            codes.normalizes_codes,
            "normalizes codes with too small an epsilon",
        ),
        objects_to("Clip", codes.clips_away_from_zero, "clips codes to a range without 0"),
        objects_to("MatMul", codes.multiplies_a_vector_of_codes, "has a 1-D quantized operand"),
        objects_to("Squeeze", _squeezes_free_sizes, "omits `axes` where a size is free"),
        objects_to(
            ("Add", "Sub"), shifts_across_channels, "shifts across channels that were scaled"
        ),
        objects_to(
            post_ops.BY_CHANNEL, post_ops.is_misapplied, "may follow a Conv of one position"
        ),
        objects_to("Reshape", regroups_channels, "regroups channels after arithmetic on each"),
        objects_to(("ConvInteger", "MatMulInteger"), _skips_a_zero_point, "has a blank input"),
        objects_to(("QLinearConv", "QLinearMatMul"), where.has_vector(4, 5), "is per channel"),
        objects_to(
            ("QLinearConv", "QLinearMatMul", *microsoft("MatMulIntegerToFloat")),
            saturation.hides_large_weights,
            "has weights that saturate without VNNI",
        ),
        objects_to("QLinearMatMul", where.has_vector_operand(0, 3), "has a 1-D operand"),
        objects_to(
            microsoft("MatMulIntegerToFloat"), where.has_vector(2), "has several input scales"
        ),
        objects_to(microsoft("Attention"), where.has_attribute("scale"), "has a scale of its own"),
        objects_to(microsoft("RotaryEmbedding"), where.omits("interleaved"), "omits `interleaved`"),
        objects_to(microsoft("GatherBlockQuantized"), _has_computed_table, "has a computed table"),
        objects_to(microsoft("GroupQueryAttention"), where.has_free_batch, "may cache padded rows"),
        objects_to(microsoft("FusedGemm"), _has_unusual_activation, "has an unusual activation"),
        objects_to(
            microsoft("FusedMatMul"),
            where.has_attribute("transBatchA", "transBatchB"),
            "transposes batch axes",
        ),
    ],
)
OPENVINO = replace(_LEGAL, stages=[*_LEGAL.stages, [matmuls_as_convolutions]])
