"""A whole decoder through the target, at the steps that generation takes."""

from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest

import qpasses
from qpasses.testing import load_cases, parse_model
from qpasses_rules.targets.onnxruntime.decoders import head
from tests.support.decoders import VOCABULARY, WIDTH, decoder, step
from tests.support.deployment import deployed_operators, operators, session
from tests.support.running import outputs_of

CASES = Path(__file__).parents[1] / "cases/targets/onnxruntime/decoders"

STEPS = {
    "a first token": (1, 1, 0),
    "a prompt": (1, 12, 0),
    "a left-padded batch": (3, 9, 0, 4),
    "a token on a padded cache": (2, 1, 12, 3),
    "several tokens, some of them padding": (2, 4, 9, 11),
    "a token for each of many sequences": (9, 1, 3),
}

HEAD = """
g (float[n,64] x, int64[n] ids) => (float[n,4096] y, float[n,64] embedded)
  <uint8[4096,64] table = {...}, float scale = {0.01}, uint8 zero = {131}> {
  rows = Gather(table, ids)
  embedded = DequantizeLinear(rows, scale, zero)
  columns = Transpose(table)
  weight = DequantizeLinear(columns, scale, zero)
  y = MatMul(x, weight)
}
"""


@cache
def optimized(window):
    return qpasses.optimize(decoder(window=window), target="onnxruntime").to_proto()


@cache
def optimized_head():
    result = qpasses.optimize(parse_model(HEAD), target="onnxruntime", verify=False)
    assert "tied_head_in_integers" in result.report["rules"]
    return result.to_proto()


def logits(model, x):
    return outputs_of(model, x=x, ids=np.zeros(len(x), np.int64))["y"]


@pytest.mark.parametrize("window", [4, 10_000])
@pytest.mark.parametrize("sizes", STEPS.values(), ids=STEPS)
def test_every_element_of_every_output_is_kept(window, sizes):
    feeds = step(*sizes)
    wanted = outputs_of(decoder(window=window), **feeds)
    for name, got in outputs_of(optimized(window), optimized=True, **feeds).items():
        np.testing.assert_allclose(got, wanted[name], atol=1e-5 * np.abs(wanted[name]).max())


def test_the_cache_is_not_copied_and_the_rotations_are_fused():
    model = optimized(4)
    expanded = {node.input[0] for node in model.graph.node if node.op_type == "Expand"}
    assert not expanded & {"key_spread", "value_spread"}
    assert operators(model)["RotaryEmbedding"] == 2


def test_the_table_is_stored_once_and_never_converted_in_a_run(tmp_path):
    model = optimized(4)
    sizes = [np.prod(tensor.dims) for tensor in model.graph.initializer]
    assert sizes.count(VOCABULARY * WIDTH) == 1
    session(model, tmp_path / "deployed.onnx")
    (choice,) = (n for n in onnx.load(tmp_path / "deployed.onnx").graph.node if n.op_type == "If")
    branches = {branch.name: [n.op_type for n in branch.g.node] for branch in choice.attribute}
    assert branches["else_branch"] == ["FusedMatMul"]
    assert "MatMulIntegerToFloat" in branches["then_branch"]
    assert not {"BitwiseXor", "Transpose"} & set(branches["then_branch"])


@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
def test_the_integer_head_errs_about_as_little_as_the_float_product(size):
    x = np.random.default_rng(0).standard_normal((4, 64)).astype(np.float32) * np.float32(size)
    x[1, 3] *= 1000
    x[2] = 0
    table = onnx.numpy_helper.to_array(parse_model(HEAD).graph.initializer[0])
    true = x.astype(np.float64) @ (table.T - 131.0) * np.float32(0.01)
    in_integers, in_floats = (
        np.linalg.norm(logits(model, x) - true, axis=1)
        for model in (optimized_head(), parse_model(HEAD))
    )
    assert (in_integers <= 2 * in_floats).all()


@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_the_integer_head_hides_no_fault(fault):
    x = np.ones((2, 64), np.float32)
    x[0, 5] = fault
    finite = np.isfinite(logits(optimized_head(), x))
    assert not finite[0].any()
    assert finite[1].all()


def test_a_second_run_changes_nothing():
    assert qpasses.optimize(optimized(4), target="onnxruntime", verify=False).report["rules"] == {}


def test_a_table_too_large_to_fold_is_dequantized_for_prompts_alone(monkeypatch):
    monkeypatch.setattr(head, "_LARGEST_FOLDED_TABLE", 1000)
    model = qpasses.optimize(parse_model(HEAD), target="onnxruntime").to_proto()
    (choice,) = (node for node in model.graph.node if node.op_type == "If")
    for branch in choice.attribute:
        dequantizes = any(node.op_type == "DequantizeLinear" for node in branch.g.node)
        assert dequantizes == (branch.name == "else_branch")
    assert qpasses.optimize(model, target="onnxruntime", verify=False).report["rules"] == {}


@pytest.mark.parametrize("rule", ["fuse_rotary_embedding", "group_queries_by_key_head"])
@pytest.mark.parametrize("empty", ["n", "s"])
def test_an_empty_batch_or_length_still_runs(rule, empty):
    cases = load_cases(CASES / f"{rule}.onnxtxt")
    model = next(case for case in cases if "[n," in case.graph).model()
    result = qpasses.optimize(model, target="onnxruntime", verify=False)
    assert rule in result.report["rules"]
    feeds = {}
    for declared in model.graph.input:
        sizes = declared.type.tensor_type.shape.dim
        shape = [0 if size.dim_param == empty else size.dim_value or 3 for size in sizes]
        feeds[declared.name] = np.ones(shape, np.float32)
    wanted, got = (outputs_of(form, **feeds)["y"] for form in (model, result.to_proto()))
    assert got.shape == wanted.shape


def test_a_scaled_embedding_does_not_leave_the_head_to_a_lossy_kernel():
    scaled = "real = DequantizeLinear(rows, scale, zero) embedded = Mul(real, gain)"
    text = HEAD.replace("embedded = DequantizeLinear(rows, scale, zero)", scaled)
    model = parse_model(text.replace("float scale", "float gain = {8}, float scale"))
    result = qpasses.optimize(model, target="onnxruntime", verify=False)
    assert "factor_into_dequantize" in result.report["rules"]
    assert "MatMulNBits" not in deployed_operators(result.to_proto())
