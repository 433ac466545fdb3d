"""The estimate of saturation, against the arithmetic of the AVX2 kernel written out."""

import numpy as np
import pytest

from qpasses.testing import parse_model
from qpasses_rules.targets.onnxruntime.analysis.saturation import (
    TOLERANCE,
    exposed_weights,
    mixed_layers,
    products,
)
from tests.support.qdq_networks import inferred, with_constants

PARAMETERS = "float s = {1}, uint8 u = {0}, int8 i = {0}"


def graph_of(node, x, weight):
    shapes = [",".join(map(str, one.shape)) for one in (x, weight)]
    constants = f"{PARAMETERS}, {weight.dtype}[{shapes[1]}] w = {{...}}"
    text = f"g ({x.dtype}[{shapes[0]}] x) => (int64 y) <{constants}> {{ r = {node} y = Size(r) }}"
    return inferred(with_constants(parse_model(text), w=weight))


def error_of(node, x, weight):
    (product,) = products(graph_of(node, x, weight))
    return product.error([x])


def written_out(rows, matrix):
    terms = rows[:, :, None].astype(int) * matrix
    pairs = terms[:, 0:-1:2] + terms[:, 1::2]
    return (pairs - pairs.clip(-(2**15), 2**15 - 1)).sum(axis=1)


def over_noise(lost, rows, matrix):
    return np.sqrt(np.square(lost).mean() / (len(matrix) * (rows.var() + matrix.var()) / 12))


def drawn(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(sum(shape)).integers(limits.min, limits.max + 1, shape, dtype)


@pytest.mark.parametrize("depth", [16, 7])
def test_a_matmul(depth):
    x, weight = drawn(np.uint8, 2, 10, depth), drawn(np.int8, depth, 12)
    rows = x.reshape(-1, depth)
    expected = over_noise(written_out(rows, weight), rows, weight)
    assert expected > TOLERANCE
    assert error_of("MatMulInteger(x, w)", x, weight) == pytest.approx(expected)
    as_uint8 = (weight.astype(int) + 128).astype(np.uint8)
    assert error_of("MatMulInteger(x, w)", x, as_uint8) == pytest.approx(expected)
    gemm = "com.microsoft.QGemm<transA = 1, transB = 1>(x, s, u, w, s, i)"
    assert error_of(gemm, rows.T, weight.T) == pytest.approx(expected)


@pytest.mark.parametrize("groups", [1, 2])
def test_a_convolution_pairs_neighbouring_channels(groups):
    x, weight = drawn(np.uint8, 1, 3 * groups, 9), drawn(np.int8, 16, 3, 2)
    windows = np.stack([x[0, :, at : at + 2].T for at in range(8)])
    by_group = zip(np.split(windows, groups, 2), np.split(weight, groups), strict=True)
    lost = [written_out(part.reshape(8, 6), own.T.reshape(6, -1)) for part, own in by_group]
    expected = over_noise(np.hstack(lost), windows, weight.reshape(-1, 6).T)
    node = f"QLinearConv<group = {groups}>(x, s, u, w, s, i, s, u)"
    assert error_of(node, x, weight) == pytest.approx(expected) != 0


def test_a_selection_of_columns_stands_for_a_large_weight():
    x, weight = drawn(np.uint8, 40, 256), drawn(np.int8, 256, 512)
    expected = over_noise(written_out(x, weight), x, weight)
    assert error_of("MatMulInteger(x, w)", x, weight) == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize("size, is_safe", [(64, True), (-64, True), (65, False), (-65, False)])
def test_weights_within_64_need_no_samples(size, is_safe):
    x, weight = np.zeros((1, 4), np.uint8), np.full((4, 2), size, np.int8)
    (product,) = products(graph_of("MatMulInteger(x, w)", x, weight))
    assert (product.worst_case == 0) == is_safe


def test_what_cannot_saturate():
    image, depthwise = drawn(np.uint8, 1, 2, 4), "QLinearConv<group = 2>(x, s, u, w, s, i, s, u)"
    assert not products(graph_of(depthwise, image, drawn(np.int8, 2, 1, 2)))
    assert not products(graph_of("ConvInteger(x, w)", image, drawn(np.int8, 2, 2, 2)))
    weight = drawn(np.int8, 4, 4)
    assert not exposed_weights(mixed_layers(graph_of("MatMulInteger(x, w)", weight, weight)))
    assert exposed_weights(mixed_layers(graph_of("MatMulInteger(x, w)", image, weight))) == {"w": 1}
