"""No rewrite may clear the way for something that onnxruntime's optimizer gets wrong."""

import numpy as np
import onnx
import pytest

from qpasses.testing import parse_model
from tests.support.deployment import deployed_operators
from tests.support.running import outputs_of
from tests.support.speed import for_onnxruntime, on_x86

CONSTANTS = """float s = {0.05}, float t = {0.11}, float minus = {-0.05}, float coarse = {3},
    float ws = {0.003}, uint8 z = {100}, int8 i = {0}, float fine = {0.001}, int16 wide = {0},
    int8[32,32] w = {...}, float[32,32] real = {...}, float[32] bias = {...},
    float[32] w_scale = {...}, int32[32] steps = {...}, float two = {2}, float low = {-0.5},
    float high = {6}, int64[1] flat = {-1}, int64[2] rows = {64, 32}"""
X = np.random.default_rng(0).normal(size=(64, 32)).astype(np.float32)


def pair(result, source, parameters):
    return f"""{result}_codes = QuantizeLinear({source}, {parameters})
        {result} = DequantizeLinear({result}_codes, {parameters})"""


def model_of(*nodes):
    text = f"g (float[64,32] x) => (float[64,32] y) <{CONSTANTS}> {{ {' '.join(nodes)} }}"
    return parse_model(text)


def deployed_error(model, **options):
    result = for_onnxruntime(model, inputs=[{"x": X}], verify=False, **options).to_proto()
    exact = outputs_of(model, x=X)["y"]
    deployed = outputs_of(result, optimized=True, x=X)["y"]
    return np.linalg.norm(deployed - exact) / np.linalg.norm(exact)


RESHAPES = "row = Reshape(a, flat)  b = Reshape(row, rows)"
MODELS = {
    "two pairs": [pair("a", "x", "s, z"), RESHAPES, pair("y", "b", "t, z")],
    "a float weight": [
        pair("a", "x", "s, z"),
        "b = Mul(a, two)  c = Gemm(b, real)",
        pair("y", "c", "t, z"),
    ],
    "a float input": [
        "a = DequantizeLinear(w, w_scale)  b = Mul(a, two)  y = MatMul(x, b)",
    ],
    "a 16-bit input": [
        pair("a", "x", "fine, wide"),
        "b = DequantizeLinear(w, w_scale)  c = Mul(b, two)  y = MatMul(a, c)",
    ],
    "a bias that is finer than the sums": [
        pair("a", "x", "coarse, z"),
        "b = DequantizeLinear(w, t, i)  c = Gemm(a, b)  d = Add(c, bias)",
        pair("y", "d", "s, z"),
    ],
    "a clamp before a negative scale": [
        "n = Gemm(x, real)  c = Clip(n, low, high)  e = Concat<axis = 0>(c, c)",
        pair("both", "e", "minus, z"),
        "y, rest = Split<num_outputs = 2>(both)",
    ],
}


@on_x86
@pytest.mark.parametrize("nodes", MODELS.values(), ids=MODELS)
def test_a_new_hazard_is_parted(nodes):
    model = model_of(*nodes)
    assert deployed_error(model) < 1e-4 < deployed_error(model, disable=["part_new_hazards"])


@on_x86
def test_a_bias_whose_scale_callers_give_is_kept_out_of_the_kernel():
    """The absent zero point of the weight is all that keeps the original from fusing."""
    layer = "b = DequantizeLinear(w, ws)  c = DequantizeLinear(steps, t)  y = Gemm(a, b, c)"
    model = model_of(pair("a", "x", "s, z"), layer)
    model.graph.input.append(onnx.helper.make_tensor_value_info("t", onnx.TensorProto.FLOAT, []))
    assert deployed_error(model) < 1e-4 < deployed_error(model, disable=["part_new_hazards"])


def test_a_weight_only_layer_behind_an_identity_keeps_its_kernel():
    model = model_of("a = DequantizeLinear(w, w_scale)  b = Identity(a)  y = MatMul(x, b)")
    result = for_onnxruntime(model, verify=False).to_proto()
    assert deployed_operators(result) == deployed_operators(model)


def test_a_float_weight_that_onnxruntime_quantized_as_given_is_left_to_it():
    model = model_of(pair("a", "x", "s, z"), "c = Gemm(a, real)", pair("y", "c", "t, z"))
    assert "part_new_hazards" not in for_onnxruntime(model, verify=False).report["rules"]
