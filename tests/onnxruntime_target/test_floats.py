"""What the rules for float operators assume of onnxruntime's optimizer, checked against it."""

from pathlib import Path

import pytest

import qpasses
from qpasses.testing import load_cases, parse_model
from tests.support.deployment import deployed_operators, operators

CASES = Path(__file__).parents[1] / "cases" / "targets" / "onnxruntime" / "floats"
GELUS = [
    case for case in load_cases(CASES / "fuse_overlooked_gelu.onnxtxt") if "16" not in str(case)
]

# Heads are split and joined by shapes that are computed, as exporters write them.
POST_NORM_BLOCK = """
g (float[n,6,8] x) => (float[n,6,8] y)
  <float[8] gain = {...}, int64[2] six_eight = {6, 8}, int64[1] first = {0}, int64[1] any = {-1}> {
  shape = Shape(x)
  batch = Gather(shape, first)
  rows = Concat<axis = 0>(batch, any)
  flat = Reshape(x, rows)
  mixed = Softmax(flat)
  mixed_shape = Shape(mixed)
  mixed_batch = Gather(mixed_shape, first)
  cube = Concat<axis = 0>(mixed_batch, six_eight)
  branch = Reshape(mixed, cube)
  total = Add(branch, x)
  y = LayerNormalization(total, gain)
}
"""


def optimized(model, **options):
    return qpasses.optimize(model, target="onnxruntime", verify=False, **options).to_proto()


@pytest.mark.parametrize("case", GELUS, ids=str)
def test_gelu_is_fused_by_us_just_where_onnxruntime_overlooks_it(case):
    followed = parse_model(case.graph.replace("y = Mul", "y = Neg(gelu) gelu = Mul"), case.opset)
    alone = set(deployed_operators(followed)) <= {"Gelu", "FastGelu", "Neg"}
    assert alone == (case.after is None)


def test_onnxruntime_fuses_rms_normalization_once_it_is_a_division():
    case = load_cases(CASES / "rms_norm_as_division.onnxtxt")[0]
    weighted = case.graph.replace("y = Mul(x, inverse)", "n = Mul(x, inverse) y = Mul(gain, n)")
    model = parse_model(weighted.replace("<float two", "<float[8] gain = {...}, float two"), 17)
    assert "SimplifiedLayerNormalization" not in deployed_operators(model)
    assert set(deployed_operators(optimized(model))) == {"SimplifiedLayerNormalization"}


@pytest.mark.parametrize("opset", [11, 17])
def test_a_split_skip_normalization_is_deployed_as_two_kernels(opset):
    case = load_cases(CASES / "split_skip_layer_norm.onnxtxt")[0]
    deployed = deployed_operators(optimized(parse_model(case.graph, opset)))
    assert set(deployed) == {"Add", "Sum", "LayerNormalization"}


@pytest.mark.parametrize("options", [{}, {"dims": {"n": 2}}], ids=["dynamic", "pinned"])
def test_simpler_shapes_bring_no_new_skip_normalization(options):
    model = parse_model(POST_NORM_BLOCK)
    unprotected = optimized(model, disable=["residual_as_sum"], **options)
    assert "SkipLayerNormalization" not in deployed_operators(model)
    assert "SkipLayerNormalization" in deployed_operators(unprotected)
    assert "SkipLayerNormalization" not in deployed_operators(optimized(model, **options))


def test_a_skip_normalization_that_onnxruntime_would_have_made_is_left_to_it():
    model = parse_model(POST_NORM_BLOCK.replace("[n,", "[2,"))
    assert "SkipLayerNormalization" in deployed_operators(model)
    assert "Sum" not in operators(optimized(model))
