"""`inspect`, and its form on a terminal."""

import pytest

import qpasses
from qpasses.report.inspection import render
from qpasses.testing import parse_model
from tests.runtimes.forms import FORMS

BY_NAME = {form.name: form for form in FORMS}

MIXED = """
g (float[2,4] x) => (float[2,4] y)
  <float s = {0.1}, uint8 z = {7}, int8[4,4] w = {...}, int8 wz = {0}, float[4,4] f = {...}> {
  [quantize] q = QuantizeLinear(x, s, z)
  [gemm] g = com.microsoft.QGemm(q, s, z, w, s, wz)
  [plain] m = MatMul(g, f)
  [twirl] y = acme.Twirl(m)
}
"""


def refusal(model, target, **options):
    with pytest.raises(qpasses.IllegalNodesError) as raised:
        qpasses.inspect(model, target, **options)
    return raised.value


@pytest.mark.parametrize(
    ("form", "styles", "weight"),
    [
        ("Q/DQ Conv, int8 x int8 per channel", ["Q/DQ"], ("int8", "per channel", True)),
        ("QLinearConv, uint8 x uint8", ["QOperator"], ("uint8", "per tensor", False)),
        ("MatMulInteger, int8", ["dynamic"], ("int8", "per channel", True)),
        ("MatMulNBits, 4 bits", ["weight-only"], ("uint4", "blocks of 32", True)),
        ("uint4 weight, blocks of rows", ["weight-only"], ("uint4", "blocks of 16", False)),
        ("Cast and Mul by [8,1], Gemm", ["weight-only"], ("int8", None, True)),
    ],
)
def test_scheme(form, styles, weight):
    scheme = qpasses.inspect(BY_NAME[form].model())["scheme"]
    (found,) = (kind for kind in scheme["tensors"] if kind["role"] == "weight")
    assert scheme["styles"] == styles
    assert (found["type"], found["granularity"], found["symmetric"]) == weight


def test_a_float_model_has_no_scheme():
    report = qpasses.inspect(BY_NAME["FusedConv"].model())
    assert report["scheme"] == {"styles": [], "tensors": []}
    assert "Quantization: none" in render(report)


def test_bytes_by_type_and_layers_left_in_float():
    report = qpasses.inspect(parse_model(MIXED))
    assert report["bytes_by_type"] == {"float": 68, "int8": 17, "uint8": 1}
    assert (report["layers"], report["integer_layers"]) == (2, 1)
    assert report["float_layers"] == [
        {"node": "plain", "op": "MatMul", "reason": "is not quantized"}
    ]
    assert "blockers" not in report


@pytest.mark.parametrize(("weight", "at_risk"), [(127, ["layer"]), (63, [])])
def test_saturation_risk_follows_the_weights(weight, at_risk):
    model = parse_model(
        f"g (uint8[1,2] x) => (int32[1,1] y) <int8[2,1] w = {{{weight}, {weight}}}>"
        "{ [layer] y = MatMulInteger(x, w) }"
    )
    report = qpasses.inspect(model)
    assert [entry["node"] for entry in report["saturation"]] == at_risk
    assert f"without VNNI: {len(at_risk) or 'none'}" in render(report)


def test_every_blocker_is_listed_with_whether_it_can_be_lowered():
    error = refusal(parse_model(MIXED), "tract")
    outlook = {entry["node"]: entry["lowerable"] for entry in error.report["blockers"]}
    assert outlook == {"gemm": True, "twirl": False}
    assert not error.report["lowerable"]
    assert "can be lowered" in render(error.report)


def test_a_node_that_would_only_become_another_blocker_cannot_be_lowered():
    error = refusal(parse_model(MIXED), "tensorrt")
    (gemm,) = (entry for entry in error.report["blockers"] if entry["node"] == "gemm")
    assert not gemm["lowerable"]
    assert "it would leave a DequantizeLinear that has uint8 codes" in gemm["refusal"]


def test_a_blocker_is_followed_through_a_rise_of_the_opset():
    form = BY_NAME["MatMulNBits, 8 bits"]
    model = form.model()
    model.opset_import[0].version = 13
    (entry,) = refusal(model, "tensorrt").report["blockers"]
    assert not entry["lowerable"]
    assert refusal(model, "tract").report["lowerable"]


def test_the_options_of_optimize_decide_what_can_be_lowered():
    model = BY_NAME["QLinearAdd"].model()
    assert "optimize --target tract" in str(refusal(model, "tract"))
    assert not refusal(model, "tract", exact=True).report["lowerable"]


def test_a_legal_model_has_no_blockers():
    report = qpasses.inspect(BY_NAME["QLinearAdd"].model(), "opencv")
    assert report["blockers"] == []
    assert "cannot run: none" in render(report)


def test_names_stay_text():
    model = parse_model(MIXED)
    model.graph.node[2].name = "\x1b[2Jplain\nline"
    assert r"\x1b[2Jplain\nline" in render(qpasses.inspect(model))


SHARED_TABLE = """
g (int64[n,s] ids) => (float[n,s,8] logits)
  <uint8[8,1,16] table = {...}, float[8,1] scales = {...}, int64[2] rows = {8, 16}> {
  flat = Reshape(table, rows)
  x = com.microsoft.GatherBlockQuantized<bits = 4, block_size = 32>(flat, ids, scales)
  logits = com.microsoft.MatMulNBits<
    K = 32, N = 8, bits = 4, block_size = 32, accuracy_level = LEVEL
  >(x, table, scales)
}
"""


@pytest.mark.parametrize(("level", "integer_layers"), [("0", 0), ("4", 1)])
def test_a_packed_head_that_shares_its_table_with_the_embedding(level, integer_layers):
    report = qpasses.inspect(parse_model(SHARED_TABLE.replace("LEVEL", level)))
    assert [(kind["role"], kind["count"]) for kind in report["scheme"]["tensors"]] == [
        ("weight", 1)
    ]
    assert (report["layers"], report["integer_layers"]) == (1, integer_layers)
    assert report["saturation"] == []
