"""`--target integer` on whole networks, in both forms that onnxruntime's quantizer writes."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import qpasses
from qpasses.base.errors import IllegalNodesError
from qpasses.testing import parse_model
from qpasses_rules.integer import multiplier_and_shift, requantize
from tests.support.running import outputs_of

NETWORK = """g (float[batch,3,12,12] x) => (float[batch,5] y) <
  float[8,3,3,3] w1 = {...}, float[8] b1 = {...}, float[8,1,3,3] w2 = {...}, float[8] b2 = {...},
  float[5,16] w3 = {...}, float[5] b3 = {...}, float zero = {0}, float six = {6}
> {
  [stem] c1 = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)
  r1 = Relu(c1)
  p1 = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r1)
  [depthwise] c2 = Conv<pads = [1, 1, 1, 1], group = 8>(p1, w2, b2)
  r2 = Clip(c2, zero, six)
  [residual] sum = Add(r2, p1)
  gate = Sigmoid(c2)
  gated = Mul(gate, sum)
  both = Concat<axis = 1>(gated, p1)
  p2 = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [2, 2]>(both)
  p3 = GlobalAveragePool(p2)
  flat = Flatten(p3)
  [head] y = Gemm<transB = 1>(flat, w3, b3)
}"""
IMAGES = np.random.default_rng(0).normal(size=(4, 3, 12, 12)).astype(np.float32)

QUANTIZERS = """<float s = {0.05}, float t = {0.03}, uint8 z = {128}, int8[4,4] w = {...}>"""


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self.left = iter([{"x": IMAGES}])

    def get_next(self):
        return next(self.left, None)


def float_tensors(model):
    inferred = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph.value_info
    computed = {name for node in model.graph.node for name in node.output}
    assert computed <= {value.name for value in (*inferred, *model.graph.output)}
    return [
        value.name
        for value in inferred
        if value.name in computed and value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    ]


def optimize(body, signature="(float[2,4] x) => (float[2,4] y)", **options):
    model = parse_model(f"g {signature} {QUANTIZERS} {{ {body} }}", options.pop("at_opset", 21))
    return qpasses.optimize(model, target="integer", **options)


@pytest.mark.parametrize(("form", "activations", "weights", "per_channel"), [
    ("QDQ", "QInt8", "QInt8", True),
    ("QDQ", "QUInt8", "QUInt8", True),
    ("QOperator", "QUInt8", "QInt8", True),
    ("QOperator", "QUInt8", "QUInt8", False),
])  # fmt: skip
def test_a_network_has_no_float_inside(tmp_path, form, activations, weights, per_channel):
    path = tmp_path / "quantized.onnx"
    quantization.quantize_static(
        parse_model(NETWORK, 17),
        path,
        Samples(),
        quant_format=quantization.QuantFormat[form],
        activation_type=quantization.QuantType[activations],
        weight_type=quantization.QuantType[weights],
        per_channel=per_channel,
    )
    result = qpasses.optimize(path, target="integer", inputs=[{"x": IMAGES}])
    model = result.to_proto()
    assert result.report["validation"]["status"] in ("exact", "close")
    assert float_tensors(model) == []
    assert {node.domain for node in model.graph.node} == {""}
    assert len(result.report["requantization"]) >= 8
    assert qpasses.optimize(model, target="integer", verify=False).report["rules"] == {}
    np.testing.assert_array_equal(
        outputs_of(model, optimized=True, x=IMAGES)["y"], outputs_of(model, x=IMAGES)["y"]
    )


LAYER = """
  real = DequantizeLinear(x, s, z)
  weight = DequantizeLinear(w, t)
  [dense] product = MatMul(real, weight)
  positive = Relu(product)
  y = QuantizeLinear(positive, s, z)
