"""Our reader and writer against protobuf's, on whole files and damaged ones."""

import io

import onnx
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper

from qpasses.model.skeleton import Tokens
from qpasses.model.stored import read
from qpasses.model.tensors import tensors_in
from qpasses.model.wire import Splicer
from tests.support.weights import weight, with_weights


def nested(tensor):
    """A model with a tensor in each place that can hold one."""
    constant = helper.make_node("Constant", [], ["c"], value=tensor(1))
    branch = helper.make_graph([constant], "branch", [], [], [tensor(2)])
    model = with_weights()
    del model.graph.initializer[:]
    model.graph.initializer.append(tensor(3))
    model.graph.node.append(helper.make_node("If", ["x"], ["z"], then_branch=branch))
    model.graph.node.append(
        helper.make_node("Odd", [], ["o"], t=tensor(4), ts=[tensor(5)], gs=[branch], f=0.5)
    )
    model.functions.append(helper.make_function("local", "f", [], ["c"], [constant], []))
    return model


def tiny(seed):
    return helper.make_tensor("t", onnx.TensorProto.UINT8, [3], bytes([seed] * 3), raw=True)


ENCODED = nested(tiny).SerializeToString()
_STRUCTURAL = st.sampled_from([b"\0", b"\x80", b"\xff", b":", b"*", b"J", b"\x0b", b"\x0c", b"2"])


def parsed(parse, encoded):
    try:
        return parse(encoded)
    except DecodeError:
        return None


def through_tokens(encoded):
    """Swap every payload out, parse, and put them back."""
    tokens, payloads = Tokens(), []

    def set_aside(start, end):
        payloads.append(encoded[start:end])
        return tokens.make(len(payloads) - 1)

    def put_back(message):
        for field, held in message.ListFields():
            if field.name == "raw_data" and (number := tokens.number(held)) is not None:
                message.raw_data = payloads[number]
            elif field.message_type:
                for inner in [held] if field.has_presence else held:
                    put_back(inner)

    pieces = Splicer(encoded, lambda start, end: True, set_aside).pieces()
    model = onnx.ModelProto.FromString(b"".join(pieces))
    put_back(model)
    return model


@st.composite
def damaged(draw):
    encoded = bytearray(ENCODED * draw(st.integers(1, 2)))  # Repeated messages merge.
    for _ in range(draw(st.integers(0, 3))):
        start = draw(st.integers(0, len(encoded)))
        new = draw(_STRUCTURAL | st.binary(max_size=3))
        encoded[start : start + draw(st.sampled_from([len(new), len(new), 0, 10_000]))] = new
    return bytes(encoded)


@settings(max_examples=1500, derandomize=True, deadline=None, database=None)
@given(damaged())
def test_reads_what_protobuf_reads_and_rejects_what_it_rejects(encoded):
    ours, theirs = parsed(through_tokens, encoded), parsed(onnx.ModelProto.FromString, encoded)
    assert (ours and ours.SerializeToString()) == (theirs and theirs.SerializeToString())


@pytest.fixture
def everywhere(tmp_path):
    onnx.save(model := nested(weight), tmp_path / "model.onnx")
    return model, read(tmp_path / "model.onnx")


def test_only_weights_stay_on_disk(everywhere):
    _, stored = everywhere
    places = [
        (is_weight, bool(tensor.external_data)) for tensor, is_weight in tensors_in(stored.proto)
    ]
    assert sorted(places) == [(False, False)] * 3 + [(True, True)] * 5


def test_writes_the_bytes_that_protobuf_writes(everywhere):
    model, stored = everywhere
    stored.skeleton().write_whole(file := io.BytesIO())
    assert file.getvalue() == model.SerializeToString()
