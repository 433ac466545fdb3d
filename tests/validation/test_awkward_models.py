"""Models on which one plain run shows nothing, or the wrong thing."""

import numpy as np
import onnx
import pytest

import qpasses
from qpasses.runtime import session
from qpasses.runtime.messages import Mode
from qpasses.runtime.program import Program
from qpasses.runtime.reference import edited, unsigned_operands
from qpasses.testing import parse_model
from qpasses.validation.whole import Noise
from tests.support.networks import changed, perceptron

RIGHT, WRONG = "Sub(zero, {})", "Abs({})"
"""Replacements for Neg."""


def verdicts(judge, text, operand, **options):
    """On a right and on a wrong replacement for the `Neg` of an operand."""
    old = f"Neg({operand})"
    assert old in text
    return [
        judge(text, text.replace(old, new.format(operand)), **options).status
        for new in (RIGHT, WRONG)
    ]


def test_a_branch_that_no_sample_takes_is_checked(judge):
    text = """g (float[8] x) => (float[8] y) <float zero = {0}, float huge = {1e9}> {
      top = ReduceMax<keepdims = 0>(x)
      rare = Greater(top, huge)
      y = If<then_branch = a () => (float[8] p) { p = Neg(x) },
             else_branch = b () => (float[8] q) { q = Relu(x) }>(rare)
    }"""
    assert verdicts(judge, text, "x") == ["exact", "failed"]


def test_a_loop_of_no_trips_is_checked(judge):
    text = """g (float[8] x) => (float[8] y) <float zero = {0}, int64 never = {0}> {
      y = Loop<body = b (int64 i, bool go, float[8] v) => (bool on, float[8] w) {
        on = Identity(go)
        w = Neg(v)
      }>(never, "", x)
    }"""
    assert verdicts(judge, text, "v") == ["exact", "failed"]


def test_a_scan_is_checked(judge):
    text = """g (float[8] start, float[n, 8] x) => (float[8] y) <float zero = {0}> {
      y = Scan<num_scan_inputs = 1, body = b (float[8] sum, float[8] row) => (float[8] next) {
        minus = Neg(row)
        next = Add(sum, minus)
      }>(start, x)
    }"""
    assert verdicts(judge, text, "row") == ["exact", "failed"]


def test_a_loop_that_goes_wrong_late_is_caught(judge):
    text = """g (float[8] x) => (float[8] y) <int64 trips = {{30}}, int64 cap = {{{}}}> {{
      y = Loop<body = b (int64 i, bool go, float[8] v) => (bool on, float[8] w) {{
        on = Identity(go)
        held = Min(i, cap)
        step = Cast<to = 1>(held)
        w = Add(v, step)
      }}>(trips, "", x)
    }}"""
    assert judge(text.format(99), text.format(20)).status == "failed"


def test_a_loop_without_end_is_stopped(judge, monkeypatch):
    monkeypatch.setattr(session, "LOOP_SECONDS", 0.1)
    text = """g (float[8] x) => (float[8] y) <bool yes = {1}> {
      y = Loop<body = b (int64 i, bool go, float[8] v) => (bool on, float[8] w) {
        on = Identity(go)
        w = Neg(v)
      }>("", yes, x)
    }"""
    verdict = judge(text, text.replace("Neg", "Abs"))
    assert verdict.status == "unverified"
    assert "a loop was still running" in verdict.summary


def test_what_follows_a_nan_is_checked_on_its_own(judge):
    text = """g (float[8] x) => (float[8] y) <float zero = {0}> {
      nothing = Mul(x, zero)
      nan = Div(nothing, nothing)
      y = Neg(nan)
    }"""
    assert verdicts(judge, text, "nan") == ["exact", "failed"]


def test_given_inputs_that_give_only_nan_are_added_to(judge):
    text = "g (float[8] x) => (float[8] y) <float zero = {0}> { root = Sqrt(x) y = Neg(root) }"
    negative = [{"x": np.full(8, -1, np.float32)}]
    assert verdicts(judge, text, "root", inputs=negative) == ["exact", "failed"]


PLUGIN = """g (float[n, 8] x) => (float[n, 8] y) <float zero = {0}> {
  before = Neg(x)
  inside = vendor.Plugin<level = 3>(before)
  y = Neg(inside)
}"""