"""
ON_CODES = "(uint8[n,4] x) => (uint8[n,4] y)"


def test_the_report_is_enough_to_simulate_a_layer():
    result = optimize(LAYER, ON_CODES)
    scale = np.float32(0.05) * np.float32(0.03)
    multiplier, shift = multiplier_and_shift(float(scale) / float(np.float32(0.05)))
    assert result.report["requantization"] == [
        {"layer": "dense", "input": "product", "output": "y"}
        | {"multiplier": [multiplier], "shift": [shift]}
    ]
    codes = np.random.default_rng(0).integers(100, 160, (256, 4), np.uint8)
    (weight,) = (one for one in parse_model(f"g () => () {QUANTIZERS} {{}}").graph.initializer[3:])
    sums = (codes.astype(np.int32) - 128) @ onnx.numpy_helper.to_array(weight)
    expected = requantize(sums, scale, 0, 0.05, 128, dtype=np.uint8, bounds=(128, 255))
    np.testing.assert_array_equal(outputs_of(result.to_proto(), x=codes)["y"], expected)


def test_no_kernel_mixes_int8_and_uint8():
    model = optimize(LAYER, ON_CODES).to_proto()
    (product,) = (node for node in model.graph.node if node.op_type == "MatMulInteger")
    (weight,) = (one for one in model.graph.initializer if one.name == product.input[1])
    assert weight.data_type == onnx.TensorProto.UINT8


def test_opset_10_rises_for_the_integer_clip():
    result = optimize(LAYER, ON_CODES, at_opset=10)
    assert [entry["to"] for entry in result.report["opset"]] == [12]


def test_float_may_come_before_the_first_quantizer_and_after_the_last():
    result = optimize("""
      prepared = Tanh(x)
      codes = QuantizeLinear(prepared, s, z)
      real = DequantizeLinear(codes, s, z)
      weight = DequantizeLinear(w, t)
      logits = MatMul(real, weight)
      y = Softmax(logits)
    """)
    assert [node.op_type for node in result.to_proto().graph.node] == [
        "Tanh", "QuantizeLinear", "MatMulInteger", "DequantizeLinear", "Softmax",
    ]  # fmt: skip


BETWEEN = """
  a = QuantizeLinear(x, s, z)
  b = DequantizeLinear(a, s, z)
  [culprit] c = {}
  d = QuantizeLinear(c, t, z)
  y = DequantizeLinear(d, t, z)
"""
BRANCH = "If<then_branch = p () => (float[2,4] e) { e = Softmax(b) }, else_branch = q () => \
(float[2,4] f) { f = Neg(b) }>(flag)"


@pytest.mark.parametrize(("body", "reason"), [
    (BETWEEN.format("Softmax(b)"), "computes in float between quantizers"),
    (BETWEEN.format("Add(b, x)"), "computes in float between quantizers"),
    (BETWEEN.format(BRANCH), "computes in float between quantizers"),
    ("[culprit] y = Relu(x)", "is not quantized"),
    ("v = DequantizeLinear(w, t) [culprit] y = MatMul(x, v)", "is a float layer"),
    ("[culprit] q, r, o = DynamicQuantizeLinear(x) y = DequantizeLinear(q, r, o)", "at run time"),
])  # fmt: skip
def test_what_has_no_integer_form_is_listed(body, reason):
    with pytest.raises(IllegalNodesError) as caught:
        optimize(body, "(float[2,4] x, bool flag) => (float[2,4] y)")
    (entry,) = (one for one in caught.value.report["blockers"] if one["node"] == "culprit")
    assert reason in str(entry)


def test_a_bad_scale_is_named():
    body = "n = Neg(s) real = DequantizeLinear(x, n, z) y = QuantizeLinear(real, t, z)"
    with pytest.raises(IllegalNodesError, match="the scale is not positive and finite"):
        optimize(body, ON_CODES)


@pytest.mark.parametrize("opset", [17, 21])
def test_gelu_becomes_a_table(opset):
    body = """
      real = DequantizeLinear(x, s, z)
      root = Constant<value = float {1.4142135}>()
      one = Constant<value = float {1}>()
      half = Constant<value = float {0.5}>()
      a = Div(real, root) b = Erf(a) c = Add(b, one) d = Mul(real, c) e = Mul(d, half)
      y = QuantizeLinear(e, t, z)
    """
    assert float_tensors(optimize(body, ON_CODES, at_opset=opset).to_proto()) == []
