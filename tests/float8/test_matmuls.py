"""`--float8` on whole models."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

import qpasses
from qpasses.base.errors import IllegalNodesError, MismatchError, UsageError
from qpasses.testing import parse_model
from qpasses_rules.float8 import TYPES, matmuls, quantize
from tests.support.command import run_command, saved
from tests.support.running import outputs_of

PERCEPTRON = """g (float[n,64] x) => (float[n,16] y) <
  float[64,32] w1 = {...}, float[32] b1 = {...}, int8[32,32] w2 = {...}, float scale = {0.002},
  float[32] b2 = {...}, float[16,32] w3 = {...}
> {
  first = MatMul(x, w1)
  biased = Add(first, b1)
  hidden = Relu(biased)
  codes, step, zero = DynamicQuantizeLinear(hidden)
  sums = MatMulInteger(codes, w2, zero)
  real = Cast<to = 1>(sums)
  steps = Mul(step, scale)
  second = Mul(real, steps)
  shifted = Add(second, b2)
  y = Gemm<transB = 1>(shifted, w3)
}"""
X = np.random.default_rng(0).normal(size=(8, 64)).astype(np.float32)


def optimize(**options):
    return qpasses.optimize(parse_model(PERCEPTRON, 13), inputs=[{"x": X}], **options)


def through_float8(array, dtype, method):
    codes, scale = quantize(array, dtype, method)
    return codes.astype(np.float32) * scale


@pytest.mark.parametrize("method", ["max", "rms"])
@pytest.mark.parametrize("name", TYPES)
def test_a_layer_computes_the_scheme(name, method):
    layer = parse_model(
        "g (float[n,64] x) => (float[n,8] y) <float[64,8] w = {...}> { y = MatMul(x, w) }"
    )
    weight = onnx.numpy_helper.to_array(layer.graph.initializer[0])
    model = qpasses.optimize(layer, float8=name, float8_scale=method).to_proto()
    expected = through_float8(X, TYPES[name], method) @ through_float8(weight, TYPES[name], method)
    for optimized in (False, True):
        found = outputs_of(model, optimized=optimized, x=X)["y"]
        np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("target", ["generic", "onnxruntime", "standard", "qdq", "arithmetic"])
def test_every_weight_is_stored_as_float8(target):
    result = optimize(target=target, float8="e4m3fn")
    model = result.to_proto()
    weights = [one.data_type for one in model.graph.initializer if len(one.dims) == 2]
    assert weights == [onnx.TensorProto.FLOAT8E4M3FN] * 3
    assert result.report["validation"]["status"] == "close"
    assert [entry["to"] for entry in result.report["opset"]] == [19]
    assert outputs_of(model, optimized=True, x=X)["y"].shape == (8, 16)
    again = qpasses.optimize(model, target=target, float8="e4m3fn", verify=False)
    assert again.report["rules"] == {}


def test_layers_in_the_branches_of_a_merged_decoder_are_checked():
    body = "() => (float[4,8] r) { p = MatMul(x, w)  r = Identity(p) }"
    model = parse_model(
        f"""g (float[4,64] x, bool cached) => (float[4,8] y) <float[64,8] w = {{...}}> {{
        y = If<then_branch = t {body}, else_branch = e {body}>(cached) }}""",
        14,
    )
    assert qpasses.optimize(model, float8="e4m3fn").report["validation"]["status"] == "close"


def test_generated_inputs_avoid_nan():
    model = parse_model("""g (float[n,13] x) => (float[n,8] y)
        <float[13,8] w = {...}, float one = {1}> {
        shifted = Add(x, one)  logs = Log(shifted)  y = MatMul(logs, w) }""")
    (output,) = qpasses.optimize(model, float8="e4m3fn").report["validation"]["outputs"]
    assert 0 < output["relative_error"] < 0.2


def test_a_target_without_float8_says_so():
    with pytest.raises(IllegalNodesError):
        optimize(target="integer", float8="e4m3fn")


def test_nothing_happens_unless_asked():
    assert not {"float8_matmul", "float8_dynamic_matmul"} & optimize().report["rules"].keys()


def test_a_layer_that_departs_from_the_scheme_fails(monkeypatch):
    def off_by_a_little(codes, scale):
        return codes.astype(np.float32) * scale * np.float32(1.001)

    monkeypatch.setattr(matmuls, "_dequantize", off_by_a_little)
    with pytest.raises(MismatchError, match="float8_matmul"):
        optimize(float8="e4m3fn")


@pytest.mark.parametrize(("floor", "code"), [(15, 0), (40, 1)])
def test_the_floor(tmp_path, capsys, floor, code):
    source, output, report = (tmp_path / name for name in ("in.onnx", "out.onnx", "report.json"))
    flags = "--float8", "e4m3fn", "--min-snr", floor, "--report", report
    finished = run_command(capsys, "optimize", saved(source, PERCEPTRON), output, *flags)
    assert (finished.code, output.exists()) == (code, code == 0)
    validation = json.loads(report.read_text())["validation"]
    assert validation["layers"] and validation["outputs"]


@pytest.mark.parametrize(("options", "message"), [
    ({"float8": "e4m3"}, "did you mean e4m3fn"),
    ({"float8": "e5m2", "float8_scale": "mean"}, "no float8 scale named 'mean'"),
    ({"float8": "e5m2", "exact": True}, "--exact forbids"),
    ({"float8": "e5m2", "opset": 18}, "needs opset 19"),
    ({"float8": "e5m2", "min_snr": 20, "verify": False}, "measured by validation"),
])  # fmt: skip
def test_options_that_do_not_fit(options, message):
    with pytest.raises(UsageError, match=message):
        optimize(**options)


def test_other_runs_do_not_load_the_functions():
    probe = (
        "import sys, qpasses_rules.targets; exit('qpasses_rules.float8.functions' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", probe], check=False).returncode == 0
