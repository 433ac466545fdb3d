"""onnxruntime's elementwise and pooling QLinear operators."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from qpasses.rewrite import EXACT, ONE_STEP
from tests.support.lowering import (
    Fed,
    assert_lowers,
    codes,
    generators,
    one_node,
    scales,
    seeded,
    targets,
)  # fmt: skip

types = st.sampled_from([np.uint8, np.int8])
opsets = st.sampled_from([11, 13, 21])
flags = st.integers(0, 1)


def parameters(rng, dtype, around=0.02):
    return [scales(rng, around=around), codes(rng, dtype)]


def triple(rng, dtype, shape):
    return [Fed(codes(rng, dtype, shape)), *parameters(rng, dtype)]


@seeded
@given(
    generators, types, targets, st.sampled_from(["Add", "Mul"]), st.sampled_from([(), (4,), (3, 1)])
)
def test_binary(rng, dtype, target, op_type, shape):
    inputs = [*triple(rng, dtype, (2, 3, 4)), *triple(rng, dtype, shape), *parameters(rng, dtype)]
    assert_lowers(one_node(f"com.microsoft.QLinear{op_type}", inputs), target, ONE_STEP)


@seeded
@given(generators, types, targets, st.sampled_from([None, 0.01, 0.3]))
def test_activation(rng, dtype, target, alpha):
    every_code = Fed(np.arange(256, dtype=np.uint8).view(dtype))
    inputs = [every_code, *parameters(rng, dtype), *parameters(rng, dtype, 0.005)]
    operator = "com.microsoft.QLinearLeakyRelu" if alpha else "com.microsoft.QLinearSigmoid"
    assert_lowers(one_node(operator, inputs, alpha=alpha), target, EXACT)


@seeded
@given(generators, types, targets, st.integers(-2, 1), st.integers(2, 3))
def test_concat(rng, dtype, target, axis, count):
    parts = [one for _ in range(count) for one in triple(rng, dtype, (5, 6))]
    case = one_node("com.microsoft.QLinearConcat", parameters(rng, dtype) + parts, axis=axis)
    assert_lowers(case, target, EXACT)


@seeded
@given(generators, types, targets, st.sampled_from([(5, 6), (6,), (5, 1)]))
def test_where(rng, dtype, target, shape):
    choices = [*triple(rng, dtype, (5, 6)), *triple(rng, dtype, shape)]
    inputs = [Fed(rng.random((5, 6)) < 0.5), *choices, *parameters(rng, dtype)]
    assert_lowers(one_node("com.microsoft.QLinearWhere", inputs), target, EXACT)


@seeded
@given(generators, types, targets, opsets, st.sampled_from([11, 13]), st.integers(-3, 2))
def test_softmax(rng, dtype, target, opset, defined_at, axis):
    output = np.float32(1 / rng.choice([255, 256])), dtype(np.iinfo(dtype).min)
    inputs = [*triple(rng, dtype, (2, 3, 4)), *output]
    case = one_node("com.microsoft.QLinearSoftmax", inputs, opset, opset=defined_at, axis=axis)
    assert_lowers(case, target, ONE_STEP)


@seeded
@given(generators, types, targets, opsets, st.integers(1, 3), st.tuples(flags, flags, flags, flags))
def test_pools(rng, dtype, target, opset, spatial, choices):
    channels_last, ceil_mode, count_include_pad, pad = choices
    inputs = [*triple(rng, dtype, (2, *rng.integers(4, 8, spatial + 1))), *parameters(rng, dtype)]
    whole = one_node(
        "com.microsoft.QLinearGlobalAveragePool", inputs, opset, channels_last=channels_last
    )
    assert_lowers(whole, target, ONE_STEP)
    window = one_node(
        "com.microsoft.QLinearAveragePool", inputs, opset, kernel_shape=[3] * spatial,
        strides=rng.integers(1, 4, spatial).tolist(),
        pads=[pad] * 2 * spatial, channels_last=channels_last,
        ceil_mode=ceil_mode, count_include_pad=count_include_pad,
    )  # fmt: skip
    assert_lowers(window, target, ONE_STEP)
