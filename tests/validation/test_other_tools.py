"""Candidates that come with no history, and whose names mean nothing."""

import numpy as np
import onnx
import pytest

import qpasses
from qpasses.model.stored import read
from qpasses.testing import parse_model
from tests.support.networks import changed, encoder, perceptron
from tools.bench_mutations import effective_mutants, our_check, our_rewrite
from tools.mutants import KINDS, renamed


@pytest.mark.parametrize("signed", [False, True], ids=["same codes", "other signedness"])
def test_flipped_codes_that_grow_are_no_alarm(judge, signed):
    verdict = judge(perceptron(signed=signed), perceptron(fused=True))
    assert verdict.status == "close", verdict.summary
    assert verdict.to_report()["outputs"][0]["relative_error"] > 1e-4
    assert max(layer["error"] for layer in verdict.to_report()["layers"]) == 1


@pytest.mark.parametrize("layer", [1, 5, 10])
def test_a_scale_one_percent_off_is_found_among_those_flips(judge, layer):
    wrong = changed(perceptron(fused=True), f"s{layer}", lambda scale: scale * 1.01)
    assert judge(perceptron(), wrong).status == "failed"


@pytest.mark.parametrize("rename", [False, True], ids=["names kept", "names shuffled"])
def test_every_planted_bug_is_caught(runtime, rename):
    stored, rng = read(encoder()), np.random.default_rng(1)
    real = {"ids": rng.integers(0, 2000, (1, 96)), "attention_mask": np.ones((1, 96), np.int64)}
    passes = our_check(stored, runtime, rename)
    planted = list(effective_mutants(stored, real, runtime, each=1, seed=0))
    assert passes(stored)
    assert [(one.kind, one.node) for one in planted if passes(one.model)] == []
    assert {one.kind for one in planted} == set(KINDS) - {"Transpose dropped"}


def test_every_planted_bug_is_caught_when_a_rule_makes_it(runtime):
    stored, rng = read(encoder()), np.random.default_rng(1)
    real = {"ids": rng.integers(0, 2000, (1, 96)), "attention_mask": np.ones((1, 96), np.int64)}
    passes = our_rewrite(stored, runtime, "onnxruntime")
    planted = list(effective_mutants(stored, real, runtime, each=1, seed=0))
    assert planted and passes(stored)
    assert [(one.kind, one.node) for one in planted if passes(one.model)] == []


def test_a_dropped_transpose_is_caught(judge):
    text = "g (float[4, 4] x) => (float[4, 4] y) {{ t = {}(x) y = Relu(t) }}"
    assert judge(text.format("Transpose"), text.format("Identity")).status == "failed"


@pytest.mark.parametrize(("table", "row"), [("words", 1234), ("places", 77)])
def test_one_wrong_row_of_a_table_is_caught(judge, table, row):
    def zero_it(array):
        array[row] = 0
        return array

    assert judge(encoder(), changed(encoder(), table, zero_it)).status == "failed"


def test_the_first_wrong_value_is_named_whatever_it_is_called(judge):
    wrong = renamed(read(changed(encoder(), "w1", np.flipud))).skeleton().whole()
    failure = judge(encoder(), wrong).to_report()["failure"]
    (second_product,) = (
        node.output[0]
        for node, source in zip(wrong.graph.node, encoder().graph.node, strict=True)
        if source.output[0] == "product1"
    )
    assert (failure["value"], failure["operator"]) == (second_product, "MatMul")


def test_a_name_reused_for_something_else_is_no_alarm(judge):
    text = "g (float[64] x) => (float[64] y) <float a = {{0.3}}, float b = {{7.1}}> {{ {} }}"
    verdict = judge(
        text.format("t = Mul(x, a) y = Mul(t, b)"), text.format("t = Mul(x, b) y = Mul(t, a)")
    )
    assert verdict.status == "close"


TIES = """g (uint8[4096] a, uint8[4096] b) => (uint8[4096] y)
  <float half = {{0.5}}, float one = {{{scale}}}, uint8 z = {{0}}, uint8 odd = {{{zero}}}>
  {{ {body} }}"""
SPELLED_OUT = TIES.format(
    scale=1,
    zero=1,
    body="""p = DequantizeLinear(a, half, z) q = DequantizeLinear(b, half, z)
      s = Add(p, q) y = QuantizeLinear(s, one, odd)""",
)
FUSED = "y = com.microsoft.QLinearAdd(a, half, z, b, half, z, one, odd)"


def test_ties_may_round_the_other_way(judge):
    verdict = judge(SPELLED_OUT, TIES.format(scale=1, zero=1, body=FUSED))
    assert verdict.status == "close"
    assert verdict.to_report()["outputs"][0]["differing"] > 0.1


def test_one_code_everywhere_is_a_wrong_zero_point(judge):
    assert judge(SPELLED_OUT, TIES.format(scale=1, zero=0, body=FUSED)).status == "failed"


