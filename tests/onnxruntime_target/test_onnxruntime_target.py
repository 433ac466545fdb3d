"""Whole models under `--target onnxruntime`, as onnxruntime then runs them."""

import pytest

from qpasses.base.errors import IllegalNodesError
from qpasses.testing import parse_model
from tests.support.deployment import deployed_operators
from tests.support.qdq_networks import attention_network, residual_network
from tests.support.speed import for_onnxruntime, integer_kernels, on_x86

FORMS = [
    {},
    {"zero_point": -128, "opset": 11},
    {"zero_point": -20, "per_channel": True, "opset": 13},
    {"codes": "uint8", "zero_point": 128, "per_channel": True, "opset": 21},
    {"domain": "com.microsoft.", "opset": 19},
    {"opset": 25},
]

CONSTANTS = """float s = {0.5}, uint8 z = {9}, int8 i = {0}, float[4] scale = {1, 0.1, 3, 0.5},
    int8[4,4] w = {1, -2, 3, 4, 5, 6, -7, 8, 9, 10, 11, -12, 13, 14, 15, 16},
    int32[4] n = {900, 5, -700, 0}"""


def optimized(model, **options):
    result = for_onnxruntime(model, **options)
    return result.to_proto(), result.report


def model_of(x, y, nodes, opset=21):
    return parse_model(f"g ({x}[3,4] x) => ({y}[3,4] y) <{CONSTANTS}> {{ {nodes} }}", opset)


@on_x86
@pytest.mark.parametrize("form", FORMS, ids=str)
@pytest.mark.parametrize("network, count", [(residual_network, 4), (attention_network, 6)])
def test_every_layer_runs_in_integers_and_no_bit_changes(network, count, form):
    model, report = optimized(network(**form))
    assert integer_kernels(model) == count
    assert "QLinearSoftmax" not in deployed_operators(model)
    assert report["validation"]["status"] == "exact"
    assert not optimized(model, verify=False)[1]["rules"]


@on_x86
def test_a_symmetric_network_is_never_float_between_its_ends():
    found = deployed_operators(optimized(residual_network(), verify=False)[0])
    assert found["QuantizeLinear"] == found["DequantizeLinear"] == 1


@on_x86
@pytest.mark.parametrize("codes, count", [("int8", 2), ("int4", 1)])
def test_a_training_time_export_runs_in_integers(codes, count):
    """The second Conv has no quantizer after it, and as a matmul it needs an 8-bit weight."""
    text = f"""g (float[1,32,6,6] x) => (float[1,32,6,6] y)
        <float s = {{0.1}}, int8 z = {{0}}, float ws = {{0.002}}, {codes}[32,32,1,1] w = {{...}},
        float[32] gamma = {{...}}, float[32] beta = {{...}}, float[32] scale = {{...}}> {{
        q = QuantizeLinear(x, s, z)  a = DequantizeLinear(q, s, z)  b = DequantizeLinear(w, ws)
        c = Conv(a, b)  n = BatchNormalization(c, gamma, beta, beta, scale)  r = Relu(n)
        p = QuantizeLinear(r, s, z)  d = DequantizeLinear(p, s, z)
        e = Conv(d, b, beta)  y = Add(e, x) }}"""
    model = parse_model(text)
    assert not integer_kernels(model)
    result, report = optimized(model)
    assert integer_kernels(result) == count
    assert report["validation"]["deployed"][0]["result"] < 0.01


def test_16_bit_activations_keep_their_type():
    model, report = optimized(residual_network(codes="int16", opset=21))
    assert report["validation"]["status"] == "exact"
    assert not integer_kernels(model)


@pytest.mark.parametrize(
    "layer",
    [
        "b = DequantizeLinear<axis = 0>(w, scale) y = MatMul(a, b)",
        "b = DequantizeLinear(w, s, i) c = DequantizeLinear(n, s) y = Gemm(a, b, c)",
        "b = DequantizeLinear(w, s, i) c = DequantizeLinear(n, s) m = MatMul(a, b) y = Add(m, c)",
        "d = DequantizeLinear<axis = 0>(w, scale) b = Transpose(d) y = MatMul(x, b)",
    ],
)
def test_a_layer_that_onnxruntime_could_spoil_comes_out_right(layer):
    nodes = f"q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s, z) {layer}"
    (output,) = optimized(model_of("float", "float", nodes))[1]["validation"]["deployed"]
    assert output["result"] < 1e-5


@pytest.mark.parametrize(
    "form",
    [
        ("float", "uint8", "y = QuantizeLinear(x, s)", 28),
        ("int32", "uint8", "y = QuantizeLinear(x, s)", 13),
        ("int8", "uint8", "y = QLinearMatMul(x, s, i, w, s, i, s, z)", 21),
    ],
    ids=str,
)
def test_a_form_without_a_kernel_is_lowered(form):
    with pytest.raises(Exception, match="Could not find an implementation"):
        deployed_operators(model_of(*form))
    assert deployed_operators(optimized(model_of(*form))[0])


def test_float4_cannot_be_lowered():
    nodes = "q = QuantizeLinear<output_dtype = 23>(x, s)  y = DequantizeLinear(q, s)"
    with pytest.raises(IllegalNodesError, match="no kernel for float4"):
        optimized(model_of("float", "float", nodes, 23))
