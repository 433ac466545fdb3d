"""What OpenCV's own DNN engine refuses or miscomputes. The tests run each form on it."""

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import attribute, input_at, operand, operator, producer
from qpasses.graph.quantization import DEQUANTIZE, QUANTIZE, QuantParams, code_type
from qpasses.graph.sizes import dims, rank
from qpasses.graph.structure import use_count
from qpasses.rewrite import Const, Dequantized
from qpasses_rules.targets.opencv.forms import (
    clip_by_max_and_min,
    copy_loop_results,
    has_inverted_bounds,
    is_tanh_of_a_cubic,
    pad_in_float,
    shield_gelu_tanh,
    shield_max_pool,
    state_resize_mode,
    writes_an_output,
)
from qpasses_rules.targets.shared import conditions as where
from qpasses_rules.targets.shared.centering import center_before_normalizing, no_large_mean
from qpasses_rules.targets.shared.codes import float_bias
from qpasses_rules.targets.shared.conditions import QUANTIZERS, microsoft, objects_to, types
from qpasses_rules.targets.shared.narrow_types import widen_weight
from qpasses_rules.targets.shared.resizing import resize_by_gather, scales_by_axis
from qpasses_rules.targets.shared.runtime import lacks, runtime_target

_MISSING = """
    Bernoulli Col2Im DeformConv DequantizePacked Expm1 GeGLU GlobalLpPool GroupedMatMul Log1p
    LogCumSumExp MeanVarianceNormalization MelWeightMatrix OptionalGetElement Pack ReverseSequence
    RandomUniformLike STFT SplitToSequence SwiGLU TensorScatter TfIdfVectorizer Unpack
"""
_CONTRIB = """
    DequantizeLinear Gelu GroupQueryAttention MatMulNBits MultiHeadAttention QLinearAdd
    QLinearAveragePool QLinearConcat QLinearGlobalAveragePool QLinearLeakyRelu QLinearMul
    QLinearSigmoid QLinearSoftmax QuantizeLinear SkipSimplifiedLayerNormalization
"""
_REDUCTIONS = (
    "ReduceL1",
    "ReduceL2",
    "ReduceMax",
    "ReduceMean",
    "ReduceMin",
    "ReduceProd",
    "ReduceSum",
)
# Between quantizers, it fuses each of these into an addition.
_TAKEN_FOR_ADD = ("Div", "Max", "Mean", "Min", "Mod", "Pow", "PRelu", "Sub")


def _is_node_unit(node: Node) -> bool:
    """Whether OpenCV fuses the node with the quantizers around it."""
    ends = [node, *where.readers(node, "Relu")]
    quantized = any(where.readers(end, *QUANTIZE) for end in ends)
    return quantized and all(map(Dequantized.of, node.inputs[:2]))


def _feeds_a_false_addition(dequantize: Node) -> bool:
    return any(map(_is_node_unit, where.readers(dequantize, *_TAKEN_FOR_ADD)))


def _is_unfusable_bias(dequantize: Node) -> bool:
    return any(
        input_at(layer, 2) is dequantize.outputs[0]
        and _is_node_unit(layer)
        and (
            _has_symmetric_weight(layer)
            if layer.op_type == "Gemm"
            else not _has_product_scale(layer)
        )
        for layer in where.readers(dequantize, "Conv", "Gemm")
    )


def _has_symmetric_weight(gemm: Node) -> bool:
    weight = Dequantized.of(operand(gemm, 1))
    return bool(
        weight and weight.codes.dtype == DataType.INT8 and not where.has_zero_point(weight.node)
    )


def _has_product_scale(conv: Node) -> bool:
    """Whether the bias has the scale that OpenCV assumes without looking."""
    x, w, bias = (
        source.params.constant_scale if source else None
        for source in map(Dequantized.of, conv.inputs)
    )
    if x is None or w is None or bias is None or x.size != 1:
        return False
    return np.allclose(bias, x * w, rtol=1e-5, atol=0)


def _is_fused_result(codes: Value) -> bool:
    """Whether OpenCV would fuse a Sigmoid of these codes into their layer, with the wrong table."""
    if use_count(codes) != 1:
        return False
    if quantize := producer(codes, *QUANTIZE):
        return bool(where.origin(operand(quantize), ["Relu"], "Add", "Conv", "Mul", "Sum"))
    return bool(producer(codes, "QLinearConv", *microsoft("QLinearAdd QLinearMul")))


def _feeds_a_fused_sigmoid(dequantize: Node) -> bool:
    sigmoids = where.readers(dequantize, "Sigmoid") if use_count(dequantize.outputs[0]) == 1 else []
    return any(map(_is_node_unit, sigmoids)) and _is_fused_result(operand(dequantize))


