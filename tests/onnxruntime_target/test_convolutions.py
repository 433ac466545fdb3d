"""ConvInteger's other forms, over its whole range of attributes and as onnxruntime deploys them."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qpasses
from qpasses.testing import parse_model
from tests.support.deployment import deployed_operators, operators, session

CHANNELS = 32


def layer(name, source, weight, attributes=""):
    """The nodes and initializers that onnxruntime's dynamic quantizer writes for a Conv."""
    bias = [weight[0]] + [1] * (len(weight) - 2)
    nodes = f"""
      {name}_codes, {name}_sx, {name}_zx = DynamicQuantizeLinear({source})
      {name}_sums = ConvInteger{attributes}({name}_codes, {name}_w, {name}_zx, {name}_zw)
      {name}_real = Cast<to = 1>({name}_sums)
      {name}_s = Mul({name}_sx, {name}_sw)
      {name}_scaled = Mul({name}_real, {name}_s)
      {name} = Add({name}_scaled, {name}_bias)"""
    constants = (
        f"uint8{weight} {name}_w = {{...}}, float{bias} {name}_bias = {{...}}, "
        f"uint8 {name}_zw = {{117}}, float {name}_sw = {{0.002}}"
    )
    return nodes, constants


def optimized(model):
    """With the weights left uint8, so that the results are the same on every processor."""
    options = {"target": "onnxruntime", "disable": ["choose_weight_signedness"], "verify": False}
    return qpasses.optimize(model, **options).to_proto()


def then_channels_last(source, axes):
    """A Transpose that cancels the layer's own, which makes the matmul worth it at any size."""
    return f"y = Transpose<perm = {[0, *range(2, axes + 2), 1]}>({source})"


def assert_same_results(original, result, shape):
    feeds = {"x": np.random.default_rng(0).standard_normal(shape, dtype=np.float32)}
    expected, actual = (session(model).run(None, feeds)[0] for model in (original, result))
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max(initial=0))


AXIS = st.fixed_dictionaries({
    "taps": st.integers(1, 3), "stride": st.integers(1, 3), "dilation": st.integers(1, 2),
    "before": st.integers(0, 2), "after": st.integers(0, 2), "size": st.integers(5, 8),
    "dynamic": st.booleans(),
})  # fmt: skip


@settings(derandomize=True, deadline=None, database=None, max_examples=25)
@given(st.lists(AXIS, min_size=1, max_size=3), st.integers(0, 2), st.sampled_from([11, 13, 21]))
def test_any_window_gives_the_same_result_as_a_matmul(axes, batch, opset):
    each = {key: [axis[key] for axis in axes] for key in axes[0]}
    pads = each["before"] + each["after"]
    attributes = f"<strides = {each['stride']}, dilations = {each['dilation']}, pads = {pads}>"
    nodes, constants = layer("c", "x", [CHANNELS + 1, CHANNELS, *each["taps"]], attributes)
    nodes += f"\n{then_channels_last('c', len(axes))}"
    sizes = ", ".join("?" if axis["dynamic"] else str(axis["size"]) for axis in axes)
    model = parse_model(
        f"g (float[n, {CHANNELS}, {sizes}] x) => (float[?, ?{', ?' * len(axes)}] y)"
        f" <{constants}> {{ {nodes} }}",
        opset,
    )
    result = optimized(model)
    assert "ConvInteger" not in operators(result)
    assert_same_results(model, result, (batch, CHANNELS, *each["size"]))


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER", "VALID"])
@pytest.mark.parametrize(("taps", "stride"), [(1, 1), (1, 2), (1, 3), (2, 1), (3, 1), (4, 1)])
def test_automatic_padding_that_is_the_same_for_every_size(mode, taps, stride):
    attributes = f'<auto_pad = "{mode}", strides = [{stride}]>'
    nodes, constants = layer("c", "x", [CHANNELS, CHANNELS, taps], attributes)
    nodes += f"\n{then_channels_last('c', 1)}"
    model = parse_model(
        f"g (float[1, {CHANNELS}, t] x) => (float[1, u, {CHANNELS}] y) <{constants}> {{ {nodes} }}"
    )
    result = optimized(model)
    assert "ConvInteger" not in operators(result)
    for length in 6, 7, 8:
        assert_same_results(model, result, (1, CHANNELS, length))


@pytest.mark.parametrize("blocks", [1, 3])
def test_onnxruntime_cancels_the_transposes_inside_a_run_of_residual_blocks(blocks):
    nodes, constants = "r0 = Relu(x)", []
    for at in range(blocks):
        conv, its_constants = layer(f"c{at}", f"r{at}", [CHANNELS, CHANNELS, 1, 1])
        nodes += f"{conv}\n s{at} = Add(c{at}, r{at})\n r{at + 1} = Relu(s{at})"
        constants.append(its_constants)
    head, its_constants = layer("y", f"r{blocks}", [CHANNELS, CHANNELS, 1, 1])
    shape = f"float[n, {CHANNELS}, 5, 6]"
    model = parse_model(
        f"g ({shape} x) => ({shape} y) <{', '.join([*constants, its_constants])}>"
        f"{{ {nodes} {head} }}"
    )
    # The first layer's codes, the first shortcut, and the result.
    assert deployed_operators(optimized(model))["Transpose"] == 3


def test_a_depthwise_weight_stays_8_bit_in_the_file_and_is_folded_at_load():
    nodes, constants = layer("y", "x", [CHANNELS, 1, 3, 3], f"<group = {CHANNELS}>")
    model = parse_model(
        f"g (float[1, {CHANNELS}, 6, 6] x) => (float[1, {CHANNELS}, 4, 4] y)"
        f" <{constants}> {{ {nodes} }}"
    )
    result = optimized(model)
    weight = max(result.graph.initializer, key=lambda tensor: np.prod(tensor.dims))
    assert weight.data_type == onnx.TensorProto.UINT8
    assert_same_results(model, result, (1, CHANNELS, 6, 6))
    assert set(deployed_operators(result)) == {"DynamicQuantizeLinear", "DequantizeLinear", "Conv"}
