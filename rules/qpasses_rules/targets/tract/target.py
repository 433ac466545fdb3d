"""What tract refuses or miscomputes. The tests run each form on it."""

from onnx_ir import DataType, Node

from qpasses.graph.elementwise import COMPARISONS
from qpasses.graph.operators import attribute, input_at, operand
from qpasses.graph.quantization import DEQUANTIZE, QUANTIZE, QuantParams, code_type
from qpasses.graph.sizes import dims, rank, static_size
from qpasses_rules.targets.shared import conditions as where
from qpasses_rules.targets.shared.centering import center_before_normalizing
from qpasses_rules.targets.shared.conditions import QUANTIZERS, microsoft, objects_to, types
from qpasses_rules.targets.shared.defaults import state_rotary_layout
from qpasses_rules.targets.shared.narrow_types import (
    look_up_float8_weight,
    widen_quantized_pair,
    widen_weight,
)
from qpasses_rules.targets.shared.padding import has_computed_amounts, pad_by_gather, wraps
from qpasses_rules.targets.shared.resizing import resize_by_gather, scales_by_axis
from qpasses_rules.targets.shared.runtime import lacks, runtime_target
from qpasses_rules.targets.shared.squeeze import omits_axes, state_squeeze_axes
from qpasses_rules.targets.tract import sizes, slices
from qpasses_rules.targets.tract.declarations import declare_for_tract
from qpasses_rules.targets.tract.forms import (
    crop_by_slice,
    crops,
    drop_unused_fill,
    has_unused_fill,
    state_code_type,
)

_MISSING = """
    AffineGrid Bernoulli BitCast CausalConvWithState CenterCropPad Col2Im CumProd DeformConv
    DequantizePacked Det Expm1 GeGLU GroupedMatMul ImageDecoder LinearAttention Log1p Loop LpPool
    MaxUnpool NegativeLogLikelihoodLoss OptionalHasElement Pack RegexFullMatch RoiAlign
    SoftmaxCrossEntropyLoss SplitToSequence StringConcat StringNormalizer StringSplit SwiGLU
    TensorScatter TfIdfVectorizer Unpack Upsample
"""
_CONTRIB = """
    BiasGelu DequantizeLinear FastGelu Gelu GroupQueryAttention MatMulNBits MultiHeadAttention
    QuantizeLinear QuickGelu RotaryEmbedding SkipLayerNormalization
    SkipSimplifiedLayerNormalization
"""
_JOINED = """
    Abs Cast Ceil Cos Elu Erf Exp Flatten Floor Gelu HardSwish Identity LeakyRelu Log Neg Reciprocal
    Reshape Round Sigmoid Sign Sin Slice Sqrt Squeeze Tanh Transpose Unsqueeze
"""
_LACKED_TYPES = """
    int2 uint2 int4 uint4 float8e4m3fn float8e4m3fnuz float8e5m2 float8e5m2fnuz bfloat16
"""

_overflows_int32 = where.reads_a_mask(2**30)


def _wraps_around(quantize: Node) -> bool:
    """It saturates to int32 first, and then adds the zero point."""
    return where.has_zero_point(quantize) and bool(_overflows_int32(quantize))


def _is_not_float32(node: Node) -> bool:
    return DataType.FLOAT16 in where.types_at(node)


def _feeds_quantized_softmax(dequantize: Node) -> bool:
    softmaxes = where.readers(dequantize, "LogSoftmax", "Softmax")
    return any(where.readers(softmax, *QUANTIZE) for softmax in softmaxes)


def _changes_sign(dequantize: Node) -> bool:
    """It joins the two into a table, and gives that the type of the first."""
    later = where.reached(dequantize, _JOINED.split(), *QUANTIZE)
    return any(code_type(quantize) != code_type(dequantize) for quantize in later)


def _multiplies_free_sizes(flatten: Node) -> bool:
    free, cut = (
        [not isinstance(size, int) for size in dims(operand(flatten)) or ()],
        attribute(flatten, "axis"),
    )
    return max(sum(free[:cut]), sum(free[cut:])) > 1


def _scales_a_free_size_by_a_fraction(resize: Node) -> bool:
    scales, x = scales_by_axis(resize) or {}, operand(resize)
    return any(static_size(x, axis) is None and scale % 1 for axis, scale in scales.items())


def _feeds_a_phase(stft: Node) -> bool:
    """PyTorch exports a phase as Atan of a quotient, which only rounding keeps from 0 / 0."""
    return bool(where.reached(stft, ("Gather", "Slice", "Split", "Squeeze", "Transpose"), "Div"))


def _has_batched_zero_point(matmul: Node) -> bool:
    return (rank(input_at(matmul, 3)) or 0) > 2


def _has_unusual_packing(matmul: Node) -> bool:
    zero_points = input_at(matmul, 3)
    unpacked = zero_points is not None and zero_points.dtype != operand(matmul, 1).dtype
    return unpacked or attribute(matmul, "bits", 4) == 8


def _may_extend_a_cache(attention: Node) -> bool:
    """It takes a prompt on an empty cache, or one token, and has to know which as it loads."""
    return static_size(operand(attention), 1) is None and input_at(attention, 3) is not None


