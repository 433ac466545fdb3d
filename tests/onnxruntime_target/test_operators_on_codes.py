"""Every operator that we put on codes, or shift, has a kernel there and gives the same bits."""

import pytest

from qpasses.testing import parse_model
from tests.support.speed import for_onnxruntime

CONSTANTS = """float s = {0.03}, float t = {0.011}, float wide = {3}, int8 z = {-7}, int8 zy = {20},
    int64[1] one = {1}, int64[1] two = {2}, int64[2] rows = {-1, 4}, float[0] roi = {},
    int64[4] twice = {1, 1, 2, 2}, float[4] by = {1, 1, 2, 1.5}, int64[4] batch = {3, 2, 4, 4},
    int64[8] pads = {0, 0, 1, 2, 0, 0, 0, -1}, int64[1,1,1,2] at = {3, 0}, int64[1,2] nd = {0, 1},
    int8[4,4] w = {...}, int8[2,2,3,3] k = {...}, int8 zw = {0}, int64[1] flat = {-1}"""

MOVERS = [
    "Flatten<axis = 2>(a)",
    "Reshape(a, rows)",
    "Squeeze(a)",
    "Transpose(a)",
    "Slice(a, one, two, two)",
    "Gather<axis = 2>(a, two)",
    "Concat<axis = 1>(a, a)",
    "Expand(a, batch)",
    "Tile(a, twice)",
    "Resize(a, roi, by)",
    "Pad(a, pads)",
    'Pad<mode = "reflect">(a, pads)',
    "MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [2, 2], ceil_mode = 1>(a)",
]

SHIFTED = [
    "r = GatherElements<axis = 3>(q, at)",
    "r = GatherND(q, nd)",
    "r, rest = Split<axis = 1>(q)",
    "r = QLinearConv<pads = [1, 1, 1, 1]>(q, s, z, k, s, zw, wide, zy)",
    "r = com.microsoft.QLinearSigmoid(q, s, z, t, zy)",
    "r = com.microsoft.QLinearLeakyRelu<alpha = 0.2>(q, s, z, t, zy)",
    "r = com.microsoft.QLinearConcat<axis = 1>(t, zy, q, s, z, q, t, zy)",
    'm = Reshape(q, rows) r = com.microsoft.QGemm(m, s, z, w, s, zw, "", wide, zy)',
]


def outcome(nodes, opset):
    body = f"q = QuantizeLinear(x, s, z) {nodes} y = Reshape(real, flat)"
    text = f"g (float[1,2,4,4] x) => (float[N] y) <{CONSTANTS}> {{ {body} }}"
    result = for_onnxruntime(parse_model(text, opset))
    assert result.report["validation"]["status"] == "exact"
    return result.to_proto().graph.node, result.report["rules"]


@pytest.mark.parametrize("opset", [12, 24])
@pytest.mark.parametrize("mover", MOVERS)
def test_a_mover_between_two_like_pairs_leaves_one(mover, opset):
    pair = "p = QuantizeLinear(m, s, z) real = DequantizeLinear(p, s, z)"
    nodes, _ = outcome(f"a = DequantizeLinear(q, s, z) m = {mover} {pair}", opset)
    assert sum(node.op_type.endswith("uantizeLinear") for node in nodes) == 2


@pytest.mark.parametrize("nodes", SHIFTED)
def test_a_region_is_shifted_through(nodes):
    result, rules = outcome(f"{nodes} real = DequantizeLinear(r, t, zy)", 17)
    assert rules["activations_to_uint8"] == 1
    assert "Cast" not in [node.op_type for node in result]
