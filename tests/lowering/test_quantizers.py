"""QuantizeLinear and DequantizeLinear keep every bit, in every type and layout."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper

from qpasses.rewrite import EXACT
from tests.support.lowering import (
    Fed,
    assert_lowers,
    codes,
    generators,
    maybe_fed,
    one_node,
    reals,
    scales,
    seeded,
)  # fmt: skip

FIRST_OPSET = {
    np.uint8: 10, np.int8: 10, np.int16: 21, np.uint16: 21, ml_dtypes.int4: 21, ml_dtypes.uint4: 21,
    ml_dtypes.int2: 25, ml_dtypes.uint2: 25,
}  # fmt: skip
FLOAT8 = [
    ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2,
    ml_dtypes.float8_e5m2fnuz,
]  # fmt: skip


@st.composite
def layouts(draw, opset):
    """The shape of a tensor, that of its parameters, and the attributes that pair them."""
    shape = draw(st.lists(st.integers(2, 6), min_size=1, max_size=3))
    kinds = ["scalar", "one element", "axis", "blocked"][: 2 + (opset >= 13) + (opset >= 21)]
    kind, axis = draw(st.sampled_from(kinds[::-1])), draw(st.integers(-len(shape), len(shape) - 1))
    if kind == "axis":
        return shape, [shape[axis]], {"axis": axis}
    if kind != "blocked":
        return shape, [] if kind == "scalar" else [1], {}
    block_size, per_block = draw(st.integers(1, shape[axis] - 1)), list(shape)
    per_block[axis] = -(-shape[axis] // block_size)
    return shape, per_block, {"axis": axis, "block_size": block_size}


def _opset_and_real_type(draw, first):
    opset = draw(st.sampled_from([one for one in (10, 13, 19, 21, 22, 23, 25) if one >= first]))
    return opset, draw(st.sampled_from([np.float32, np.float16][: 1 + (opset >= 19)]))


def _near_ties(rng, shape, scale):
    halves = rng.integers(-300, 300, shape) / 2 * scale.astype(np.float64).flat[0]
    return np.where(rng.random(shape) < 0.1, np.inf * np.sign(halves + 1e-9), halves)


@pytest.mark.parametrize("dtype", FIRST_OPSET)
@seeded
@given(st.data(), generators)
def test_dequantize(dtype, data, rng):
    opset, real = _opset_and_real_type(data.draw, FIRST_OPSET[dtype])
    shape, per, attributes = data.draw(layouts(opset))
    x, zero_point = codes(rng, dtype, shape), codes(rng, dtype, per)
    if ml_dtypes.iinfo(dtype).bits >= 8:
        x = Fed(x, data.draw(st.sampled_from([(), range(3)])))
        zero_point = maybe_fed(data.draw, zero_point)
    inputs = [x, maybe_fed(data.draw, scales(rng, per, dtype=real)), zero_point]
    case = one_node("DequantizeLinear", inputs[: data.draw(st.integers(2, 3))], opset, **attributes)
    assert_lowers(case, "arithmetic", EXACT)


@pytest.mark.parametrize("dtype", FIRST_OPSET)
@seeded
@given(st.data(), generators)
def test_quantize(dtype, data, rng):
    opset, real = _opset_and_real_type(data.draw, FIRST_OPSET[dtype])
    shape, per, attributes = data.draw(layouts(opset))
    scale, zero_point = scales(rng, per, dtype=real), codes(rng, dtype, per)
    if opset >= 21 and data.draw(st.booleans()):
        zero_point, attributes["output_dtype"] = (
            None,
            helper.np_dtype_to_tensor_dtype(np.dtype(dtype)),
        )
    x = Fed(_near_ties(rng, shape, scale).astype(real), data.draw(st.sampled_from([(), range(3)])))
    inputs = [x, maybe_fed(data.draw, scale), zero_point]
    assert_lowers(
        one_node("QuantizeLinear", inputs, opset, widen=True, **attributes), "arithmetic", EXACT
    )


@pytest.mark.parametrize("x_type", [np.float32, np.float16])
@pytest.mark.parametrize("scale_type", [np.float32, np.float16])
@pytest.mark.parametrize("precision", [None, 1, 10])
def test_precision(x_type, scale_type, precision):
    x = Fed((reals(np.random.default_rng(0), 4096) * 40).astype(x_type))
    inputs = [x, scale_type(0.0371), np.int16(3)]
    assert_lowers(one_node("QuantizeLinear", inputs, 23, precision=precision), "arithmetic", EXACT)


@pytest.mark.parametrize("dtype", FLOAT8)
@pytest.mark.parametrize("saturate", [0, 1])
def test_float8(dtype, saturate):
    rng = np.random.default_rng(0)
    scale, zero_point = scales(rng, 3), np.zeros(3, dtype)
    x = Fed(reals(rng, 200, 3) * np.float32(10) ** rng.integers(-5, 5, (200, 3)).astype(np.float32))
    quantize = one_node("QuantizeLinear", [x, scale, zero_point], 19, widen=True, saturate=saturate)
    assert_lowers(quantize, "arithmetic", EXACT)
    every_code = np.arange(255, dtype=np.uint8).view(dtype).reshape(-1, 3)
    assert_lowers(one_node("DequantizeLinear", [every_code, Fed(scale)], 19), "arithmetic", EXACT)


@pytest.mark.parametrize("target", ["standard", "arithmetic"])
@pytest.mark.parametrize("dtype", [np.int8, np.uint16, ml_dtypes.int4])
def test_onnxruntime_domain(target, dtype):
    rng = np.random.default_rng(0)
    scale, zero_point = Fed(scales(rng, 3)), codes(rng, dtype, 3)
    if dtype != ml_dtypes.int4:  # Nothing at this opset could widen it for numpy.
        inputs = [Fed(reals(rng, 3, 4)), scale, zero_point]
        assert_lowers(one_node("com.microsoft.QuantizeLinear", inputs, 12, axis=0), target, EXACT)
    inputs = [codes(rng, dtype, (3, 4)), scale, zero_point]
    assert_lowers(one_node("com.microsoft.DequantizeLinear", inputs, 12, axis=0), target, EXACT)


@seeded
@given(generators, st.sampled_from([-5, 0, 5]), st.sampled_from([0, 1e-30, 1, 1e30]))
def test_dynamic_quantize(rng, center, spread):
    x = Fed((reals(rng, 3, 50) + center) * np.float32(spread))
    assert_lowers(one_node("DynamicQuantizeLinear", [x], 11, outputs=3), "arithmetic", EXACT)
