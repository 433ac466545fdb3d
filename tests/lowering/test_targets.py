"""The portable targets from end to end, validated."""

import numpy as np
import onnx
import onnxruntime
import pytest

import qpasses
from qpasses.base.errors import IllegalNodesError
from qpasses.testing import parse_model
from tests.support.lowering import TARGETS, lower, reals, run

MIXED = """g (float[batch,64] x) => (float[batch,64] y)
  <float s = {0.05}, uint8 z = {128}, float small = {0.001}, uint8[64,64] first = {...},
   uint8[64,64] second = {...}, uint8[64,2,16] third = {...}, float[64,2] scale = {...},
   float[64] gamma = {...}> {
  codes = QuantizeLinear(x, s, z)
  hidden = com.microsoft.QGemm(codes, s, z, first, small, z, "", s, z)
  summed = com.microsoft.QLinearAdd(hidden, s, z, codes, s, z, s, z)
  real = DequantizeLinear(summed, s, z)
  curved = com.microsoft.Gelu(real)
  projected = com.microsoft.DynamicQuantizeMatMul(curved, second, small, z)
  normal = LayerNormalization(projected, gamma)
  y = com.microsoft.MatMulNBits<K = 64, N = 64, bits = 4, block_size = 32, accuracy_level = 4>(
    normal, third, scale)
}"""


@pytest.mark.parametrize("target", TARGETS)
def test_a_mixed_model_is_lowered_once_and_keeps_its_weights_narrow(target):
    result = qpasses.optimize(parse_model(MIXED, 13), target=target)
    lowered = result.to_proto()
    onnx.checker.check_model(lowered, full_check=True)
    assert result.report["validation"]["status"] in ("exact", "close")
    assert [(one.domain, one.version) for one in lowered.opset_import] == [("", 21)]
    weights = [one for one in lowered.graph.initializer if np.prod(one.dims) >= 64 * 64]
    assert sorted(len(one.raw_data) for one in weights) == [2048, 4096, 4096]
    operators = {node.op_type for node in lowered.graph.node}
    assert ("MatMulInteger" in operators) == (target == "standard")
    assert ("DequantizeLinear" in operators) == (target != "arithmetic")
    assert not lower(lowered, target)[1].applied


def test_a_declined_form_is_listed_with_its_reason():
    reordered = MIXED.replace("third, scale)", 'third, scale, "", order)')
    model = parse_model(reordered.replace("<float s", "<int32[64] order = {...}, float s"))
    with pytest.raises(IllegalNodesError, match=r"MatMulNBits.*g_idx reorders") as raised:
        qpasses.optimize(model, target="standard", verify=False)
    assert len(raised.value.report["blockers"]) == 1


def test_a_kept_reader_is_not_bypassed():
    model = parse_model("""g (uint8[2,8] a) => (float[2,2] y)
      <uint8[8,2] w = {...}, float s = {0.5}> {
      sums = MatMulInteger(a, w)
      real = Cast<to = 1>(sums)
      [rescale] y = Mul(real, s)
    }""")
    lowered, _ = lower(model, "qdq", keep=["rescale"])
    assert (lowered.graph.node[-1].name, lowered.graph.node[-1].op_type) == ("rescale", "Mul")


@pytest.mark.parametrize("columns", [3, 4])
def test_two_bit_weights_survive_onnxruntime_optimizer(columns):
    model = parse_model(f"""g (float[4,64] x) => (float[4,{columns}] y)
      <uint8[{columns},2,8] w = {{...}}, float[{columns},2] scale = {{...}}> {{
      y = com.microsoft.MatMulNBits<K = 64, N = {columns}, bits = 2, block_size = 32>(x, w, scale)
    }}""")
    feeds = {"x": reals(np.random.default_rng(0), 4, 64)}
    (expected,) = run(model, feeds)
    deployed = onnxruntime.InferenceSession(lower(model, "qdq")[0].SerializeToString())
    # Its fusion quantizes the activations, which costs about a hundredth.
    assert np.abs(deployed.run(None, feeds)[0] - expected).max() < 0.03 * np.abs(expected).max()


@pytest.mark.parametrize("target", TARGETS)
def test_forms_that_only_onnxruntime_takes_pass_the_full_check(target):
    spectrum = """g (float[1,16] x) => (float[1,3,5,2] y) <int64 step = {4}, int64 length = {8}> {
      y = STFT(x, step, "", length)
    }"""
    lowered, _ = lower(parse_model(spectrum, 17), target)
    assert [node.op_type for node in lowered.graph.node][-1:] == ["STFT"]
    per_axis = """g (int8[2,3] x) => (float[2,3] y) <float[3] scale = {...}> {
      y = DequantizeLinear(x, scale)
    }"""
    lowered, _ = lower(parse_model(per_axis, 11), target)
    assert lowered.opset_import[0].version == (11 if target == "arithmetic" else 13)
