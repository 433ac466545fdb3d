"""Packing the tokens of a padded batch: the same function for any mask, and no wrong one passes."""

import numpy as np
import onnx
import pytest

import qpasses
from qpasses_rules.targets.onnxruntime.padding.demand import Demand
from qpasses_rules.targets.onnxruntime.padding.tokens import Tokens
from tests.support.encoders import (
    awkward_batch,
    computed_tokens,
    encoder,
    is_packed,
    optimized,
    result_of,
)


@pytest.mark.parametrize(
    "spelling",
    [
        {"mask_type": "float"},
        {"attention": "sdpa", "mask": "infinite", "mask_type": "bool", "head": "mean"},
        {"attention": "tensorflow", "head": "maximum"},
        {"attention": "tensorflow", "fixed": True},
        {"attention": "jax", "mask": "queries too"},
        {"attention": "tokens first", "head": "mean"},
        {"attention": "fused", "head": "mean"},
        {"attention": "multi-head"},
        {"attention": "rotary", "head": "mean"},
        {"attention": "quantized", "dense": "static", "head": "mean"},
    ],
    ids=lambda spelling: ", ".join(map(str, spelling.values())),
)
def test_the_function_is_the_same_for_any_mask(spelling):
    model = encoder(**spelling)
    result, feeds = optimized(model, verify=False), awkward_batch(model)
    assert is_packed(result)
    assert computed_tokens(result, feeds) < feeds["mask"].size - 9
    batches = [feeds]
    if not spelling.get("fixed"):
        batches += ({name: x[row : row + 1] for name, x in feeds.items()} for row in (0, 5))
    if spelling.get("mask_type") == "float":
        batches.append({name: array[:0] for name, array in feeds.items()})
        batches.append(feeds | {"mask": feeds["mask"] - np.float32([[0], [1], [0.3]] * 2)})
        batches.append(feeds | {"mask": feeds["mask"][:1]})
    for batch in batches:
        np.testing.assert_allclose(result_of(result, batch), result_of(model, batch), atol=1e-5)


def test_a_result_is_validated_verified_and_final():
    model = encoder("quantized", dense="static")
    result = optimized(model)
    assert is_packed(result)
    assert optimized(result, verify=False) == result
    qpasses.verify(model, result)


def test_an_old_opset_is_kept():
    model = onnx.parser.parse_model("""<ir_version: 7, opset_import: ["": 11]>
        g (float[b,s,2] x, float[b,1,s] mask) => (float[b,2] y)
        <float[2,2] w = {1, 2, -1, 0.5}, int64 first = {0}, float one = {1}, float low = {-1e4}> {
            hidden = Sub(one, mask)  bias = Mul(hidden, low)  q = MatMul(x, w)
            k = Transpose<perm = [0, 2, 1]>(x)  products = MatMul(q, k)
            scores = Add(products, bias)
            weights = Softmax<axis = 2>(scores)  context = MatMul(weights, x)
            y = Gather<axis = 1>(context, first)
        }""")
    result = optimized(model, disable=["compute_one_position"])
    assert is_packed(result)
    assert result.opset_import[0].version == 11


def _forget_the_pick(demand, node):
    return demand._b.Less(demand.places, 0)


def _forget_empty_rows(demand, marks, any_of=Demand._any):
    b = demand._b
    return b.And(any_of(demand, marks), b.constant(np.bool_(marks.producer().op_type != "And")))


def _spoil_one_text(tokens, by_row, at_once, choose=Tokens.unless_whole):
    def spoiled():
        result = at_once()
        return result if result.shape is None else tokens._b.Mul(result, 1.02)

    return choose(tokens, by_row, spoiled)


@pytest.mark.parametrize(
    ("owner", "method", "wrong"),
    [
        (Demand, "_read_by", _forget_the_pick),
        (Demand, "_any", _forget_empty_rows),
        (Tokens, "unless_whole", _spoil_one_text),
    ],
)
def test_a_wrong_packing_fails(owner, method, wrong, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(owner, method, wrong)
    model = encoder()
    with pytest.raises(qpasses.MismatchError, match="pack_tokens"):
        optimized(model)
    with pytest.raises(qpasses.MismatchError):
        qpasses.verify(model, optimized(model, verify=False))


def test_a_small_error_in_a_packed_layer_fails(tmp_path, monkeypatch):
    """A whole quantized network would hide it among flipped codes."""
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    model = encoder("quantized", dense="static")
    result = optimized(model, verify=False)
    gain = next(tensor for tensor in result.graph.initializer if tensor.name == "gain0")
    gain.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(gain) * 1.001, "gain0"))
    with pytest.raises(qpasses.MismatchError, match="LayerNormalization"):
        qpasses.verify(model, result)
