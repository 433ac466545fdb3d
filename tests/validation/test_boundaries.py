"""Pairs that agree on everyday inputs, and part at one size or value."""

import numpy as np
import pytest

import qpasses
from qpasses.testing import parse_model

ROWS = "(float[n, 6] x) => (float[n, 6] y)"
SERIES = "(float[1, 2, t] x) => (float[1, 2, u] y)"
TOKENS = "(int64[n, t] ids) => (float[n, t, 4] y) <float[50, 4] table = {...}, int64 c = {49}>"
PAIRS = {
    "a remainder of three": (
        SERIES,
        "y = MaxPool<kernel_shape=[3], strides=[3], ceil_mode=1>(x)",
        "y = MaxPool<kernel_shape=[3], strides=[3], pads=[0, 1]>(x)",
    ),
    "a window far beyond the samples": (
        f"{SERIES} <int64[1] from = {{-700}}, int64[1] to = {{9999999}}, int64[1] at = {{2}}>",
        "y = Slice(x, from, to, at)",
        "y = Identity(x)",
    ),
    "an empty batch": (
        "(float[n, 2, 3] x) => (float[n, 6] y) <int64[2] fixed = {0, 6}, int64[2] left = {0, -1}>",
        "y = Reshape(x, fixed)",
        "y = Reshape(x, left)",
    ),
    "a clamp that everyday values never reach": (
        f"{ROWS} <float top = {{3000}}>",
        "y = Min(x, top)",
        "y = Identity(x)",
    ),
    "a threshold that is met exactly": (
        f"{ROWS} <float c = {{0.37}}>",
        "m = Greater(x, c)  y = Where(m, x, x_minus)",
        "m = GreaterOrEqual(x, c)  y = Where(m, x, x_minus)",
    ),
    "a row of zeros": (
        f"{ROWS} <float tiny = {{1e-12}}, int64[1] last = {{1}}>",
        "length = ReduceL2(x, last)  safe = Max(length, tiny)  y = Div(x, safe)",
        "length = ReduceL2(x, last)  y = Div(x, length)",
    ),
    "an exponential that overflows": (
        f"{ROWS} <float one = {{1}}>",
        "y = Softplus(x)",
        "e = Exp(x)  more = Add(e, one)  y = Log(more)",
    ),
    "a clamp on a tensor too large to draw often": (
        "(float[1100, 1024] x) => (float[1100, 1024] y) <float top = {3000}>",
        "r = Relu(x)  y = Min(r, top)",
        "y = Relu(x)",
    ),
    "one long size among others that the original refuses": (
        f"{SERIES} <int64[1] from = {{-700}}, int64[1] to = {{9999999}}, int64[1] at = {{2}},"
        " int64[1] near = {-1500}, int64[1] start = {0}, int64[1] room = {1000}>",
        "size = Shape<start=2>(x)  zeros = ConstantOfShape(room)  row = Slice(zeros, start, size)"
        "  sum = Add(x, row)  tail = Slice(sum, near, to, at)  y = Slice(tail, from, to, at)",
        "size = Shape<start=2>(x)  zeros = ConstantOfShape(room)  row = Slice(zeros, start, size)"
        "  y = Add(x, row)",
    ),
    "ties": (
        "(float[n, 6] x) => (int64[n, 1] y)",
        "y = ArgMax<axis=1>(x)",
        "y = ArgMax<axis=1, select_last_index=1>(x)",
    ),
    "a guard against infinity": (
        f"{ROWS} <float zero = {{0}}>",
        "bad = IsInf(x)  y = Where(bad, zero, x)",
        "y = Identity(x)",
    ),
    "indices from the end": (
        TOKENS,
        "y = Gather(table, ids)",
        "at = Abs(ids)  y = Gather(table, at)",
    ),
    "a variance that cancels": (
        f"{ROWS} <int64[1] last = {{1}}>",
        "m = ReduceMean(x, last)  d = Sub(x, m)  s = Mul(d, d)  v = ReduceMean(s, last)"
        "  y = Mul(x, v)",
        "m = ReduceMean(x, last)  s = Mul(x, x)  e = ReduceMean(s, last)  q = Mul(m, m)"
        "  v = Sub(e, q)  y = Mul(x, v)",
    ),
    "a result that is not a number": (
        ROWS,
        "y = Abs(x)",
        "size = Abs(x)  minus = Neg(size)  y = Sqrt(minus)",
    ),
}


def model(signature, body):
    return parse_model(f"g {signature} {{ {'x_minus = Neg(x)' * ('x_minus' in body)}  {body} }}")


