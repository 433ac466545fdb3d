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

LEARNED_POSITIONS = """
g (int64[n,s] input_ids, int64[n,s] position_ids, float[n,2,p,4] past) => (float[n,2,t,4] present)
  <float[9,8] words = {...}, float[9,8] places = {...}, float[8,8] w = {...},
   int64[2] heads = {2, 4}> {
  word = Gather(words, input_ids)
  place = Gather(places, position_ids)
  x = Add(word, place)
  tokens = Shape<end = 2>(x)
  split = Concat<axis = 0>(tokens, heads)
  in_heads = Reshape(x, split)
  bent = Tanh(in_heads)
  whole = Shape(x)
  joined = Reshape(bent, whole)
  mixed = MatMul(joined, w)
  keys = MatMul(mixed, w)
  key_heads = Reshape(keys, split)
  new = Transpose<perm = [0, 2, 1, 3]>(key_heads)
  present = Concat<axis = 2>(past, new)
}
"""


@cache
def optimized(window, key_heads=2):
    model = decoder(window=window, key_heads=key_heads)
    return qpasses.optimize(model, target="onnxruntime").to_proto()


@cache
def optimized_head():
    result = qpasses.optimize(parse_model(HEAD), target="onnxruntime", verify=False)
    assert "tied_head_in_integers" in result.report["rules"]
    return result.to_proto()


def logits(model, x):
    return outputs_of(model, x=x, ids=np.zeros(len(x), np.int64))["y"]


def assert_same(model, result, feeds):
    wanted = outputs_of(model, **feeds)
    for name, got in outputs_of(result, optimized=True, **feeds).items():
        bound = 1e-5 * np.abs(wanted[name]).max(initial=0)
        np.testing.assert_allclose(got, wanted[name], atol=bound, strict=True)


@pytest.mark.parametrize("key_heads", [2, 4])
@pytest.mark.parametrize("window", [4, 10_000])
@pytest.mark.parametrize("sizes", STEPS.values(), ids=STEPS)
def test_every_element_of_every_output_is_kept(window, sizes, key_heads):
    model = decoder(window=window, key_heads=key_heads)
    assert_same(model, optimized(window, key_heads), step(*sizes, key_heads=key_heads))


@pytest.mark.parametrize("key_heads", [2, 4])
@pytest.mark.parametrize("name", ["position_ids", "attention_mask"])
def test_one_row_serves_a_whole_batch(name, key_heads):
    feeds = step(3, 2, 5, key_heads=key_heads)
    feeds[name] = feeds[name][:1]
    assert_same(decoder(window=4, key_heads=key_heads), optimized(4, key_heads), feeds)


@pytest.mark.parametrize("target", ["generic", "onnxruntime"])
def test_onnxruntime_does_not_reuse_the_buffer_of_one_row_of_positions(target):
    model = parse_model(LEARNED_POSITIONS)
    feeds = {
        "input_ids": np.ones((3, 2), np.int64),
        "position_ids": np.array([[4, 5]]),
        "past": np.ones((3, 2, 4, 4), np.float32),
    }
    result = qpasses.optimize(model, target=target, verify=False).to_proto()
    assert_same(model, result, feeds)


def test_attention_with_enough_key_heads_is_one_kernel():
    found = operators(optimized(4, key_heads=4))
    assert (found["MultiHeadAttention"], found["RotaryEmbedding"], found["Softmax"]) == (1, 2, 0)
    assert found["Transpose"] == 2  # They gather the queries of a group, and part them again.


def test_a_mask_may_be_longer_than_the_tokens_whose_name_it_shares():
    model = decoder(window=4, key_heads=4)
    model.graph.input[1].type.tensor_type.shape.dim[1].dim_param = "s"
    result = qpasses.optimize(model, target="onnxruntime", verify=False).to_proto()
    assert_same(model, result, step(2, 1, 6, key_heads=4))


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


def test_the_integer_head_runs_on_the_quicker_int8_kernel():
    (choice,) = (node for node in optimized_head().graph.node if node.op_type == "If")
    nodes = onnx.helper.get_node_attr_value(choice, "then_branch").node
    (product,) = (node for node in nodes if node.op_type == "MatMulIntegerToFloat")
    (cast,) = (node for node in nodes if product.input[1] in node.output)
    assert onnx.helper.get_node_attr_value(cast, "to") == onnx.TensorProto.INT8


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


@pytest.mark.parametrize(
    "rule", ["fuse_rotary_embedding", "fuse_cached_attention", "group_queries_by_key_head"]
)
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
