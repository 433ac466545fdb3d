"""The webgpu target. The provider runs in software where there is no GPU."""

from functools import cache

import numpy as np
import onnx
import pytest

import qpasses
from qpasses.validation.deployment.probe import probing
from tests.runtimes.forms import FORMS, Form, pair, params
from tests.runtimes.test_forms import expected, float_weights, result

BY_NAME = {form.name: form for form in FORMS}
STYLES = [
    "Q/DQ Conv, uint8 x uint8",
    "QLinearConv, uint8 x int8 per channel",
    "QLinearAdd",
    "QGemm, uint8 x int8",
    "MatMulInteger, uint8",
    "ConvInteger, uint8",
    "DynamicQuantizeMatMul",
]


@cache
def is_usable():
    try:
        with probing("webgpu", None, None):
            pass
    except qpasses.UnverifiedError:
        return False
    return True


@pytest.fixture
def provider():
    if not is_usable():
        pytest.skip("needs onnxruntime-ep-webgpu, and a GPU or Chromium")


@pytest.mark.parametrize("name", STYLES)
def test_no_activation_stays_quantized_and_no_weight_becomes_float(name):
    form = BY_NAME[name]
    lowered = qpasses.optimize(form.model(), target="webgpu", verify=False).to_proto()
    operators = {node.op_type for node in lowered.graph.node} - {"DequantizeLinear"}
    assert not any("Quant" in op or "Integer" in op or op.startswith("Q") for op in operators)
    assert float_weights(lowered) == 0
    error = result("onnxruntime", lowered, form) - expected(form)
    assert np.linalg.norm(error) < 0.03 * np.linalg.norm(expected(form))


def test_a_relu_that_was_folded_into_a_quantizer_survives():
    form = Form("", "float[4,8] x", params("a", "uint8", zero=0), pair("x", "y", "a"))
    lowered = qpasses.optimize(form.model(), target="webgpu", verify=False).to_proto()
    wanted = np.clip(form.sample()["x"], 0, 255 * 0.0213)
    assert result("onnxruntime", lowered, form) == pytest.approx(wanted)


def test_exact_leaves_no_way_to_the_gpu():
    with pytest.raises(qpasses.IllegalNodesError, match="only the CPU"):
        qpasses.optimize(BY_NAME["int8 pair"].model(), target="webgpu", exact=True)


def test_verify_finds_layers_on_the_cpu_and_accepts_the_target_s_result(provider):
    form = BY_NAME["MatMulInteger, uint8"]
    model, inputs = form.model(), [form.sample()]
    with pytest.raises(qpasses.MismatchError, match=r"runs on the CPU.*--target webgpu"):
        qpasses.verify(model, model, runtime="webgpu", inputs=inputs)
    optimized = qpasses.optimize(model, target="webgpu", inputs=inputs)
    assert optimized.report["deployment"]["status"] == "passed"
    assert "dB) from the original's" in optimized.report["remarks"][0]
    lowered = optimized.to_proto()
    report = qpasses.verify(model, lowered, runtime="webgpu", inputs=inputs).report
    assert report["validation"]["status"] == "close"
    weight = max(lowered.graph.initializer, key=lambda tensor: np.prod(tensor.dims))
    weight.CopyFrom(
        onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight)[::-1], weight.name)
    )
    with pytest.raises(qpasses.MismatchError, match="the models differ"):
        qpasses.verify(model, lowered, runtime="webgpu", inputs=inputs)


def test_an_operator_that_would_leave_the_gpu_is_rewritten_or_named(provider):
    def between_layers(op):
        body = f"m = MatMul(x, w) r = {op}(m) y = MatMul(r, w)"
        return Form("", "float[4,4] x", "float[4,4] w = {...}", body).model()

    report = qpasses.optimize(between_layers("Softsign"), target="webgpu").report
    assert [repair["op"] for repair in report["deployment"]["repairs"]] == ["Softsign"]
    with pytest.raises(qpasses.IllegalNodesError, match=r"\(Hardmax\) runs on the CPU.*--keep"):
        qpasses.optimize(between_layers("Hardmax"), target="webgpu")


def test_a_sine_and_a_variance_beside_a_large_mean_are_right_there(provider):
    constants = "float far = {300}, float[4] scale = {1, 2, 3, 4}"
    body = "m = Add(x, far) n = InstanceNormalization(m, scale, scale) y = Sin(n)"
    form = Form("", "float[1,4,64] x", constants, body)
    report = qpasses.optimize(form.model(), target="webgpu", inputs=[form.sample()]).report
    assert report["deployment"] == {"runtime": "webgpu", "status": "passed", "repairs": []}
    assert report["after"]["ops"]["ReduceMean"] == 1
