"""The prediction of integer kernels, against what onnxruntime's optimizer really does."""

import pytest

from qpasses.testing import parse_model
from qpasses_rules.targets.onnxruntime.analysis.layers import layers
from tests.support.qdq_networks import attention_network, inferred, residual_network
from tests.support.speed import integer_kernels, on_x86

pytestmark = on_x86

CONSTANTS = """float s = {0.5}, uint8 u = {128}, uint8 low = {0}, int8 i = {0},
    int8[8,8] w = {...}, int8[8,8,1,1] k = {...}, int4[8,8] packed = {...}, float[8] scale = {...},
    float[8] bias = {...}, int32[8] n = {...}, float step = {0.25}, int64[2] flat = {-1, 8}"""
UNSIGNED = "q = QuantizeLinear(x, s, u) a = DequantizeLinear(q, s, u)"
SIGNED = "q = QuantizeLinear(x, s, i) a = DequantizeLinear(q, s, i)"
WEIGHT, KERNEL = "b = DequantizeLinear(w, s, i)", "b = DequantizeLinear(k, s, i)"
CODED = "p = QuantizeLinear(r, s, u) y = DequantizeLinear(p, s, u)"
FLOAT = "y = Neg(r)"
MATRIX, BATCH, IMAGE = "4,8", "N,4,8", "1,8,4,4"

UNITS = [
    (True, BATCH, UNSIGNED, WEIGHT, "r = MatMul(a, b)", CODED),
    (True, BATCH, UNSIGNED, WEIGHT, "r = MatMul(a, b)", FLOAT),
    (True, BATCH, SIGNED, WEIGHT, "r = MatMul(a, b)", CODED),
    (False, BATCH, SIGNED, WEIGHT, "r = MatMul(a, b)", "y = Sub(r, a)"),
    (True, MATRIX, UNSIGNED, "f = Reshape(a, flat)", WEIGHT, "r = MatMul(f, b)", CODED),
    (False, BATCH, UNSIGNED, "b = DequantizeLinear<axis = 0>(w, scale) r = MatMul(a, b)", CODED),
    (False, BATCH, UNSIGNED, "b = DequantizeLinear(packed, s) r = MatMul(a, b)", CODED),
    (False, BATCH, WEIGHT, "r = MatMul(x, b)", FLOAT),
    (True, MATRIX, UNSIGNED, WEIGHT, "m = MatMul(a, b) r = Add(m, bias)", CODED),
    (False, MATRIX, UNSIGNED, WEIGHT, "m = MatMul(a, b) r = Add(m, bias)", FLOAT),
    (True, BATCH, UNSIGNED, WEIGHT, "m = MatMul(a, b) r = Add(m, bias)", FLOAT),
    (True, MATRIX, SIGNED, WEIGHT, "r = Gemm(a, b)", "y = Sub(r, a)"),
    (False, MATRIX, UNSIGNED, WEIGHT, "r = Gemm(a, b, bias)", FLOAT),
    (False, MATRIX, UNSIGNED, "b = DequantizeLinear(w, s) r = Gemm(a, b)", CODED),
    (True, IMAGE, UNSIGNED, KERNEL, "r = Conv(a, b, bias)", CODED),
    (True, IMAGE, UNSIGNED, KERNEL, "c = DequantizeLinear(n, step) r = Conv(a, b, c)", CODED),
    (False, IMAGE, UNSIGNED, KERNEL, "c = DequantizeLinear(n, s) r = Conv(a, b, c)", CODED),
    (False, IMAGE, UNSIGNED, KERNEL, "r = Conv(a, b)", FLOAT),
    (False, IMAGE, UNSIGNED, KERNEL, "c = Conv(a, b) r = Relu(c)", CODED),
    (True, IMAGE, UNSIGNED, KERNEL, "c = Conv(a, b) r = Relu(c)", CODED.replace(" u)", " low)")),
]


def model_of(shape, *nodes):
    return parse_model(f"g (float[{shape}] x) => (float[] y) <{CONSTANTS}> {{{' '.join(nodes)}}}")


@pytest.mark.parametrize("unit", UNITS, ids=lambda unit: " ".join(unit[2:]))
def test_a_unit(unit):
    expected, model = unit[0], model_of(*unit[1:])
    (layer,) = layers(inferred(model))
    assert layer.integer == expected == bool(integer_kernels(model))


@pytest.mark.parametrize("network", [residual_network, attention_network])
@pytest.mark.parametrize("form", [{}, {"codes": "uint8", "zero_point": 128}], ids=str)
def test_a_network(network, form):
    model = network(**form)
    found = layers(inferred(model))
    assert all(layer.quantized for layer in found)
    assert sum(layer.integer for layer in found) == integer_kernels(model)


def test_a_weight_alone_does_not_make_a_layer_quantized():
    (layer,) = layers(inferred(model_of(MATRIX, WEIGHT, "y = Gemm(x, b)")))
    assert (layer.quantized, layer.quantized_weight, layer.integer) == (False, True, False)