@pytest.mark.parametrize("operand", ["x", "inside"])
def test_both_sides_of_a_plugin_are_checked(judge, operand):
    right, wrong = verdicts(judge, PLUGIN, operand)
    assert right == "exact"
    assert wrong in (("failed",) if operand == "inside" else ("failed", "unverified"))


def test_a_changed_plugin_cannot_be_checked(judge):
    verdict = judge(PLUGIN, PLUGIN.replace("level = 3", "level = 4"))
    assert verdict.status == "unverified"
    assert "(Plugin)" in verdict.summary


def test_a_plugin_passes_through_the_optimizer():
    text = PLUGIN.replace("before = Neg(x)", "before = Identity(x)")
    report = qpasses.optimize(parse_model(text)).report
    assert report["after"]["ops"] == {"vendor.Plugin": 1, "Neg": 1}
    assert report["validation"]["status"] == "exact"


def test_a_form_without_a_kernel_runs_on_the_reference(judge):
    text = "g (int16[64] x) => (int16[64] y) <int16 low = {{{}}}> {{ y = {}(x, low) }}"
    verdict = judge(text.format(3, "Clip"), text.format(3, "Max"))
    assert (verdict.status, "not_run_whole" in verdict.to_report()) == ("exact", True)
    assert judge(text.format(3, "Clip"), text.format(4, "Max")).status == "failed"


SIGMOID = """g (uint8[64] x) => (float[64] y) <float zero = {0}, float s = {0.1}, uint8 z = {0}> {
  codes = com.microsoft.QLinearSigmoid(x, s, z, s, z)
  real = DequantizeLinear(codes, s)
  y = Neg(real)
}"""
ABORTS = SIGMOID.replace("s, z, s, z", "s, z, s")


def test_an_original_that_aborts_is_checked_around_the_node(judge):
    assert judge(ABORTS, ABORTS.replace("Neg(real)", "Abs(real)")).status == "failed"


def test_a_candidate_that_aborts_fails(judge):
    verdict = judge(SIGMOID, ABORTS)
    assert verdict.status == "failed"
    assert "aborted" in verdict.summary


RANDOM = """g (float[64] x) => (float[64] y) {
  a = RandomNormalLike(x)
  b = RandomNormalLike(x)
  y = Sub(a, b)
}"""


def test_random_nodes_draw_alike_under_any_name(judge):
    candidate = RANDOM.replace("a =", "p =").replace("b =", "q =").replace("a, b", "p, q")
    assert judge(RANDOM, candidate).status == "exact"


def test_random_nodes_that_were_merged_are_caught(judge):
    assert judge(RANDOM, RANDOM.replace("Sub(a, b)", "Sub(a, a)")).status == "failed"


def test_float16_gets_the_bound_of_its_type(judge):
    text = """g (float16[256] x) => (float16[256] y) <float a = {{0.3}}, float b = {{{}}}> {{
      p = Cast<to = 10>(a) q = Cast<to = 10>(b) {}
    }}"""
    original = text.format(7.1, "t = Mul(x, p) y = Mul(t, q)")
    folded = "both = Mul(p, q) y = Mul(x, both)"
    assert judge(original, text.format(7.1, folded)).status in ("exact", "close")
    assert judge(original, text.format(7.3, folded)).status == "failed"


@pytest.mark.parametrize("dtype", ["float8e4m3fn", "float8e5m2", "int4", "uint4", "int16"])
def test_narrow_types_go_in_and_out(judge, dtype):
    text = f"""g ({dtype}[63] x) => ({dtype}[63] y)
      <float s = {{1}}, float t = {{2}}, {dtype} z = {{0}}> {{
      real = DequantizeLinear(x, s)
      y = QuantizeLinear(real, t, z)
    }}"""
    assert judge(text, text).status == "exact"
    assert judge(text, text.replace("t = {2}", "t = {4}")).status == "failed"


def test_sequences_go_in_and_out(judge):
    text = """g (seq(float[4]) items, float[4] x) => (seq(float[4]) more) <float zero = {0}> {
      last = Neg(x)
      more = SequenceInsert(items, last)
    }"""
    assert verdicts(judge, text, "x") == ["exact", "failed"]