def _squeezes_by_guess(squeeze: Node) -> bool:
    """It wants axes before opset 13, and from then on takes a free size for more than 1."""
    is_known = (squeeze.version or 0) >= 13 and not where.has_free_size(operand(squeeze))
    return omits_axes(squeeze) and not is_known


def _omits_heads(rotary: Node) -> bool:
    return rank(operand(rotary)) == 3 and not attribute(rotary, "num_heads")


def _has_bias_and_sum(norm: Node) -> bool:
    return input_at(norm, 3) is not None and len(norm.outputs) > 3


TRACT = runtime_target(
    "tract",
    "what tract loads and computes correctly",
    runtime="tract",
    first=[
        widen_quantized_pair,
        state_code_type,
        state_rotary_layout,
        sizes.flatten_by_reshape,
        sizes.reshape_by_gather,
        sizes.multiply_positions_in_double,
        slices.slice_within_free_sizes,
        slices.slice_within_fixed_sizes,
        sizes.compute_sizes_in_int64,
        sizes.fix_concatenated_sizes,
        crop_by_slice,
        resize_by_gather,
        sizes.compare_sizes_in_double,
        sizes.compare_positions_by_sign,
        sizes.reuse_positions,
        drop_unused_fill,
        pad_by_gather,
        sizes.accumulate_in_double,
        state_squeeze_axes,
    ],
    declare=declare_for_tract,
    last=[center_before_normalizing, widen_weight, look_up_float8_weight],
    objections=[
        lacks(_MISSING),
        where.extensions(*microsoft(_CONTRIB)),
        where.lacks_types(types(_LACKED_TYPES)),
        objects_to(QUANTIZERS, where.has_codes(types("int16 uint16")), "has 16-bit codes"),
        objects_to(QUANTIZERS, lambda node: QuantParams.of(node).block_size, "is blocked"),
        objects_to(
            QUANTIZERS, where.has_computed_parameters, "has parameters that are not constant"
        ),
        objects_to(QUANTIZERS, _is_not_float32, "works in float16"),
        objects_to(QUANTIZE, where.has_attribute("output_dtype"), "has an output_dtype"),
        objects_to(QUANTIZE, _wraps_around, "reads a mask far outside its range"),
        objects_to(DEQUANTIZE, _feeds_quantized_softmax, "feeds a softmax that is quantized again"),
        objects_to(DEQUANTIZE, _changes_sign, "is quantized again with the other sign"),
        objects_to("Pad", crops, "has a negative amount"),
        objects_to("Pad", has_computed_amounts, "has amounts that are not constant"),
        objects_to("Pad", wraps, "wraps around"),
        objects_to(
            "Equal", sizes.compares_a_free_size, "compares a free size, and is taken for false"
        ),
        objects_to(COMPARISONS, sizes.masks_by_position, "makes a mask of positions"),
        objects_to("Pad", has_unused_fill, "has a fill value, which overrides its mode"),
        objects_to("CumSum", sizes.accumulates_sizes, "adds up what is taken for sizes"),
        objects_to("Resize", _scales_a_free_size_by_a_fraction, "scales a free size by a fraction"),
        objects_to("STFT", lambda node: rank(operand(node)) == 2, "has a signal of rank 2"),
        objects_to("STFT", _feeds_a_phase, "gives exact zeros, whose quotient is NaN"),
        objects_to("Squeeze", _squeezes_by_guess, "omits `axes`"),
        objects_to("Slice", slices.overruns_a_free_size, "may end beyond a free size"),
        objects_to("Slice", slices.overruns_a_fixed_size, "has a computed end beyond its size"),
        objects_to("Slice", slices.strides_a_free_size, "has a stride along a free size"),
        objects_to("Cast", sizes.widens_sizes, "ends arithmetic on sizes in int32"),
        objects_to("Concat", sizes.joins_free_to_fixed, "joins a free size to a fixed one"),
        objects_to("Concat", sizes.joins_resampled_sizes, "joins sizes that were scaled apart"),
        objects_to(microsoft("GroupQueryAttention"), _may_extend_a_cache, "has a free length"),
        objects_to("Flatten", _multiplies_free_sizes, "multiplies two free sizes"),
        objects_to("Reshape", sizes.multiplies_sums, "multiplies two sums of free sizes"),
        objects_to("Range", sizes.earlier_positions, "counts up to a size that the data sets"),
        objects_to("Mul", sizes.scales_positions, "multiplies positions by a free size"),
        objects_to("MatMulInteger", where.has_vector_operand(0, 1), "has a 1-D operand"),
        objects_to("MatMulInteger", _has_batched_zero_point, "has a batch of zero points"),
        objects_to("QLinearMatMul", where.has_vector_operand(0, 3), "has a 1-D operand"),
        objects_to(microsoft("RotaryEmbedding"), _omits_heads, "omits `num_heads`"),
        objects_to(
            microsoft("MatMulNBits"), _has_unusual_packing, "has 8 bits or float zero points"
        ),
        objects_to(microsoft("MultiHeadAttention"), where.has_input(3, 4, 5), "has a bias or mask"),
        objects_to(
            microsoft("MultiHeadAttention"), where.has_attribute("unidirectional"), "is causal"
        ),
        objects_to(
            microsoft("SkipSimplifiedLayerNormalization"),
            _has_bias_and_sum,
            "has a bias and also gives its sum",
        ),
    ],
)
