"""`optimize` asks the runtime, with the legality checks taken away so that it has to."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

import qpasses
from qpasses.rewrite.library import Library
from qpasses.runtime.client import Mode
from qpasses.runtime.program import Program
from qpasses.testing import parse_model
from tests.runtimes.forms import FORMS, Form, pair, params
from tests.runtimes.test_forms import computes, expected
from tests.runtimes.test_forms import runtime as child

BY_NAME = {form.name: form for form in FORMS}


def unchecked(name):
    """The target, as if none of its runtime's faults had been found yet."""
    target = Library.installed().target(name)
    return replace(target, name="unchecked", objections=[])


def optimized(form, runtime):
    options = {"target": "unchecked", "rules": [unchecked(runtime)], "inputs": [form.sample()]}
    return qpasses.optimize(form.model(), **options)


def test_wrong_values_are_traced_to_their_node_in_each_layer_and_nothing_else_changes():
    constants = (
        ", ".join(params(name, "uint8") for name in "abcd") + ", int64[8] p = {0,1,0,0,0,1,0,0}"
    )
    body = (
        f"{pair('x', 'd', 'a')} p1 = Pad(d, p) {pair('p1', 'e', 'b')} t = Tanh(e) "
        f"{pair('t', 'f', 'c')} p2 = Pad(f, p) {pair('p2', 'y', 'd')}"
    )
    form = Form("two pads", "float[n,6,4,1] x", constants, body)
    assert not computes("openvino", form.model(), form)
    result = optimized(form, "openvino")
    (repair,) = result.report["deployment"]["repairs"]
    assert (repair["op"], repair["nodes"]) == ("Pad", 2)
    assert result.report["after"]["ops"]["QuantizeLinear"] == 4
    assert computes("openvino", result.to_proto(), form)


@pytest.mark.parametrize(
    ("runtime", "name", "fault"),
    [
        ("tract", "QGemm, uint8 x int8", "is refused by tract"),
        ("opencv", "GELU with a cube of products", "crashes opencv"),
    ],
)
def test_a_refusal_or_a_crash_is_repaired(runtime, name, fault):
    result = optimized(BY_NAME[name], runtime)
    assert result.report["deployment"]["status"] == "passed"
    assert fault in result.report["deployment"]["repairs"][0]["fault"]
    assert computes(runtime, result.to_proto(), BY_NAME[name])


def test_what_no_form_cures_names_the_node_the_reason_and_the_sizes_to_pin():
    form = Form("", "float[n,4] x", "float[4,1] w = {...}", "m = MatMul(x, w) y = Squeeze(m)", 12)
    message = r"\(Squeeze\) is refused by tract: .*expected attribute 'axes'.*--input-shape x=2,4"
    with pytest.raises(qpasses.IllegalNodesError, match=message) as raised:
        optimized(form, "tract")
    assert [blocker["op"] for blocker in raised.value.report["blockers"]] == ["Squeeze"]
    pinned = qpasses.optimize(form.model(), target="tract", input_shapes={"x": [2, 4]})
    assert pinned.report["deployment"]["status"] == "passed"


def test_the_distance_under_openvinos_default_settings_is_the_one_that_a_user_gets():
    # With VNNI it then quantizes this layer's input.
    constants, body = "int8[128,64] w = {...}, float[64] scale = {...}", "y = MatMul(x, d)"
    form = Form("", "float[1,16,128] x", constants, f"d = DequantizeLinear(w, scale) {body}")
    result = qpasses.optimize(form.model(), target="openvino", inputs=[form.sample()])
    (got,) = child("openvino").run(Program.of(result.to_proto()), [form.sample()], Mode.DEPLOYED)
    distance = np.linalg.norm(got["y"] - expected(form)) / np.linalg.norm(expected(form))
    shown = result.report["deployment"]["distance_as_deployed"]
    assert shown == pytest.approx(distance, rel=0.01, abs=1e-6)


def test_an_absent_runtime_is_said_not_to_have_run(monkeypatch):
    monkeypatch.setattr(
        "qpasses.runtime.client.find_spec", lambda name: name == "onnxruntime" or None
    )
    report = qpasses.optimize(BY_NAME["int8 pair"].model(), target="tract").report
    assert report["deployment"]["status"] == "not run"
    (remark,) = report["remarks"]
    assert "not run on tract" in remark
    assert "pip install tract" in remark