def test_strings_go_in_and_out(judge):
    text = "g (string[4] a, string[4] b) => (string[4] y) { y = StringConcat(a, b) }"
    assert judge(text, text).status == "exact"
    assert judge(text, text.replace("(a, b)", "(b, a)")).status == "failed"


def test_a_default_that_was_folded_in_is_caught(judge):
    text = """g (float[4] x, float[1] gain) => (float[4] y)
      <float[1] gain = {2}, float[1] two = {2}> { y = Mul(x, gain) }"""
    assert judge(text, text.replace("(x, gain)", "(x, two)")).status == "failed"


def test_leave_to_quantize_an_activation_is_withdrawn(judge):
    text = """g (float[8, 64] x) => (float[8, 16] y)
      <uint8[16, 2, 16] w = {{...}}, float[16, 2] scales = {{...}}> {{
      y = com.microsoft.MatMulNBits<K = 64, N = 16, bits = 4, block_size = 32{}>(x, w, scales)
    }}"""
    assert judge(text.format(", accuracy_level = 4"), text.format("")).status == "exact"


KERNELS = {
    "MatMulInteger": "(int32[4, 4] y) {{ {} y = MatMulInteger(a, b) }}",
    "ConvInteger": """(int32[?, ?, ?] y) {{ {} image = Unsqueeze(b, first)
      kernel = Unsqueeze(a, first) y = ConvInteger(image, kernel) }}""",
    "QLinearMatMul": "(uint8[4, 4] y) {{ {} y = QLinearMatMul(a, s, u, b, s, i, wide, u) }}",
    "QGemm": '(float[4, 4] y) {{ {} y = com.microsoft.QGemm(a, s, u, b, s, i) }}',
    "MatMulIntegerToFloat": """(float[4, 4] y) {{ {}
      y = com.microsoft.MatMulIntegerToFloat(a, b, s, s) }}""",
    "DynamicQuantizeMatMul": """(float[4, 4] y) {{ {} real = Cast<to = 1>(a)
      y = com.microsoft.DynamicQuantizeMatMul(real, b, s) }}""",
}  # fmt: skip
PARAMETERS = """s = Constant<value = float {1}>() wide = Constant<value = float {1024}>()
  u = Constant<value = uint8 {0}>() i = Constant<value = int8 {0}>()
  first = Constant<value = int64[1] {0}>()"""


@pytest.mark.parametrize("mode", [Mode.REFERENCE, Mode.DEPLOYED])
@pytest.mark.parametrize("kernel", KERNELS)
def test_no_product_of_signed_and_unsigned_codes_saturates(runtime, monkeypatch, kernel, mode):
    monkeypatch.setattr(session, "saturates", lambda _: True)
    text = "g (uint8[4, 4] a, int8[4, 4] b) => " + KERNELS[kernel].format(PARAMETERS)
    program = Program.of(parse_model(text))
    unsigned = Program.of(edited(program, [unsigned_operands]))
    assert any(node.attribute("to") == 2 for node in unsigned.nodes)
    feeds = {"a": np.full((4, 4), 255, np.uint8), "b": np.full((4, 4), 127, np.int8)}
    exact = 4 * 255 * 127 * (4 if kernel == "ConvInteger" else 1)
    expected = round(exact / 1024) if kernel == "QLinearMatMul" else exact
    assert set(runtime.run(program, [feeds], mode)[0]["y"].flat) == {expected}


def test_shifted_codes_still_tell_right_from_wrong(judge, monkeypatch):
    monkeypatch.setattr(session, "saturates", lambda _: True)
    fused = perceptron(fused=True)
    assert judge(perceptron(), fused).status == "close"
    assert judge(perceptron(), changed(fused, "wz", lambda zero: zero + 1)).status == "failed"


def test_codes_are_shifted_inside_a_branch_too(runtime, monkeypatch):
    monkeypatch.setattr(session, "saturates", lambda _: True)
    model = parse_model("""g (bool c, uint8[1, 2] a, int8[2, 1] b) => (int32[1, 1] y) {
      y = If<then_branch = t () => (int32[1, 1] p) { m = MatMulInteger(a, b) p = Neg(m) },
             else_branch = e () => (int32[1, 1] q) { q = MatMulInteger(a, b) }>(c)
    }""")
    feeds = {"a": np.full((1, 2), 255, np.uint8), "b": np.full((2, 1), 127, np.int8)}
    results = runtime.run(Program.of(model), [feeds | {"c": np.array(c)} for c in (True, False)])
    assert [result["y"].item() for result in results] == [-64770, 64770]


