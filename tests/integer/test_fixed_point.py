"""Requantization in numpy and in ONNX, against TensorFlow's values and exact fractions."""

import math
from fractions import Fraction

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qpasses
from qpasses.testing import parse_model
from qpasses_rules.integer import RequantizationError, multiplier_and_shift, requantize
from tests.support.running import outputs_of

ROWS = [[-28, -21, -1], [-1, 3, 8]]
TENSORFLOW = [
    ([[-28, -21, -1], [0, 4, 9]], 0.5, -1, 0.125, -20, [[-127, -100, -20], [-16, 0, 20]]),
    (ROWS, [0.5, 0.6], [-1, -2], 0.125, -20, [[-127, -100, -20], [-15, 4, 28]]),
    (ROWS, 0.5, -1, [0.125, 0.3], [-20, -10], [[-127, -100, -20], [-10, -3, 5]]),
    (ROWS, [0.5, 0.6], [-1, -2], [0.125, 0.3], [-20, -10], [[-127, -100, -20], [-8, 0, 10]]),
    ([[-9, 2], [31, 42]], 1.5, 2, 1.0, 1, [[-15, 1], [45, 61]]),
]

scales = st.floats(2.0**-20, 2.0**20, width=32)
int32s = st.integers(-(2**31), 2**31 - 1)


def axis_of(scale):
    return 0 if np.ndim(scale) else None


def rewritten(codes, old_scale, old_zero, new_scale, new_zero):
    """What `--target integer` makes of a DQ-Q pair, run on the codes."""
    arrays = {
        "sx": np.float32(old_scale),
        "zx": np.asarray(old_zero, codes.dtype),
        "sy": np.float32(new_scale),
        "zy": new_zero,
    }
    model = parse_model(
        f"""g ({codes.dtype}{list(codes.shape)} x) => ({new_zero.dtype}{list(codes.shape)} y) {{
          real = DequantizeLinear<axis = 0>(x, sx, zx)
          y = QuantizeLinear<axis = 0>(real, sy, zy)
        }}"""
    )
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in arrays.items()
    )
    result = qpasses.optimize(model, target="integer", verify=False).to_proto()
    assert not {node.op_type for node in result.graph.node} & {"QuantizeLinear", "DequantizeLinear"}
    return outputs_of(result, x=codes)["y"]


@pytest.mark.parametrize(("ratio", "expected"), [
    (1.2, (1288490189, 1)),
    (15.5, (2080374784, 4)),
    (1 - 2**-40, (2**30, 1)),
    (2**-32, (2**30, -31)),
    (2**-33, (0, 0)),
    (2**30, (2**31 - 1, 30)),
])  # fmt: skip
def test_multiplier_and_shift(ratio, expected):
    assert multiplier_and_shift(ratio) == expected


@pytest.mark.parametrize("dtype", [np.int8, np.int32])
@pytest.mark.parametrize(("x", "sx", "zx", "sy", "zy", "y"), TENSORFLOW)
def test_tensorflows_values(dtype, x, sx, zx, sy, zy, y):
    axes = {"input_axis": axis_of(sx), "output_axis": axis_of(sy)}
    result = requantize(np.array(x, dtype), sx, zx, sy, zy, bounds=(-127, 127), **axes)
    assert result.dtype == np.int8
    assert result.tolist() == y


@pytest.mark.parametrize(("x", "sx", "zx", "sy", "zy", "y"), TENSORFLOW)
def test_tensorflows_values_in_onnx(x, sx, zx, sy, zy, y):
    assert rewritten(np.int8(x), sx, zx, sy, np.int8(zy)).clip(-127, 127).tolist() == y


def test_ties_round_up():
    assert requantize([-3, -1, 1, 3, 5], 1, 0, 2, 0).tolist() == [-1, 0, 1, 2, 3]


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(int32s, scales, int32s, scales, st.integers(-128, 127))
def test_equals_rational_arithmetic(code, old_scale, old_zero, new_scale, new_zero):
    multiplier, shift = map(int, multiplier_and_shift(old_scale / new_scale))
    ratio = multiplier * Fraction(2) ** (shift - 31)
    exact = Fraction(old_scale) / Fraction(new_scale)
    if 2**-32 <= exact < 2**30 - 1:
        assert abs(ratio / exact - 1) <= 2**-31 + 2**-52
    expected = math.floor((code - old_zero) * ratio + Fraction(1, 2)) + new_zero
    result = requantize(code, old_scale, old_zero, new_scale, new_zero, dtype=np.int32)
    assert result == min(max(expected, -(2**31)), 2**31 - 1)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("source", [np.int8, np.uint8, np.int32])
def test_onnx_equals_numpy_for_every_size_of_ratio(source, seed):
    rng, target = np.random.default_rng(seed), [np.int8, np.uint8][seed % 2]
    old_scale = np.float32(2.0 ** np.arange(-36, 34) * (rng.uniform(1, 2, 70) if seed else 1))
    limits = np.iinfo(source)
    codes = rng.integers(limits.min, limits.max, (70, 256), source, endpoint=True)
    codes >>= rng.integers(0, limits.bits, codes.shape, source)
    codes[:, :2] = limits.min, limits.max
    old_zero = rng.integers(0, 1 if source is np.int32 else 128, 70)
    new_zero = target(rng.integers(0, 128))
    expected = requantize(codes, old_scale, old_zero, 1, new_zero, input_axis=0, dtype=target)
    np.testing.assert_array_equal(rewritten(codes, old_scale, old_zero, 1, new_zero), expected)


def test_a_negative_axis_counts_from_the_last():
    result = requantize([[8, 8, 8]], [1, 2, 4], [0, 0, 0], 1, 0, input_axis=-1, dtype=np.uint8)
    assert result.tolist() == [[8, 16, 32]]


PER_ROW = {"input_scale": [1, 2], "input_zero_point": [0, 0], "input_axis": 0}


@pytest.mark.parametrize(("changes", "message"), [
    ({"input_scale": 0}, "input scale must be positive and finite"),
    ({"input_scale": -1}, "input scale must be positive and finite"),
    ({"output_scale": np.inf}, "output scale must be positive and finite"),
    ({"output_scale": np.nan}, "output scale must be positive and finite"),
    ({"input_scale": [1, 2]}, r"input scale has shape \(2,\), expected \(\)"),
    (PER_ROW | {"input_axis": 1}, r"input scale has shape \(2,\), expected \(3,\)"),
    (PER_ROW | {"input_zero_point": 0}, r"zero point has shape \(\), expected \(2,\)"),
    (PER_ROW | {"input_axis": 2}, "input axis is 2, but the codes have 2 axes"),
    (
        PER_ROW | {"output_scale": [1] * 3, "output_zero_point": [0] * 3, "output_axis": 1},
        "input axis is 0 and the output axis 1",
    ),
    ({"codes": [0.5]}, "codes must be integers"),
    ({"codes": [2**31]}, "codes must be integers that fit int32"),
    ({"bounds": (-128, 128)}, "bounds are -128 and 128"),
    ({"bounds": (1, 0)}, "bounds are 1 and 0"),
    ({"dtype": np.float32}, "output type is float32"),
])  # fmt: skip
def test_bad_parameters_are_named(changes, message):
    good = {"input_scale": 1, "input_zero_point": 0, "output_scale": 1, "output_zero_point": 0}
    with pytest.raises(RequantizationError, match=message):
        requantize(**{"codes": ROWS} | good | changes)
