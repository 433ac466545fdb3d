import json
from pathlib import Path

from tests.support.command import saved

QUANTIZER = """g (float[4] x) => (uint8[4] y) <float s = {0.1}, uint8 z = {3}> {
  [quantizer] y = QuantizeLinear(x, s, z)
}"""


def test_verify_accepts_an_equal_model(qpasses):
    saved("other.onnx", "g (float[batch, 4] x) => (float[batch, 4] y) { y = Relu(x) }")
    code, out, _ = qpasses("verify", "in.onnx", "other.onnx")
    assert code == 0
    assert "Validation: exact" in out


def test_verify_rejects_another_and_still_reports(qpasses):
    saved("other.onnx", "g (float[batch, 4] x) => (float[batch, 4] y) { y = Abs(x) }")
    code, _, err = qpasses("verify", "in.onnx", "other.onnx", "--report", "report.json")
    assert (code, err.count("\n")) == (1, 1)
    assert json.loads(Path("report.json").read_text())["validation"]["status"] == "failed"


def test_inspect_exits_4_only_for_a_target_that_objects(qpasses):
    saved("in.onnx", QUANTIZER)
    assert qpasses("inspect", "in.onnx").code == 0
    assert qpasses("inspect", "in.onnx", "--target", "qdq").code == 0
    code, out, _ = qpasses("inspect", "in.onnx", "--target", "arithmetic", "--report", "page.html")
    assert code == 4
    assert "can be lowered" in out
    assert "quantizer" in Path("page.html").read_text(encoding="utf-8")
