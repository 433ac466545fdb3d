"""`--last-token`, and the steps that `--benchmark` times."""

import numpy as np
import pytest

import qpasses
from qpasses.base.options import Options
from qpasses.commands import benchmark
from qpasses.commands.decoding import check_last_token
from qpasses.model.last_token import keep_last_token
from qpasses.model.stored import read
from qpasses.runtime.client import Runtime
from qpasses.testing import parse_model
from tests.support.decoders import HEADS, VOCABULARY, decoder, step
from tests.support.running import outputs_of


def readers_of_last_position(graph):
    picked = {
        node.output[0]
        for node in graph.node
        if node.op_type == "Gather" and node.input[1].startswith("last_index")
    }
    nested = (branch.g for node in graph.node if node.op_type == "If" for branch in node.attribute)
    own = [node.op_type for node in graph.node if picked.intersection(node.input)]
    return own + [reader for branch in nested for reader in readers_of_last_position(branch)]


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("cached", [0, 3])
def test_last_token_gives_the_last_position_of_the_logits(head, cached):
    feeds = step(2, 5, cached)
    whole = outputs_of(decoder(head), **feeds)
    last = outputs_of(keep_last_token(read(decoder(head))).proto, **feeds)
    assert last["logits"].shape == (2, 1, VOCABULARY)
    bound = 1e-6 * np.abs(whole["logits"]).max()
    np.testing.assert_allclose(last["logits"], whole["logits"][:, -1:], atol=10 * bound)
    np.testing.assert_array_equal(last["present_key"], whole["present_key"])


@pytest.mark.parametrize(
    ("head", "readers"),
    [
        ("tied", ["MatMul"]),
        ("capped", ["MatMul"]),
        ("dynamic", ["MatMulInteger"]),
        ("merged", ["MatMul", "MatMul"]),
        ("running sum", []),
    ],
)
def test_the_position_is_picked_ahead_of_the_head_where_that_is_sound(head, readers):
    narrowed = keep_last_token(read(decoder(head)))
    assert readers_of_last_position(narrowed.proto.graph) == readers
    assert narrowed.proto.graph.output[0].type.tensor_type.shape.dim[1].dim_value == 1
    assert keep_last_token(narrowed) is narrowed


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ("g (float[n,4] x) => (float[n,4] y) { y = Relu(x) }", "one output of logits"),
        (
            "g (float[n,s,4] x) => (float[n,s,4] logits, int64[n,s] best) {"
            " logits = Relu(x) best = ArgMax<axis = 2, keepdims = 0>(logits) }",
            "the model itself reads 'logits'",
        ),
    ],
)
def test_last_token_refuses_with_the_cause(graph, message):
    with pytest.raises(qpasses.UsageError, match=message):
        keep_last_token(read(parse_model(graph)))


def test_the_check_rejects_another_position():
    source, options = read(decoder("float")), Options.of("optimize", last_token=True)
    narrowed = keep_last_token(source)
    with Runtime() as runtime:
        check_last_token(source, narrowed, options, runtime)
        (index,) = (n for n in narrowed.proto.graph.node if n.output[0].startswith("last_index"))
        index.attribute[0].t.int64_data[0] = 0
        with pytest.raises(qpasses.MismatchError, match="not the last position"):
            check_last_token(source, narrowed, options, runtime)


def test_a_decoder_is_timed_on_a_prompt_and_on_a_token_after_it(monkeypatch):
    monkeypatch.setattr(benchmark, "_BUDGET_SECONDS", 0)
    prompt = {"input_ids": np.arange(7)[None]}
    result = qpasses.optimize(decoder("float"), inputs=[prompt], benchmark=True, verify=False)
    timing = result.report["benchmark"]
    steps = {entry["name"]: entry for entry in timing["steps"]}
    assert steps["prompt"]["shapes"]["input_ids"] == [1, 7]
    assert steps["token"]["shapes"]["input_ids"] == [1, 1]
    assert steps["token"]["shapes"]["past_key_values_key"] == [1, 2, 7, 16]
    assert steps["token"]["shapes"]["attention_mask"] == [1, 8]
    for figures in timing, *steps.values():
        assert figures.keys() - {"name", "steps"} == timing.keys() - {"steps"}
        assert figures["speedup"] == pytest.approx(figures["before_ms"] / figures["after_ms"])
