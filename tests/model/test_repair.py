"""What onnxruntime's quantizer writes with `per_channel=True` at opset 11."""

import numpy as np
import onnx
import onnxruntime
import pytest

import qpasses
from qpasses.testing import parse_model

EARLY_AXIS = """g (float[n, 3, 2] x) => (float[n, 3, 2] y)
  <int8[2,2] w = {1, 2, 3, 4}, float[2] scale = {0.5, 0.125}, int8[2] zero = {0, 0}> {
  weight = DequantizeLinear<axis = 0>(w, scale, zero)
  product = MatMul(x, weight)
  y = Softmax<axis = 1>(product)
}"""


@pytest.mark.parametrize(("asked", "opset"), [(None, 13), (13, 13), (21, 21)])
def test_the_opset_rises_to_one_that_has_the_axis(asked, opset):
    broken = parse_model(EARLY_AXIS, 11)
    del broken.opset_import[1:]
    result = qpasses.optimize(broken, opset=asked)
    model = result.to_proto()
    onnx.checker.check_model(model, full_check=True)
    assert [(imported.domain, imported.version) for imported in model.opset_import] == [("", opset)]
    assert not any(node.metadata_props for node in model.graph.node)
    assert "`axis`" in result.report["opset"][0]["reason"]
    qpasses.verify(broken, model)

    x = np.random.default_rng(0).normal(size=(2, 3, 2)).astype(np.float32)
    powers = np.exp(x @ [[0.5, 1], [0.375, 0.5]])
    (y,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    np.testing.assert_allclose(y, powers / powers.sum((1, 2), keepdims=True), rtol=1e-5)


def test_only_the_model_that_is_trusted_is_repaired():
    broken = parse_model(EARLY_AXIS, 11)
    for check in (qpasses.inspect, lambda model: qpasses.verify(model, model)):
        with pytest.raises(qpasses.InvalidModelError, match="`qpasses optimize` repairs that"):
            check(broken)
    with pytest.raises(qpasses.UsageError, match="needs opset 13"):
        qpasses.optimize(broken, opset=12)