def _is_shared_with_a_fused_sum(dequantize: Node) -> bool:
    """As in a residual block. Fusing the Add with its Relu, OpenCV loses the shared operand."""
    quantize = producer(operand(dequantize), *QUANTIZE)
    is_inner = quantize is not None and operand(quantize).producer() is not None
    sums = where.readers(dequantize, "Add") if use_count(dequantize.outputs[0]) > 1 else []
    return is_inner and any(where.readers(add, "Relu") and _is_node_unit(add) for add in sums)


def _is_taken_for_an_integer_pool(pool: Node) -> bool:
    if operand(pool).dtype in types("int8 uint8") or where.readers(pool, *QUANTIZE):
        return False
    source = operand(pool).producer()
    while source and operator(source) not in DEQUANTIZE:
        first = input_at(source, 0)
        source = first.producer() if first else None
    return source is not None


def _is_blocked_float8(node: Node) -> bool:
    codes = code_type(node)
    return bool(QuantParams.of(node).block_size and codes and not codes.is_integer())


def _may_pad_with_negative_code(pad: Node) -> bool:
    if operand(pad).dtype != DataType.INT8 or (fill := input_at(pad, 2)) is None:
        return False
    return (constant := Const.of(fill)) is None or bool((constant.array < 0).any())


def _scales_more_than_an_image(resize: Node) -> bool:
    scales = scales_by_axis(resize)
    return scales is not None and (rank(operand(resize)) != 4 or not scales.keys() <= {2, 3})


def _leaves_out_padding(pool: Node) -> bool:
    padded = any(attribute(pool, "pads", ())) or "SAME" in attribute(pool, "auto_pad", "")
    return padded and not attribute(pool, "count_include_pad")


OPENCV = runtime_target(
    "opencv",
    "what OpenCV's DNN module loads and computes correctly",
    runtime="opencv",
    first=[float_bias, pad_in_float, shield_max_pool, shield_gelu_tanh, state_resize_mode],
    last=[
        widen_weight,
        center_before_normalizing,
        clip_by_max_and_min,
        copy_loop_results,
        resize_by_gather,
    ],
    objections=[
        lacks(_MISSING),
        where.extensions(*microsoft(_CONTRIB)),
        where.lacks_types(types("int2 uint2 string")),
        objects_to(QUANTIZE, where.has_codes(types("int4 uint4")), "has 4-bit codes"),
        objects_to(QUANTIZERS, _is_blocked_float8, "has blocks of float8"),
        objects_to(DEQUANTIZE, _feeds_a_false_addition, "feeds an operator that is taken for Add"),
        objects_to(DEQUANTIZE, _is_shared_with_a_fused_sum, "is shared with an Add and its Relu"),
        objects_to(DEQUANTIZE, _is_unfusable_bias, "is a bias that the fused layer cannot take"),
        objects_to(
            DEQUANTIZE, _feeds_a_fused_sigmoid, "lies between an integer layer and a Sigmoid"
        ),
        objects_to(
            microsoft("QLinearSigmoid"),
            lambda node: _is_fused_result(operand(node)),
            "follows an integer layer",
        ),
        objects_to(
            "MaxPool", _is_taken_for_an_integer_pool, "is in float after a DequantizeLinear"
        ),
        objects_to("Pad", _may_pad_with_negative_code, "pads int8 with a negative value"),
        objects_to("Clip", has_inverted_bounds, "has a least value above its greatest"),
        no_large_mean,
        objects_to("Loop", writes_an_output, "writes an output of its graph"),
        objects_to(_REDUCTIONS, lambda node: 0 in (dims(operand(node)) or ()), "has no elements"),
        objects_to("Tanh", is_tanh_of_a_cubic, "is in a GELU whose cube is written as products"),
        objects_to(microsoft("GroupQueryAttention"), where.has_free_batch, "may meet padded rows"),
        objects_to("Resize", _scales_more_than_an_image, "scales more than a height and a width"),
        objects_to("Resize", where.omits("mode"), "omits `mode`"),
        objects_to(microsoft("MatMulNBits"), where.has_input(3, 4, 5), "has zero points or a bias"),
        objects_to(
            microsoft("MatMulNBits"), lambda node: attribute(node, "bits") == 2, "has 2 bits"
        ),
        objects_to(
            microsoft("QLinearAveragePool"), _leaves_out_padding, "does not count its padding"
        ),
        objects_to(
            microsoft("QLinearAveragePool QLinearGlobalAveragePool"),
            where.has_attribute("channels_last"),
            "has its channels last",
        ),
    ],
)
