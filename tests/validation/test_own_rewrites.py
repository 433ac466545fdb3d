"""Rules are held to the class that they declare, and named when they break it."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_ir import Value

import qpasses
from qpasses.rewrite import EXACT, Builder, rule
from qpasses.testing import parse_model
from qpasses.validation.history import History, Phase, Statement
from qpasses.validation.numerics import Numerics
from tests.support.command import run_command
from tests.support.networks import changed, encoder, perceptron


def made_by(numerics, *values, **statements):
    touched = dict.fromkeys(values, ("the_rule",))
    phase = Phase(None, numerics == Numerics.LOSSY, {"the_rule"}, touched, statements=statements)
    return History(numerics={"the_rule": numerics}, phases=[phase])


@rule(lambda op, x: op.Relu(x), numerics=EXACT)
def relu_is_abs(b: Builder, x: Value) -> Value:
    """Wrong on purpose."""
    return b.Abs(x)


def test_a_wrong_rule_is_caught_named_and_shown():
    with pytest.raises(qpasses.MismatchError) as caught:
        qpasses.optimize(encoder(), rules=[relu_is_abs])
    failure = caught.value.report["validation"]["failure"]
    assert (failure["value"], failure["rules"]) == ("active0", ["relu_is_abs"])
    for part in (
        "'active0'",
        "(Abs)",
        "is off by up to",
        "--disable relu_is_abs",
        failure["region"],
    ):
        assert part in str(caught.value)
    original, candidate = (
        Path(failure["region"], f"{one}.onnx") for one in ("original", "candidate")
    )
    assert [node.op_type for node in onnx.load(original).graph.node] == ["Relu"]
    assert [node.op_type for node in onnx.load(candidate).graph.node] == ["Abs"]
    with pytest.raises(qpasses.MismatchError, match="is off by"):
        qpasses.verify(original, candidate, inputs=[original.with_name("inputs.npz")])
    qpasses.optimize(encoder(), rules=[relu_is_abs], disable=["relu_is_abs"])


def test_the_region_is_saved_beside_the_output_whatever_the_names(tmp_path, capsys):
    model = parse_model('g (float[8] file) => (float[8] "../y") { "../y" = Relu(file) }')
    folder, report = tmp_path / "out", tmp_path / "report.json"
    folder.mkdir()
    onnx.save(model, tmp_path / "in.onnx")
    words = "optimize", tmp_path / "in.onnx", folder / "m.onnx", "--rules", __file__
    assert run_command(capsys, *words, "--report", report).code == 1
    (region,) = folder.iterdir()
    assert region.name.startswith("m.onnx.failure-")
    assert list(np.load(region / "inputs.npz")) == ["file"]
    assert json.loads(report.read_text())["validation"]["failure"]["region"] == str(region)


DIVIDE = "g (float[256] x) => (float[256] y) <float k = {3}> { y = Div(x, k) }"
MULTIPLY = "g (float[256] x) => (float[256] y) <float r = {0.33333333}> { y = Mul(x, r) }"


def test_an_exact_rule_may_not_round(judge):
    assert judge(DIVIDE, MULTIPLY, made_by(Numerics.EXACT, "y")).status == "failed"


def test_a_rounding_rule_may_round_and_no_more(judge):
    history = made_by(Numerics.ROUNDING, "y")
    verdict = judge(DIVIDE, MULTIPLY, history)
    (layer,) = verdict.to_report()["layers"]
    assert (verdict.status, layer["value"], layer["rules"]) == ("close", "y", ["the_rule"])
    assert 0 < layer["error"] < 1e-6 < layer["bound"]
    assert judge(DIVIDE, MULTIPLY.replace("0.33333333", "0.3335"), history).status == "failed"


@pytest.mark.parametrize(
    ("numerics", "scale", "status"),
    [
        (Numerics.ROUNDING, 1.0003, "failed"),
        (Numerics.ONE_STEP, 1.0003, "close"),
        (Numerics.ONE_STEP, 1.002, "failed"),
    ],
)
def test_a_one_step_rule_has_a_wider_boundary_and_no_more(judge, numerics, scale, status):
    text = "g (uint8[256] x) => (uint8[256] y) <float s = {{1}}, float t = {{{}}}> {{ {} }}"
    body = "real = DequantizeLinear(x, s) y = QuantizeLinear(real, t)"
    original, candidate = (text.format(1.37 * one, body) for one in (1, scale))
    candidate = candidate.replace("float t", "float u").replace("real, t", "real, u")
    assert judge(original, candidate, made_by(numerics, "y")).status == status


def with_new_constants(model):
    """As the editor names them."""
    stored = {tensor.name for tensor in model.graph.initializer}
    for tensor in model.graph.initializer:
        tensor.name += "'"
    for node in model.graph.node:
        node.input[:] = [f"{name}'" if name in stored else name for name in node.input]
    return model


def test_codes_that_lost_their_names_and_signedness_are_found(judge):
    history = made_by(Numerics.ONE_STEP, "y", *(f"k{n}" for n in range(11)))
    right = with_new_constants(perceptron(fused=True))
    assert judge(perceptron(signed=True), right, history).status == "close"
    wrong = with_new_constants(changed(perceptron(fused=True), "w4", np.fliplr))
    assert judge(perceptron(signed=True), wrong, history).status == "failed"


LOSSY = "g (float[256] x) => (float[256] y) <float k = {{64}}, float c = {{5}}> {{ {} }}"
PRECISE = LOSSY.format("t = Sin(x) y = Add(t, c)")
COARSE = "s = Sin(x) up = Mul(s, k) whole = Round(up)"
STATED = Statement(("x",), lambda x: np.rint(np.sin(x) * 64) / 64)


def test_a_lossy_rule_is_held_to_its_statement(judge):
    history = made_by(Numerics.LOSSY, "t", t=STATED)
    candidate = f"{COARSE} t = Div(whole, k) y = Add(t, c)"
    verdict = judge(PRECISE, LOSSY.format(candidate), history)
    assert verdict.status == "close", verdict.summary
    assert 1e-4 < verdict.to_report()["outputs"][0]["relative_error"] < 1e-2
    wrong = LOSSY.format(candidate.replace("Round", "Floor"))
    assert judge(PRECISE, wrong, history).status == "failed"


def test_the_loss_is_reported_by_layer_and_may_be_limited(judge):
    arguments = (
        PRECISE,
        LOSSY.format(f"{COARSE} t = Div(whole, k) y = Add(t, c)"),
        made_by(Numerics.LOSSY, "t", t=STATED),
    )
    (layer,) = judge(*arguments, min_snr=40).to_report()["layers"]
    assert layer["error"] <= layer["bound"] < layer["loss"] < 0.05
    assert "below the 90 dB of --min-snr" in judge(*arguments, min_snr=90).summary


def test_a_lossy_rule_without_a_statement_cannot_be_checked(judge):
    candidate = LOSSY.format(f"{COARSE} t = Div(whole, k) y = Add(t, c)")
    verdict = judge(PRECISE, candidate, made_by(Numerics.LOSSY, "t"))
    assert verdict.status == "unverified"
    assert "--disable the_rule" in verdict.summary


def test_the_optimizers_own_flips_are_no_alarm(judge):
    history = made_by(Numerics.ONE_STEP, "y", *(f"k{n}" for n in range(11)))
    verdict = judge(
        perceptron(signed=True), perceptron(signed=True, fused=True), history, deployed=True
    )
    (output,) = verdict.to_report()["deployed"]
    assert verdict.status == "close"
    assert 0 < output["result"] <= output["bound"]


def test_a_result_that_the_optimizer_degrades_fails(judge):
    """onnxruntime merges two pairs in a row into one, unless something stands between them."""
    text = """g (float[256] x) => (float[256] y)
      <float coarse = {{1}}, float fine = {{0.01}}, uint8 z = {{128}}> {{
      a = QuantizeLinear(x, coarse, z) b = DequantizeLinear(a, coarse, z) {}
      d = QuantizeLinear({}, fine, z) y = DequantizeLinear(d, fine, z)
    }}"""
    original, candidate = text.format("n = Neg(b) c = Neg(n)", "c"), text.format("", "b")
    sample = {"x": np.linspace(-1.2, 1.2, 256, dtype=np.float32)}
    assert judge(original, candidate, inputs=[sample]).status == "exact"
    verdict = judge(original, candidate, deployed=True, inputs=[sample])
    assert verdict.status == "failed"
    assert "optimizer on" in verdict.summary


def test_a_wrong_rule_is_found_at_its_node_in_a_branch_that_repeats_names():
    """As the two branches of a merged decoder do."""
    model = parse_model("""g (float[8] x, bool c) => (float[8] y) {
      y = If(c) <
        then_branch = t () => (float[8] b) { a = Neg(x)  b = Exp(a) },
        else_branch = e () => (float[8] b) { a = Relu(x)  b = Exp(a) }>
    }""")
    with pytest.raises(qpasses.MismatchError) as caught:
        qpasses.optimize(model, rules=[relu_is_abs])
    assert caught.value.report["validation"]["failure"]["operator"] == "Abs"