def test_a_sum_that_cancels_is_held_to_its_own_noise(judge):
    text = "g (float[256] x) => (float[256] y) <float big = {{3000}}> {{ {} }}"
    original = text.format("a = Mul(x, big) b = Add(a, x) y = Sub(b, a)")
    assert judge(original, text.format("y = Identity(x)")).status == "close"


def test_mask_values_do_not_loosen_the_bound(judge):
    text = """g (float[4, 8] x, int64[4, 8] mask) => (float[4, 8] y)
      <float low = {{-3e38}}, float k = {{{}}}> {{
      seen = Cast<to = 9>(mask)
      scaled = Mul(x, k)
      y = Where(seen, scaled, low)
    }}"""
    assert judge(text.format(1), text.format(1.01)).status == "failed"


def test_a_size_folded_to_a_constant_is_caught_at_the_other_size(judge):
    text = "g (float[n] x) => (float[n] y) <float two = {{2}}> {{ {} y = Div(x, count) }}"
    original = text.format("size = Size(x) count = Cast<to = 1>(size)")
    assert judge(original, text.format("count = Identity(two)")).status == "failed"


TWO_WAYS = (
    "g (float[n, 4] x, float[1] k) => (float[n, 4] a, float[n, 4] b) <float[1] k = {2}>"
    " { a = Mul(x, k) b = Neg(x) }"
)


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("float[n, 4] x", "float[2, 4] x", "input 'x' is float[2,4] instead of float[n,4]"),
        ("float[n, 4] b", "double[n, 4] b", "output 'b' is double[n,4] instead of float[n,4]"),
        ("[n, 4] b", "[2, 4] b", "output 'b' is declared float[2,4], but has shape [3,4]"),
        (", float[1] k)", ")", "input 'k' is missing"),
        (", float[1] k)", ", float[1] k, bool extra)", "input 'extra' is new"),
        ("a, float[n, 4] b", "b, float[n, 4] a", "the outputs are in another order"),
        ("{2}", "{3}", "input 'k' has another default"),
        (" <float[1] k = {2}>", "", "input 'k' has lost its default"),
    ],
)
def test_the_interface_must_be_the_same(judge, old, new, fault):
    verdict = judge(TWO_WAYS, TWO_WAYS.replace(old, new))
    assert (verdict.status, verdict.summary) == ("failed", f"the models differ: {fault}")


def test_verify_reports_both_models():
    report = qpasses.verify(perceptron(2), perceptron(2, fused=True)).report
    assert (report["before"]["nodes"], report["after"]["nodes"]) == (10, 4)
    assert report["validation"]["status"] in ("exact", "close")


def test_verify_raises_with_its_report():
    with pytest.raises(qpasses.MismatchError) as caught:
        qpasses.verify(parse_model(TWO_WAYS), parse_model(TWO_WAYS.replace("Neg", "Abs")))
    assert caught.value.report["validation"]["failure"]["value"] == "b"


def test_verify_takes_the_options_that_narrowed_the_candidate():
    options = {"dims": {"n": 5}, "freeze_initializers": True, "outputs": ["a"]}
    narrowed = qpasses.optimize(parse_model(TWO_WAYS), **options).to_proto()
    report = qpasses.verify(parse_model(TWO_WAYS), narrowed, **options).report
    assert report["validation"]["summary"] == "every output is the same expression"


def test_codes_in_another_layout_are_followed(judge):
    """Each layer of the candidate multiplies the other way round, and so holds the transpose."""
    candidate = perceptron(fused=True, signed=True)
    for node in candidate.graph.node[1:-1]:
        data, weight, result = node.input[:3], node.input[3:6], node.input[6:]
        turned = f"{weight[0]} turned"
        candidate.graph.node.append(onnx.helper.make_node("Transpose", weight[:1], [turned]))
        node.input[:] = [turned, *weight[1:], *data, *result]
    candidate.graph.node[0].output[0], candidate.graph.node[11].input[0] = "first", "last"
    candidate.graph.node.append(onnx.helper.make_node("Transpose", ["first"], ["k0"]))
    candidate.graph.node.append(onnx.helper.make_node("Transpose", ["k10"], ["last"]))
    verdict = judge(perceptron(signed=True), candidate)
    assert verdict.status == "close", verdict.summary
    assert verdict.to_report()["outputs"][0]["relative_error"] > 1e-4


def test_a_layer_that_takes_the_name_of_its_own_copy_is_no_alarm(judge):
    """A swish with a factor of 1, as Paddle exports it, and as onnxslim leaves it."""
    text = """g (float[n, 8] x) => (float[n, 8] y) <float[8, 8] w = {{...}}, float one = {{1}}> {{
      h = MatMul(x, w) r = Relu(h) {} gate = Sigmoid(scaled) y = Mul({}, gate)
    }}"""
    original = text.format("a = MatMul(r, w) scaled = Mul(a, one)", "a")
    assert judge(original, text.format("scaled = Gemm(r, w)", "scaled")).status == "exact"