def test_tract_gets_a_name_for_each_free_size():
    model = parse_model("g (float[?,4] x) => (float[?,4] y) { y = Relu(x) }")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1
    result = qpasses.optimize(model, target="tract", inputs=[{"x": np.ones((3, 4), "f")}])
    assert result.report["deployment"]["status"] == "passed"
    assert "float[size_0,4] x" in onnx.printer.to_text(result.to_proto().graph)


@pytest.mark.parametrize(
    ("runtime", "draw"),
    [("openvino", "RandomUniformLike<low = -3.0>"), ("tract", "RandomNormalLike<scale = 2.0>")],
)
def test_a_model_that_draws_random_numbers_is_proven_and_still_draws_them(runtime, draw):
    model = parse_model(f"g (float[n,64] x) => (float[n,64] y) {{ r = {draw}(x) y = Mul(x, r) }}")
    result = qpasses.optimize(model, target=runtime)
    assert result.report["deployment"]["status"] == "passed"
    assert result.to_proto().graph.node[0].attribute == model.graph.node[0].attribute


def test_a_fault_after_a_random_node_is_found():
    constants = f"{params('a', 'uint8')}, {params('b', 'uint8')}, int64[8] p = {{0,1,0,0,0,1,0,0}}"
    body = (
        f"r = RandomNormalLike(x) s = Add(x, r) {pair('s', 'd', 'a')} "
        f"p1 = Pad(d, p) {pair('p1', 'y', 'b')}"
    )
    result = optimized(Form("", "float[n,6,4,1] x", constants, body), "openvino")
    assert [repair["op"] for repair in result.report["deployment"]["repairs"]] == ["Pad"]


def test_probabilities_that_are_all_near_zero_raise_no_alarm():
    form = Form("", "float[4,32] x", "float far = {17}", "low = Sub(x, far) y = Sigmoid(low)")
    assert not computes("tract", form.model(), form)
    result = optimized(form, "tract")
    assert result.report["deployment"] == {"runtime": "tract", "status": "passed", "repairs": []}
    assert result.report["after"]["ops"] == {"Sub": 1, "Sigmoid": 1}


def test_generated_sizes_grow_until_a_window_fits():
    model = parse_model("""g (float[n,1,h,w] x) => (float[n,1,?,?] y) <float[1,1,1,1] k = {2}> {
      c = Conv<strides = [16, 2]>(x, k)  y = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(c)
    }""")
    result = qpasses.optimize(model, target="openvino")
    assert result.report["deployment"]["status"] == "passed"
    qpasses.verify(model, result.to_proto(), runtime="openvino")


def test_the_phase_of_a_constant_signal_is_a_number_on_tract():
    model = parse_model("""g (float[8,40,1] x) => (float[8,5,11] y)
      <int64 step = {5}, float[20] window = {...}, int64 real = {0}, int64 imaginary = {1}> {
      parts = STFT(x, step, window)  a = Gather<axis = 3>(parts, real)
      b = Gather<axis = 3>(parts, imaginary)  slope = Div(b, a)  y = Atan(slope)
    }""")
    hann = 0.5 - 0.5 * np.cos(np.pi * np.arange(20) / 10)
    model.graph.initializer[1].CopyFrom(onnx.numpy_helper.from_array(hann.astype("f"), "window"))

    def has_nan(proto):
        sample = {"x": np.tile(np.linspace(0.1, 0.9, 8, dtype="f")[:, None, None], (1, 40, 1))}
        return np.isnan(child("tract").run(Program.of(proto), [sample])[0]["y"]).any()

    assert has_nan(model)
    assert not has_nan(qpasses.optimize(model, target="tract", verify=False).to_proto())


def test_a_piece_may_begin_at_a_value_with_the_name_of_its_node():
    model = BY_NAME["Conv, Sigmoid, int8"].model()
    for node in model.graph.node:
        node.name = node.output[0]
    report = qpasses.verify(model, model, runtime="tract").report
    assert report["validation"]["status"] in ("exact", "close")


def test_the_mean_of_a_long_signal_is_repaired_on_tract():
    model = parse_model("""g (float[1,2,n] x) => (float[1,2,n] y) <float[2] one = {1, 1}> {
      y = InstanceNormalization(x, one, one)
    }""")
    sums = np.random.default_rng(0).normal(3000, 10, (1, 2, 20000)).round().astype("f")
    report = qpasses.optimize(model, target="tract", inputs=[{"x": sums}]).report
    (repair,) = report["deployment"]["repairs"]
    assert repair["rule"] == "center_before_normalizing"
