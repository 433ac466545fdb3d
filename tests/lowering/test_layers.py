"""Attention, embedding, recurrent and fused float layers, with every optional input."""

import ml_dtypes
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from qpasses.rewrite import EXACT, ROUNDING
from tests.support.lowering import (
    Fed,
    assert_lowers,
    codes,
    generators,
    maybe_fed,
    one_node,
    one_of,
    reals,
    scales,
    seeded,
    targets,
)  # fmt: skip

opsets = st.sampled_from([11, 13, 17, 21, 23])
BATCH, HEADS, HIDDEN = 2, 2, 8


def _mask(data, rng, queries, keys):
    """Every query keeps a key in view, since otherwise the penalty swamps its scores."""
    ends = rng.integers(1, keys, BATCH, endpoint=True)
    ones = [rng.integers(0, 2, shape) for shape in ((BATCH, keys), (BATCH, queries, keys))]
    for mask in ones:
        mask[..., 0] = 1
    mask = one_of(data, None, ends, *ones)
    return None if mask is None else Fed(mask.astype(np.int32), one_of(data, (), (0,)))


def _attention_attributes(data):
    return {
        "num_heads": HEADS,
        "unidirectional": one_of(data, 0, 1),
        "scale": one_of(data, None, 0.3),
        "mask_filter_value": one_of(data, None, -2.0, float(np.finfo(np.float32).min)),
    }


