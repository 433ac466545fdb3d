"""TensorRT and MIGraphX cannot run here, so results are held to their documents and validated."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import qpasses
from qpasses.testing import parse_model
from tests.runtimes.forms import FORMS, IMAGE, MS, Form, params, unit, weight

BY_NAME = {form.name: form for form in FORMS}
INT8, INT4, FLOAT = ir.DataType.INT8, ir.DataType.INT4, ir.DataType.FLOAT


def symmetric(kind, body):
    zero = 128 if kind == "uint8" else 0
    ends = f"{params('a', kind, zero=zero)}, {params('o', kind, 0.0331, zero)}"
    return Form("", IMAGE, f"{ends}, {weight('int8', '8,4,3,3', True)}", body).model()


def optimized(model, target):
    result = qpasses.optimize(model, target=target)
    assert result.report["validation"]["status"] in ("exact", "close")
    return ir.from_proto(result.to_proto()).graph


def constant(value):
    return value.const_value


def quantizers(graph):
    return [node for node in graph if node.op_type.endswith("uantizeLinear")]


def assert_signed_and_symmetric(graph):
    assert quantizers(graph)
    for node in quantizers(graph):
        scale, zero_point = map(constant, node.inputs[1:])
        assert zero_point.dtype in (INT8, INT4)
        assert not zero_point.numpy().astype(int).any()
        assert (scale.numpy() > 0).all()


@pytest.mark.parametrize("kind", ["int8", "uint8"])
def test_tensorrt_gets_signed_symmetric_codes_and_a_float_bias(kind):
    graph = optimized(symmetric(kind, unit(0, "Conv(d, e, c)")), "tensorrt")
    assert_signed_and_symmetric(graph)
    (conv,) = (node for node in graph if node.op_type == "Conv")
    assert constant(conv.inputs[1].producer().inputs[0]).dtype == INT8
    assert constant(conv.inputs[2]).dtype == FLOAT


def test_tensorrt_gets_float_operators_between_quantizers_from_integer_operators():
    body = (
        "q = QuantizeLinear(x, as, az) c = QLinearConv(q, as, az, w, ws, wz, os, oz, b) "
        f"p = MaxPool<kernel_shape=[2,2]>(c) m = {MS}QLinearAdd(p, os, oz, p, os, oz, as, az) "
        "y = DequantizeLinear(m, as, az)"
    )
    graph = optimized(symmetric("uint8", body), "tensorrt")
    assert_signed_and_symmetric(graph)
    others = [node for node in graph if node not in quantizers(graph)]
    assert [node.op_type for node in others] == ["Conv", "MaxPool", "Add"]
    assert all(node.inputs[0].producer().op_type == "DequantizeLinear" for node in others)


def test_tensorrt_keeps_a_4_bit_weight_in_4_bits():
    graph = optimized(BY_NAME["MatMulNBits, 4 bits"].model(), "tensorrt")
    (node,) = quantizers(graph)
    assert constant(node.inputs[0]).dtype == INT4


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("int8 pair", "has a zero point other than 0"),
        ("uint8 pair", "has uint8 codes"),
        ("int16 pair", "has int16 codes"),
        ("int4 pair", "is an activation per axis or in int4"),
        ("dynamic pair", "quantizes at run time"),
        ("MatMulNBits, 8 bits", "has blocks of codes wider than 4 bits"),
    ],
)
def test_tensorrt_without_an_exact_form_says_what_to_do(name, reason):
    with pytest.raises(qpasses.IllegalNodesError, match="symmetric int8") as raised:
        qpasses.optimize(BY_NAME[name].model(), target="tensorrt")
    assert raised.value.exit_code == 4
    assert reason in {blocker["reason"] for blocker in raised.value.report["blockers"]}


@pytest.mark.parametrize("target", ["openvino", "tract", "opencv", "tensorrt", "migraphx"])
def test_an_unknown_operator_is_a_blocker(target):
    model = parse_model("g (float[4] x) => (float[4] y) { y = acme.Twirl(x) }")
    with pytest.raises(qpasses.IllegalNodesError, match=r"acme\.Twirl"):
        qpasses.optimize(model, target=target)


def test_a_tensorrt_plugin_is_not():
    model = parse_model('g (float[4] x) => (float[4] y) { y = acme.Twirl<plugin_version="1">(x) }')
    assert qpasses.inspect(model, "tensorrt")["blockers"] == []


def test_migraphx_gets_int8_whatever_the_zero_point():
    graph = optimized(BY_NAME["Q/DQ Conv, uint8 x uint8"].model(), "migraphx")
    zero_points = [constant(node.inputs[2]) for node in quantizers(graph) if node.inputs[2:]]
    assert {one.dtype for one in zero_points} == {INT8}
    assert any(np.any(one.numpy()) for one in zero_points)


@pytest.mark.parametrize(
    ("name", "operator", "kept"),
    [
        ("QLinearConv, uint8 x int8 per channel", "QLinearConv", True),
        ("QLinearMatMul, uint8 x int8", "QLinearMatMul", True),
        ("QLinearAdd", "QLinearAdd", True),
        ("MatMulNBits, zero points", "MatMulNBits", True),
        ("ConvInteger, uint8", "ConvInteger", True),
        ("QLinearMatMul, uint8 x int8 per channel", "QLinearMatMul", False),
        ("MatMulIntegerToFloat, uint8 x int8", "MatMulIntegerToFloat", False),
        ("MatMulInteger, uint8", "MatMulInteger", False),
        ("QGemm, uint8 x int8", "QGemm", False),
        ("MatMulNBits, 8 bits", "MatMulNBits", False),
        ("MatMulNBits, a bias", "MatMulNBits", False),
    ],
)
def test_migraphx_keeps_only_what_it_parses_correctly(name, operator, kept):
    graph = optimized(BY_NAME[name].model(), "migraphx")
    assert (operator in {node.op_type for node in graph}) == kept


def test_migraphx_is_told_the_zero_point_that_it_would_take_for_128():
    model = parse_model(
        "g (uint8[1,2,4,4] x) => (int32[1,3,4,4] y) <int8[3,2,1,1] w = {...}, uint8 z = {0}>"
        "{ y = ConvInteger(x, w, z) }"
    )
    (conv,) = optimized(model, "migraphx")
    assert constant(conv.inputs[2]).numpy() == 0


def test_migraphx_gets_no_dynamic_quantizer_on_a_free_size():
    model = Form("", "float[n,32] x", "", BY_NAME["dynamic pair"].body).model()
    assert "DynamicQuantizeLinear" not in {node.op_type for node in optimized(model, "migraphx")}


def test_tensorrt_is_told_the_axis_that_it_would_take_for_0():
    constants = "int8[32,32] w = {...}, float[32] s = {...}"
    body = "d = DequantizeLinear(w, s) y = MatMul(x, d)"
    model = Form("", "float[4,32] x", constants, body).model()
    (scale,) = (tensor for tensor in model.graph.initializer if tensor.name == "s")
    scale.CopyFrom(onnx.numpy_helper.from_array(np.linspace(0.1, 0.4, 32, dtype="f"), "s"))
    (node,) = quantizers(optimized(model, "tensorrt"))
    assert node.attributes["axis"].value == 1


@pytest.mark.parametrize(
    ("call", "kept"),
    [
        (f"{MS}SkipSimplifiedLayerNormalization(x, x, g)", True),
        (f"{MS}SkipSimplifiedLayerNormalization(x, x, g, g)", False),
        ("RMSNormalization(x, g)", False),
        ("Mish(x)", False),
        ("Attention<q_num_heads=2, kv_num_heads=2>(x, x, x)", False),
    ],
)
def test_migraphx_gets_only_operators_that_it_has_a_parser_for(call, kept):
    model = Form("", "float[2,4,8] x", "float[8] g = {...}", f"y = {call}", opset=23).model()
    operators = {node.op_type for node in optimized(model, "migraphx")}
    assert (call.partition("(")[0].partition("<")[0].removeprefix(MS) in operators) == kept
    assert "RMSNormalization" not in operators


@pytest.mark.parametrize(
    ("target", "call", "reason"),
    [
        ("tensorrt", "MaxPool<kernel_shape=[2,2], dilations=[2,2]>(x)", "is dilated"),
        ("tensorrt", 'Resize<mode="linear", antialias=1>(x, "", s)', "has a mode"),
        ("migraphx", 'Pad<mode="wrap">(x, p)', "wraps around"),
        ("migraphx", 'Resize<mode="cubic", exclude_outside=1>(x, "", s)', "excludes outside"),
        ("migraphx", 'Resize<mode="linear", antialias=1>(x, "", s)', "antialiases"),
    ],
)
def test_a_form_that_the_importer_throws_on_is_a_blocker(target, call, reason):
    constants = "float[4] s = {1, 1, 0.5, 0.5}, int64[8] p = {0, 0, 1, 1, 0, 0, 1, 1}"
    with pytest.raises(qpasses.IllegalNodesError, match=reason):
        qpasses.optimize(Form("", IMAGE, constants, f"y = {call}").model(), target=target)


@pytest.mark.parametrize(
    ("inputs", "constants", "mode", "reason"),
    [
        ("float[1,4] x, int64[4] p", "", "constant", "computes its amounts"),
        ("float[n,4] x", "int64[4] p = {0, 1, 0, 1}", "reflect", "has a free size"),
    ],
)
def test_migraphx_pads_only_what_its_parser_knows(inputs, constants, mode, reason):
    model = Form("", inputs, constants, f'y = Pad<mode="{mode}">(x, p)').model()
    with pytest.raises(qpasses.IllegalNodesError, match=reason):
        qpasses.optimize(model, target="migraphx")
