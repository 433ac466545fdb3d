"""Small pairs, each right or only just wrong, as another tool might make them."""

import numpy as np
import onnx
import pytest

import qpasses
from qpasses.testing import parse_model
from qpasses.validation.pieces import visits

ATTENTION = """g (float[16, 32] x) => (float[16, 16] y)
  <float[32, 8] wq = {{...}}, float[32, 8] wk = {{...}}, float[8] bias = {{...}},
   float eighth = {{0.125}}, float step = {{0.004}}, uint8 z = {{0}}> {{
  q = MatMul(x, wq)
  k = MatMul(x, wk)
  {keys}
  raw = MatMul(q, turned)
  scores = Mul(raw, eighth)
  weights = Softmax(scores)
  codes = QuantizeLinear(weights, step, z)
  coarse = DequantizeLinear(codes, step, z)
  y = Add(coarse, weights)
}}"""
BIASED = ATTENTION.format(keys="biased = Add(k, bias) turned = Transpose(biased)")


def test_a_dropped_bias_that_softmax_hides_is_caught(judge):
    verdict = judge(BIASED, ATTENTION.format(keys="turned = Transpose(k)"))
    assert verdict.status == "failed"
    assert verdict.to_report()["failure"]["value"] == "k"


def test_a_bias_that_moves_into_the_layer_before_is_no_alarm(judge):
    fused = ATTENTION.format(keys="biased = Gemm(x, wk, bias) turned = Transpose(biased)")
    assert judge(BIASED, fused).error() is None


def test_without_a_quantizer_a_bias_that_cancels_may_go(judge):
    texts = BIASED, ATTENTION.format(keys="turned = Transpose(k)")
    floats = (one.replace("Add(coarse, weights)", "Identity(weights)") for one in texts)
    assert judge(*floats).status == "close"


def test_a_zero_point_that_normalization_hides_is_caught(judge):
    text = """g (float[16, 32] x) => (float[16, 32] y)
      <uint8[32, 32] w = {{...}}, uint8 wz = {{{}}}, float[32] gain = {{...}}> {{
      codes, scale, zero = DynamicQuantizeLinear(x)
      sums = MatMulInteger(codes, w, zero, wz)
      wide = Cast<to = 1>(sums)
      scaled = Mul(wide, scale)
      y = LayerNormalization(scaled, gain)
    }}"""
    assert judge(text.format(128), text.format(129)).to_report()["failure"]["value"] == "sums"


def test_a_constant_that_moves_few_codes_is_caught(judge):
    text = """g (float[64, 256] x) => (uint8[64, 256] y)
      <float bias = {{{}}}, float s = {{0.1}}, uint8 z = {{128}}> {{
      moved = Add(x, bias)
      y = QuantizeLinear(moved, s, z)
    }}"""
    assert judge(text.format(0.013), text.format(0.0133)).status == "failed"


@pytest.mark.parametrize("operand", ["x", "same"], ids=["alone", "beside a rewrite"])
def test_codes_that_could_flip_inside_a_layer_excuse_no_wrong_scale(judge, operand):
    text = """g (float[16, 64] x) => (float[16, 32] y)
      <int8[64, 32] w = {{...}}, float s = {{{}}}, float one = {{1}}> {{
      same = Mul(x, one)
      y = com.microsoft.DynamicQuantizeMatMul({}, w, s)
    }}"""
    # A range of 255 makes the step 1, and two rows of ties then flip under any noise.
    x = np.random.default_rng(0).integers(0, 3, (16, 64)).astype(np.float32)
    x[:2] += 0.5
    x[2, 0] = 255
    verdict = judge(text.format(0.01, "x"), text.format(0.0101, operand), inputs=[{"x": x}])
    assert verdict.status == "failed"


WRONG = {
    "a detour through float16": (
        "g (float[4, 64] x) => (float[4, 64] y) { y = Relu(x) }",
        "y = Relu(x)", "half = Cast<to = 10>(x) back = Cast<to = 1>(half) y = Relu(back)",
    ),
    "a weight rounded to float16": (
        "g (float[4, 64] x) => (float[4, 8] y) <float[64, 8] w = {...}> { y = MatMul(x, w) }",
        "y = MatMul(x, w)", "half = Cast<to = 10>(w) back = Cast<to = 1>(half) y = MatMul(x, back)",
    ),
    "a float16 scale one percent off": (
        "g (float16[4, 64] x) => (float16[4, 64] y) <float s = {0.3}>"
        " { half = Cast<to = 10>(s) y = Mul(x, half) }",
        "0.3", "0.303",
    ),
    "wider random numbers": (
        "g (float[64] x) => (float[64] y) { r = RandomNormalLike<scale = 1.0>(x) y = Add(r, x) }",
        "1.0", "1.1",
    ),
    "another input to a plug-in": (
        "g (float[8] x) => (float[8] y) <float k = {2.0}> { m = Mul(x, k) y = vendor.Plugin(m) }",
        "2.0", "2.02",
    ),
    "a clamp inside a quantizer's range": (
        "g (float[16] x) => (uint8[16] y) <float s = {4}, float top = {1100}>"
        " { held = Min(x, top) y = QuantizeLinear(held, s) }",
        "1100", "900",
    ),
    "new keys before the past": (
        "g (float[b, 2, s, 4] k, float[b, 2, p, 4] past) => (float[b, 2, ?, 4] y)"
        " { y = Concat<axis = 2>(past, k) }",
        "past, k)", "k, past)",
    ),
    "a pool that rounds its size up": (
        "g (float[1, 2, h, w] x) => (float[1, 2, ?, ?] y)"
        " { y = MaxPool<kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 0>(x) }",
        "ceil_mode = 0", "ceil_mode = 1",
    ),
}  # fmt: skip