def _past(data, rng):
    length = one_of(data, 0, 2)
    return length, Fed(
        reals(rng, 2, BATCH, HEADS, length, HIDDEN // HEADS), (3,)
    ) if length else None


@seeded
@given(st.data(), generators, opsets, st.sampled_from([3, 1]))
def test_attention(data, rng, opset, length):
    earlier, past = _past(data, rng)
    widths = None if past else one_of(data, None, [HIDDEN, HIDDEN, 4])
    width = sum(widths or [3 * HIDDEN])
    scores = one_of(data, None, reals(rng, 1, HEADS, length, length)) if past is None else None
    inputs = [
        *(Fed(reals(rng, BATCH, length, 6), (0, 1)), reals(rng, 6, width) / 2, reals(rng, width)),
        *(_mask(data, rng, length, earlier + length), past, scores),
    ]
    attributes = _attention_attributes(data) | {"qkv_hidden_sizes": widths}
    case = one_node("com.microsoft.Attention", inputs, opset, outputs=1 + bool(past), **attributes)
    assert_lowers(case, "standard", ROUNDING)


def test_attention_between_a_start_and_an_end():
    rng = np.random.default_rng(0)
    inputs = [
        Fed(reals(rng, 2, 5, 6)),
        reals(rng, 6, 24),
        reals(rng, 24),
        Fed(np.int32([4, 5, 1, 3])),
    ]
    assert_lowers(one_node("com.microsoft.Attention", inputs, num_heads=2), "standard", ROUNDING)


@seeded
@given(st.data(), generators, opsets, targets, st.sampled_from([np.uint8, np.int8]))
def test_quantized_attention(data, rng, opset, target, dtype):
    (earlier, past), per = _past(data, rng), one_of(data, (), (3 * HIDDEN,))
    inputs = [
        Fed(codes(rng, np.uint8, (BATCH, 3, 6)), (0, 1)), codes(rng, dtype, (6, 3 * HIDDEN), 64),
        reals(rng, 3 * HIDDEN), Fed(scales(rng, around=0.005)), scales(rng, per, 0.005),
        _mask(data, rng, 3, earlier + 3), one_of(data, np.uint8(120), None),
        one_of(data, codes(rng, dtype, per, 64), None), past,
    ]  # fmt: skip
    attributes = _attention_attributes(data)
    case = one_node("com.microsoft.QAttention", inputs, opset, outputs=1 + bool(past), **attributes)
    assert_lowers(case, target, ROUNDING)


@seeded
@given(st.data(), generators, opsets, st.sampled_from([(3, 3), (3, 5), (1, 1), (1, 4)]))
def test_multi_head_attention(data, rng, opset, lengths):
    (queries, keys), split = lengths, one_of(data, False, False, True)
    earlier = one_of(data, 0, 2) if queries == keys and not split else 0
    shape = (BATCH, HEADS, keys, HIDDEN // HEADS) if split else (BATCH, keys, HIDDEN)
    past = [Fed(reals(rng, BATCH, HEADS, earlier, HIDDEN // HEADS)) for _ in range(earlier)]
    inputs = [
        *(Fed(reals(rng, *one), (0,)) for one in ((BATCH, queries, HIDDEN), shape, shape)),
        one_of(data, None, reals(rng, 3 * HIDDEN)),
        _mask(data, rng, queries, earlier + keys),
        one_of(data, None, reals(rng, BATCH, 1, queries, earlier + keys)),
        *past,
    ]
    attributes = _attention_attributes(data) | {"outputs": 1 + len(past)}
    assert_lowers(
        one_node("com.microsoft.MultiHeadAttention", inputs, opset, **attributes),
        "standard",
        ROUNDING,
    )


def _tokens(data, rng):
    """Words, segments, a mask and positions; all but the first may be absent."""
    words, *rest = (Fed(rng.integers(0, high, (BATCH, 3), np.int32), (0,)) for high in (9, 2, 2, 5))
    return words, *(one_of(data, given, None) for given in rest)


@seeded
@given(st.data(), generators, opsets)
def test_embedding(data, rng, opset):
    words, segments, mask, positions = _tokens(data, rng)
    tables = reals(rng, 9, HIDDEN), reals(rng, 5, HIDDEN), segments and reals(rng, 2, HIDDEN)
    inputs = [words, segments, *tables, reals(rng, HIDDEN), reals(rng, HIDDEN), mask, positions]
    attributes = {"outputs": one_of(data, 2, 3), "epsilon": one_of(data, None, 0.1)}
    assert_lowers(
        one_node("com.microsoft.EmbedLayerNormalization", inputs, opset, **attributes),
        "standard",
        ROUNDING,
    )


@seeded
@given(st.data(), generators, opsets, targets, st.sampled_from([np.uint8, np.int8]))
def test_quantized_embedding(data, rng, opset, target, dtype):
    words, segments, mask, _ = _tokens(data, rng)
    shapes = (9, HIDDEN), (5, HIDDEN), segments and (2, HIDDEN), (HIDDEN,), (HIDDEN,)
    inputs = [
        *(words, segments, *(shape and codes(rng, dtype, shape) for shape in shapes), mask),
        *(shape and scales(rng) for shape in shapes),
        *(shape and codes(rng, dtype) for shape in shapes),
    ]
    case = one_node("com.microsoft.QEmbedLayerNormalization", inputs, opset, outputs=2)
    assert_lowers(case, target, ROUNDING)


@seeded
@given(
    st.data(), generators, opsets, targets, st.sampled_from(["bidirectional", "forward", "reverse"])
)
def test_lstm(data, rng, opset, target, direction):
    ways, size, dtype = 1 + (direction == "bidirectional"), 4, one_of(data, np.int8, np.uint8)
    per = one_of(data, (ways,), (ways, 4 * size))
    zero_point = np.full(per, 0 if dtype == np.int8 else 121, dtype)
    optional = [
        reals(rng, ways, 8 * size), np.int32(one_of(data, [5, 2], [3, 4], [0, 4], [0, 0])),
        reals(rng, ways, BATCH, size), reals(rng, ways, BATCH, size), reals(rng, ways, 3 * size),
    ]  # fmt: skip
    inputs = [
        Fed(reals(rng, 5, BATCH, 6), (0, 1)),
        *(codes(rng, dtype, (ways, depth, 4 * size), 64) for depth in (6, size)),
        *(maybe_fed(data.draw, one_of(data, None, given)) for given in optional),
        *(scales(rng, per, 0.005), zero_point, scales(rng, per, 0.005), zero_point),
    ]
    case = one_node(
        "com.microsoft.DynamicQuantizeLSTM", inputs, opset, outputs=3, hidden_size=size,
        direction=direction, clip=one_of(data, None, 0.9), input_forget=one_of(data, 0, 1),
        activations=one_of(data, None, ["Sigmoid", "Relu", "Tanh"] * ways),
    )  # fmt: skip
    # Without its first output, the kernel reads unset memory for an empty sequence.
    if optional[1].all() and one_of(data, False, True):
        graph = case[0].graph
        graph.node[0].output[0] = ""
        del graph.output[0]
    assert_lowers(case, target, ROUNDING)


@seeded
@given(st.data(), generators, targets, st.sampled_from([ml_dtypes.int4, ml_dtypes.uint4, np.uint8]))
def test_gather_block_quantized(data, rng, target, dtype):
    is_packed, length = dtype == np.uint8, one_of(data, 32, 48, 40)
    bits = one_of(data, 4, 8, 2) if is_packed else 4
    per_byte, blocks = 8 // bits if is_packed else 1, -(-length // 16)
    table, zero_point = (codes(rng, dtype, (5, -(-size // per_byte))) for size in (length, blocks))
    scale = scales(rng, (5, blocks), dtype=one_of(data, np.float32, np.float16))
    indices = rng.integers(-7, 7, one_of(data, (4,), (2, 3), ()), one_of(data, np.int64, np.int32))
    inputs = [table, Fed(indices), scale, one_of(data, None, zero_point)]
    axes = {
        "gather_axis": 0 if is_packed else one_of(data, 0, 1, -1),
        "quantize_axis": one_of(data, 1, -1),
    }
    case = one_node("com.microsoft.GatherBlockQuantized", inputs, bits=bits, block_size=16, **axes)
    assert_lowers(case, target, EXACT)


@seeded
@given(st.data(), generators, opsets, st.sampled_from([np.float32, np.float16]))
def test_normalizations(data, rng, opset, dtype):
    x, skip = (
        Fed(reals(rng, *shape, dtype=dtype))
        for shape in ((2, 3, 8), one_of(data, (2, 3, 8), (3, 8)))
    )
    gamma, beta, bias = (reals(rng, 8, dtype=dtype) for _ in range(3))
    operator, *inputs = one_of(
        data,
        ("com.microsoft.SkipLayerNormalization", x, skip, gamma, beta, bias),
        ("com.microsoft.SkipLayerNormalization", x, skip, gamma, None, bias),
        ("com.microsoft.SkipSimplifiedLayerNormalization", x, skip, gamma, bias),
        ("com.microsoft.SkipSimplifiedLayerNormalization", x, skip, gamma),
        ("SimplifiedLayerNormalization", x, gamma),
        ("LayerNormalization", x, gamma, beta),
    )
    assert_lowers(
        one_node(operator, inputs, opset, epsilon=one_of(data, None, 0.1)), "standard", ROUNDING
    )


@seeded
@given(st.data(), generators, opsets, st.sampled_from([np.float32, np.float16]))
def test_gelus(data, rng, opset, dtype):
    x, bias = Fed(reals(rng, 9, 8, dtype=dtype) * 3), reals(rng, 8, dtype=dtype)
    op_type, *inputs = one_of(
        data,
        ("Gelu", x),
        ("BiasGelu", x, bias),
        ("FastGelu", x),
        ("FastGelu", x, bias),
        ("QuickGelu", x),
    )
    assert_lowers(one_node(f"com.microsoft.{op_type}", inputs, opset), "standard", ROUNDING)


@seeded
@given(generators, st.integers(3, 4), st.lists(st.integers(0, 1), min_size=4, max_size=4))
def test_fused_matmul(rng, axes, flags):
    attributes = dict(zip(("transA", "transB", "transBatchA", "transBatchB"), flags, strict=True))
    inputs = [Fed(reals(rng, *[3] * axes)) for _ in range(2)]
    assert_lowers(
        one_node("com.microsoft.FusedMatMul", inputs, alpha=0.3, **attributes), "standard", ROUNDING
    )


@seeded
@given(st.data(), generators, st.sampled_from([10, 13, 21]))
def test_fused_conv(data, rng, opset):
    activation, parameters = one_of(
        data, ("Relu", None), ("Tanh", None), ("Sigmoid", None), ("LeakyRelu", [0.2]),
        ("Clip", [-1.0, 2.0]), ("HardSigmoid", [0.1, 0.4]),
    )  # fmt: skip
    optional = (one_of(data, None, reals(rng, *shape)) for shape in ((2,), (1, 2, 3, 3)))
    inputs = [Fed(reals(rng, 1, 3, 5, 5)), reals(rng, 2, 3, 3, 3), *optional]
    case = one_node(
        "com.microsoft.FusedConv",
        inputs,
        opset,
        activation=activation,
        activation_params=parameters,
    )
    assert_lowers(case, "standard", ROUNDING)