def test_the_probe_agrees_with_the_kernel(runtime):
    model = parse_model(
        "g (uint8[1, 64] a, int8[64, 1] b) => (int32[1, 1] y) { y = MatMulInteger(a, b) }"
    )
    feeds = {"a": np.full((1, 64), 250, np.uint8), "b": np.full((64, 1), -120, np.int8)}
    with runtime.load(Program.of(model), as_is=True) as loaded:
        assert session.saturates(runtime) == (loaded.run(feeds)["y"].item() != -64 * 250 * 120)


def test_a_quantized_network_inside_a_branch_is_compared_in_pieces(judge):
    def wrapped(model):
        taken, inputs = model.graph, [*model.graph.input]
        outer = parse_model("""g (bool flag) => (float[128, 96] out) {
          out = If<then_branch = a () => (float[128, 96] p) { p = Identity(x) },
                   else_branch = b () => (float[128, 96] q) { q = Neg(x) }>(flag)
        }""")
        outer.graph.input.extend(inputs)
        del taken.input[:]
        outer.graph.node[0].attribute[0].g.CopyFrom(taken)
        return outer

    original, fused = wrapped(perceptron()), perceptron(fused=True)
    wrong = changed(fused, "s5", lambda scale: scale * 1.01)
    assert judge(original, wrapped(fused)).status == "close"
    assert judge(original, wrapped(wrong)).status == "failed"


def test_maps_come_out(judge):
    text = """g (float[n, 2] x) => (seq(map(int64, float)) y) <float zero = {0}> {
      minus = Neg(x)
      y = ai.onnx.ml.ZipMap<classlabels_int64s = [3, 7]>(minus)
    }"""
    assert verdicts(judge, text, "x") == ["exact", "failed"]


def test_an_opset_that_onnxruntime_refuses_runs_on_the_reference(judge):
    text = "g (float[8] x) => (float[8] y) <float zero = {0}> { t = Relu(x) y = Neg(t) }"
    assert verdicts(judge, text, "t", opset=onnx.defs.onnx_opset_version()) == ["exact", "failed"]


def test_one_operator_under_two_definitions_is_not_taken_for_unchanged(judge):
    text = "g (float[2, 3, 4] x) => (float[2, 3, 4] y) { y = Softmax<axis = 1>(x) }"
    assert judge(parse_model(text, 11), parse_model(text, 13)).status == "failed"


def test_a_softmax_that_gives_only_nan_still_gives_no_negative_numbers():
    """A quantizer that is calibrated on a mask of -inf leaves such a model."""
    model = parse_model("""g (float[2, 8] x) => (float[2, 8] y)
      <float wide = {inf}, float s = {0.004}, uint8 top = {255}, uint8 z = {0}, float zero = {0}> {
      q = QuantizeLinear(x, s, z)  scores = DequantizeLinear(q, wide, top)
      lowest = Min(scores, zero)  again = QuantizeLinear(lowest, s, z)
      hidden = DequantizeLinear(again, wide, top)  weights = Softmax(hidden)
      codes = QuantizeLinear(weights, s, z)  real = DequantizeLinear(codes, s, z)
      y = Add(real, x)
    }""")
    report = qpasses.optimize(model, target="onnxruntime").report
    assert report["rules"]["keep_softmax_in_float"] == 1
    assert report["validation"]["status"] == "exact"


@pytest.mark.parametrize(
    ("root", "status"), [("Pow(square, half)", "exact"), ("Abs(square)", "failed")]
)
def test_a_half_that_overflows_only_where_a_run_ends(judge, root, status):
    """onnxruntime keeps the square as a float, unless it is asked for it."""
    text = """g (float16[4, 64] x) => (float16[4, 64] y) <float k = {{400}}, float h = {{0.5}}> {{
      gain = Cast<to = 10>(k)  half = Cast<to = 10>(h)
      large = Mul(x, gain)  square = Mul(large, large)  y = {}
    }}"""
    verdict = judge(text.format("Sqrt(square)"), text.format(root))
    assert verdict.status == status