@pytest.mark.parametrize("fault", WRONG)
def test_a_small_fault_is_caught(judge, fault):
    text, old, new = WRONG[fault]
    assert judge(text, text.replace(old, new)).status == "failed"


def test_a_float16_scale_may_be_off_in_its_last_place(judge):
    text, *_ = WRONG["a float16 scale one percent off"]
    assert judge(text, text.replace("0.3", "0.3002")).status == "close"


NBITS = """g (float[8, 64] x) => (float[8, 16] y)
  <uint8[16, 2, 16] w = {{...}}, float[16, 2] scales = {{...}}> {{
  y = com.microsoft.MatMulNBits<K = 64, N = 16, bits = 4, block_size = 32, accuracy_level = {}>(
    x, w, scales)
}}"""


@pytest.mark.parametrize(
    ("before", "after", "status"), [(0, 4, "failed"), (4, 4, "exact"), (0, 1, "exact")]
)
def test_leave_to_quantize_an_activation_may_not_be_added(judge, before, after, status):
    assert judge(NBITS.format(before), NBITS.format(after)).status == status


LOOP = """g (float[8] x) => (float[8] y)
  <int64 trips = {{50}}, int64 cap = {{{cap}}}, float a = {{0.3}}, float b = {{3.1}}> {{
  t = Mul(x, {outside[0]})
  start = Mul(t, {outside[1]})
  y = Loop<body = turn (int64 i, bool go, float[8] v) => (bool on, float[8] w) {{
    on = Identity(go)
    held = Min(i, cap)
    step = Cast<to = 1>(held)
    u = Mul(v, {inside[0]})
    shrunk = Mul(u, {inside[1]})
    w = Add(shrunk, step)
  }}>(trips, "", start)
}}"""


@pytest.mark.parametrize(("outside", "inside"), [("ba", "ab"), ("ab", "ba")])
@pytest.mark.parametrize(("cap", "fails"), [(99, False), (45, True)])
def test_a_late_trip_is_checked_whatever_else_differs(judge, outside, inside, cap, fails):
    original = LOOP.format(cap=99, outside="ab", inside="ab")
    verdict = judge(original, LOOP.format(cap=cap, outside=outside, inside=inside))
    assert verdict.status in (["failed"] if fails else ["close", "exact"])


def test_a_loop_that_goes_wrong_after_the_trips_visited_is_held_whole(judge, monkeypatch):
    monkeypatch.setattr(visits, "_MAX_TRIPS", 10)
    original = LOOP.format(cap=99, outside="ab", inside="ab")
    assert judge(original, LOOP.format(cap=45, outside="ba", inside="ab")).status == "failed"


def test_a_half_precision_constant_excuses_no_late_trip(judge):
    def with_a_half(cap):
        text = LOOP.format(cap=cap, outside="ab", inside="ab").replace("x, a)", "x, wide)")
        text = text.replace("  t = ", "wide = Cast<to = 1>(half) t = ")
        return text.replace("<int64 trips", "<float16 half = {15360}, int64 trips")

    assert judge(with_a_half(99), with_a_half(45)).status == "failed"


def test_an_original_whose_types_clash_is_invalid_input(judge):
    text = "g (float16[8] x) => (float16[8] y) <float k = {2}> { m = Mul(x, k) y = Neg(m) }"
    with pytest.raises(qpasses.InvalidModelError, match="Type Error"):
        judge(text, text.replace("Neg", "Abs"))


def test_a_small_file_gets_no_gigabytes(judge):
    text = """g (float[4] x) => (float y) <int64[2] size = {300000000, 4}> {
      wide = Expand(x, size)
      y = ReduceSum<keepdims = 0>(wide)
    }"""
    verdict = judge(text, text.replace("ReduceSum", "ReduceL1"))
    assert verdict.status == "unverified"
    assert "more than 1 GiB" in verdict.summary


@pytest.mark.parametrize(
    "option", [{"target": "tract"}, {"verify": False}, {"only": ["x"]}, {"external_data": False}]
)
def test_verify_refuses_what_it_would_ignore(option):
    with pytest.raises(qpasses.UsageError, match=f"verify cannot honour .*{next(iter(option))}"):
        qpasses.verify(parse_model(BIASED), parse_model(BIASED), **option)


def test_optimize_refuses_another_runtime():
    with pytest.raises(qpasses.UsageError, match=r"optimize cannot honour .*runtime"):
        qpasses.optimize(parse_model(BIASED), runtime="tract")


@pytest.mark.parametrize("changed", [0, 5])
def test_weights_that_differ_only_in_their_last_element_are_told_apart(judge, changed):
    def chain(ends):
        steps = " ".join(f"x{at + 1} = Add(x{at}, w{at})" for at in range(6))
        model = parse_model(f"g (float[600] x0) => (float[600] x6) {{ {steps} }}")
        weights = (np.float32([*np.ones(599), end]) for end in ends)
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(weight, f"w{at}") for at, weight in enumerate(weights)
        )
        return model

    ends = np.arange(6)
    assert judge(chain(ends), chain(ends)).to_report()["layers"] == []
    verdict = judge(chain(ends), chain(ends + 0.5 * (ends == changed)))
    assert verdict.to_report()["failure"]["value"] == f"x{changed + 1}"
