"""Pinning sizes, freezing defaults and cutting a model down."""

import re

import numpy as np
import onnx
import pytest

import qpasses
from qpasses.base.errors import UsageError
from qpasses.testing import parse_model

MODEL = """
g (float[batch,time] x, float[batch,1] bias, float gain) => (float[batch,twice] y)
  <float gain = {2}> {
  shifted = Add(x, bias)
  both = Concat<axis=1>(shifted, x)
  count = Size(x)
  real = Cast<to=1>(count)
  factor = Div(gain, real)
  y = Mul(both, factor)
}
"""


def optimized(text=MODEL, **options):
    result = qpasses.optimize(parse_model(text), **options)
    assert result.report["validation"]["status"] == "exact"
    onnx.checker.check_model(model := result.to_proto(), full_check=True)
    return model.graph


def shapes(declarations):
    return {
        one.name: [size.dim_param or size.dim_value for size in one.type.tensor_type.shape.dim]
        for one in declarations
    }


def test_an_input_shape_pins_its_named_sizes_everywhere():
    graph = optimized(input_shapes={"x": [2, 3]})
    assert shapes(graph.input) == {"x": [2, 3], "bias": [2, 1], "gain": []}
    assert shapes(graph.output) == {"y": [2, 6]}
    assert [node.op_type for node in graph.node] == ["Add", "Concat", "Div", "Mul"]


@pytest.mark.parametrize("options", [{"dims": {"time": 3}}, {"input_shapes": {"x": [-1, 3]}}])
def test_other_sizes_stay_dynamic(options):
    assert shapes(optimized(**options).output) == {"y": ["batch", 6]}


def test_a_frozen_default_is_a_constant():
    graph = optimized(freeze_initializers=True, dims={"batch": 1, "time": 2})
    assert list(shapes(graph.input)) == ["x", "bias"]
    assert [node.op_type for node in graph.node] == ["Add", "Concat"]


def test_cutting_declares_the_new_outputs_in_the_order_given():
    graph = optimized(outputs=["count", "shifted"], dims={"batch": 2, "time": 3})
    assert list(shapes(graph.output).items()) == [("count", []), ("shifted", [2, 3])]
    assert list(shapes(graph.input)) == ["x", "bias", "gain"]


def test_cutting_off_an_operator_that_cannot_run_leaves_a_model_that_validates():
    text = "g (float[2] x) => (float[2] y) { r = Relu(x)  y = vendor.Op(r) }"
    assert [node.op_type for node in optimized(text, outputs=["r"]).node] == ["Relu"]


def test_the_given_model_is_left_alone():
    model = parse_model(MODEL)
    qpasses.optimize(model, dims={"batch": 1}, outputs=["both"], verify=False)
    assert model == parse_model(MODEL)


def test_a_sample_of_another_size_than_the_pinned_one_is_refused():
    sample = {"x": np.ones((3, 2), np.float32), "bias": np.ones((3, 1), np.float32)}
    with pytest.raises(qpasses.QpassesError, match="x"):
        qpasses.optimize(parse_model(MODEL), dims={"batch": 2}, inputs=[sample])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dims": {"bach": 1}}, "did you mean batch?"),
        ({"dims": {"batch": -2}}, "-2 is not a size"),
        ({"input_shapes": {"bais": [1, 1]}}, "did you mean bias?"),
        ({"input_shapes": {"x": [1]}}, "has 2 axes, not 1"),
        ({"input_shapes": {"x": [1, -3]}}, "-3 is not a size"),
        ({"input_shapes": {"bias": [1, 4]}}, "axis 1 is fixed at 1, not 4"),
        ({"input_shapes": {"x": [1, 4]}, "dims": {"time": 5}}, "also pinned to 5"),
        ({"outputs": ["shiftd"]}, "did you mean shifted?"),
    ],
)
def test_a_request_that_does_not_fit_is_a_usage_error(options, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        qpasses.optimize(parse_model(MODEL), **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": ["inner"]}, "inside an If"),
        ({"outputs": ["unknown"]}, "type of 'unknown' is unknown"),
        ({"input_shapes": {"list": [1]}}, "not a tensor"),
    ],
)
def test_what_cannot_be_declared_is_a_usage_error(options, message):
    text = """g (bool c, seq(float[2]) list) => (float[2] y) {
      unknown = vendor.Op(list)
      y = If(c) <then_branch = t () => (float[2] inner) { inner = Relu(unknown) },
                 else_branch = e () => (float[2] other) { other = Neg(unknown) }>
    }"""
    with pytest.raises(UsageError, match=message):
        qpasses.optimize(parse_model(text), **options)


def test_dimensions_that_only_share_a_name_take_different_sizes():
    graph = optimized(input_shapes={"x": [3, 4], "bias": [1, 1]})
    assert shapes(graph.input[:2]) == {"x": [3, 4], "bias": [1, 1]}
    assert shapes(graph.output) == {"y": [3, 8]}