def test_fuzzing_looks_again_at_a_piece_whose_original_reads_a_shape(judge):
    text = """g (float[4, 8] x, int64[4, 8] ids, int64[8] at) => (float[4, 8] y, float[8] bias)
      <float top = {5000}> { bias = Cast<to = 1>(at)  %s }"""
    original = "sizes = Shape(ids)  wide = Expand(bias, sizes)  y = Add(x, wide)"
    wrong = "low = Min(x, top)  y = Add(low, bias)"
    assert judge(text % original, text % wrong).status == "failed"


@pytest.mark.parametrize("shift", [0, 4])
def test_a_sum_of_a_weight_is_the_same_wherever_the_file_holds_it(tmp_path, shift):
    model = parse_model("""g (float[32] x) => (float[32] y)
      <float[1] w = {0}, int64[3] rows = {1, 32, -1}, int64[2] axes = {0, 2}> {
      flat = Reshape(w, rows)  mean = ReduceMean<keepdims = 0>(flat, axes)  y = Sub(x, mean)
    }""")
    weight = np.random.default_rng(0).standard_normal((32, 288), np.float32)
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(weight, "w"))
    model.producer_name = "x" * (1 + shift)
    onnx.save(model, tmp_path / "model.onnx")
    report = qpasses.optimize(tmp_path / "model.onnx").report
    assert report["rules"]["fold_constants"] == 2
    assert report["validation"]["status"] == "exact"


def test_a_code_may_flip_after_any_number_of_idle_quantizers(judge):
    pair = "c{0} = QuantizeLinear(t{0}, s)  d{0} = DequantizeLinear(c{0}, s)  "
    moves = "".join(f"{pair.format(k)} t{k + 1} = Transpose(d{k})  " for k in range(6))
    text = """g (float[64, 64] t0) => (uint8[64, 64] y)
      <float s = {0.01}, float negative = {-0.01}, uint8 top = {255}, float k = {0.05},
       float step = {0.003}> { %s  y = QuantizeLinear(scaled, step) }"""
    original = f"{moves} scaled = Mul(t6, k)"
    candidate = (
        "c = QuantizeLinear(t0, negative, top)  small = Mul(negative, k)"
        "  scaled = DequantizeLinear(c, small, top)"
    )
    assert judge(text % original, text % candidate).status == "close"
    assert judge(text % original, text % candidate.replace("k)", "step)")).status == "failed"


@pytest.mark.parametrize(("peak", "may_vanish"), [(1.5, True), (2.2, False)])
def test_an_output_may_vanish_only_if_rounding_alone_erases_it(runtime, peak, may_vanish):
    model = parse_model("""g (float[4096] x) => (float[4096] y) <float s = {1}, float cut = {1.5}> {
      q = QuantizeLinear(x, s)  d = DequantizeLinear(q, s)  above = Sub(d, cut)  y = Relu(above)
    }""")
    program, samples = Program.of(model), [{"x": np.full(4096, peak, np.float32)}]
    noise = Noise(program, samples, runtime.run(program, samples), runtime)
    (drift,) = noise.drifts([{"y": np.zeros(4096, np.float32)}])
    assert drift.is_within == may_vanish


@pytest.mark.parametrize(("factor", "is_within"), [(1.005, True), (1.2, False)])
def test_the_noise_of_float16_is_measured_even_if_only_ids_are_fed(runtime, factor, is_within):
    model = parse_model("""g (int64[8] ids) => (float16[8, 64] y)
      <float16[8, 64] table = {...}, float16[64] gain = {...}, float steep = {8}> {
      rows = Gather(table, ids)  scaled = Mul(rows, gain)  k = Cast<to = 10>(steep)
      angles = Mul(scaled, k)  y = Sin(angles)
    }""")
    program, samples = Program.of(model), [{"ids": np.arange(8)}]
    exact = runtime.run(program, samples)
    (drift,) = Noise(program, samples, exact, runtime).drifts([{"y": exact[0]["y"] * factor}])
    assert drift.is_within == is_within