def status(signature, original, candidate):
    report = qpasses.verify(model(signature, original), model(signature, candidate)).report
    return report["validation"]["status"]


@pytest.mark.parametrize("name", PAIRS)
def test_the_difference_is_found(name):
    signature, original, candidate = PAIRS[name]
    with pytest.raises(qpasses.MismatchError):
        qpasses.verify(model(signature, original), model(signature, candidate))


@pytest.mark.parametrize(
    ("original", "candidate"),
    [
        ("y = Relu(x)", "y = Max(x, zero)"),
        ("y = Add(x, x)", "y = Mul(x, two)"),
        ("e = Neg(x)  y = Softmax(e)", "e = Mul(x, two)  d = Sub(x, e)  y = Softmax(d)"),
    ],
)
def test_another_spelling_is_no_alarm(original, candidate):
    signature = f"{ROWS} <float zero = {{0}}, float two = {{2}}>"
    assert status(signature, original, candidate) in ("exact", "close")


def test_values_that_match_only_in_a_batch_of_one_are_no_alarm():
    signature = (
        "(float[n, 400, 300] x) => (float[n, 400, 300] y)"
        " <float s = {0.1}, int64[3] joined = {1, -1, 300}, int64[3] apart = {-1, 400, 300}>"
    )
    original = "q = QuantizeLinear(x, s)  y = DequantizeLinear(q, s)"
    candidate = (
        "rows = Reshape(x, joined)  codes = QuantizeLinear(rows, s)"
        "  real = DequantizeLinear(codes, s)  y = Reshape(real, apart)"
    )
    assert status(signature, original, candidate) == "exact"


def test_an_empty_batch_that_onnx_forbids_is_no_alarm():
    """As torch.export writes a view. onnxruntime guesses the -1 from the sizes that are not 0."""
    signature = (
        "(float[n, t, 8] x) => (float[n, t, 2, 4] y)"
        " <int64[1] left = {-1}, int64[1] four = {4}, int64[2] flat = {-1, 8}>"
    )
    target = "sizes = Shape<end = 2>(x)  target = Concat<axis = 0>(sizes, left, four)"
    original = f"{target}  y = Reshape<allowzero = 1>(x, target)"
    candidate = f"{target}  rows = Reshape(x, flat)  y = Reshape<allowzero = 1>(rows, target)"
    assert status(signature, original, candidate) == "exact"


def test_the_saved_region_has_the_sample_on_which_the_candidate_fails(tmp_path):
    signature, original, candidate = PAIRS["an empty batch"]
    with pytest.raises(qpasses.MismatchError, match="cannot be computed"):
        qpasses.verify(model(signature, original), model(signature, candidate))
    (saved,) = tmp_path.glob("*/inputs.npz")
    assert np.load(saved)["x"].shape == (0, 2, 3)


def test_the_rounding_noise_of_a_saturated_normalization_is_no_alarm():
    signature = (
        "(float[2, 2, 500] x) => (float[2, 2, 500] y)"
        " <float s = {0.2247}, float[2] gain = {1, 1}, float[2] bias = {0, 0}, int64[1] last = {2}>"
    )
    first = "q = QuantizeLinear(x, s)  d = DequantizeLinear(q, s)"
    original = f"{first}  y = InstanceNormalization(d, gain, bias)"
    candidate = (
        f"{first}  mean = ReduceMean(d, last)  centred = Sub(d, mean)"
        "  y = InstanceNormalization(centred, gain, bias)"
    )
    assert status(signature, original, candidate) == "close"


def test_a_bias_that_overflows_int32_for_tiny_inputs_is_no_alarm():
    signature = (
        "(float[8, 64] x) => (float[8, 64] y)"
        " <uint8[64, 64] w = {...}, uint8 middle = {128}, float step = {1e-3}, float[64] b = {...}>"
    )
    first = (
        "q, s, z = DynamicQuantizeLinear(x)  sums = MatMulInteger(q, w, z, middle)"
        "  scale = Mul(s, step)  steps = Div(b, scale)  bias = Cast<to = 6>(steps)"
    )
    original = f"{first}  total = Add(sums, bias)  real = Cast<to = 1>(total)  y = Mul(real, scale)"
    candidate = (
        f"{first}  real = Cast<to = 1>(sums)  more = Cast<to = 1>(bias)"
        "  total = Add(real, more)  y = Mul(total, scale)"
    )
    assert status(signature, original, candidate) in ("exact", "close")
