"""Clean-up must not change what a model computes with onnxruntime's optimizer on."""

import numpy as np
import onnxruntime
import pytest

import qpasses
from qpasses.testing import parse_model

BETWEEN_PAIRS = """g (float[8,8] x) => (float[8,8] y) <
    float coarse = {0.5}, float fine = {0.02}, uint8 z = {128}, int64[2] shape = {8, 8},
    float[8,8] w = {...}> {
  q = QuantizeLinear(x, coarse, z)
  a = DequantizeLinear(q, coarse, z)
  MIDDLE
  r = QuantizeLinear(m, fine, z)
  b = DequantizeLinear(r, fine, z)
  y = Neg(b)
}"""


@pytest.mark.parametrize("target", ["generic", "standard", "qdq"])
@pytest.mark.parametrize(
    "middle",
    [
        "m = Reshape(a, shape)",
        "t = Neg(a)  m = Neg(t)",
        "t = Transpose(a)  m = Transpose(t)",
        "m = Concat<axis = 0>(a)",
        "t = Neg(a)  u = Neg(t)  m = Gemm(u, w)",
        "u = Gemm(a, w)  t = Neg(u)  m = Neg(t)",
    ],
)
def test_the_deployed_values_stay(middle, target):
    model = parse_model(BETWEEN_PAIRS.replace("MIDDLE", middle))
    result = qpasses.optimize(model, target=target, verify=False).to_proto()
    feeds = {"x": np.random.default_rng(0).normal(size=(8, 8)).astype(np.float32)}
    before, after = (
        onnxruntime.InferenceSession(one.SerializeToString()).run(None, feeds)[0]
        for one in (model, result)
    )
    np.testing.assert_array_equal(after, before)
