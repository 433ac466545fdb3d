"""Sequences of known length, taken apart into plain tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from onnx_ir import Node, Value

from qpasses.graph.operators import attribute, input_at, producer
from qpasses.graph.sizes import rank, static_size
from qpasses.rewrite import EXACT, Builder, Const, any_of, known, require, rule

_MAX_PARTS = 64


@dataclass(frozen=True)
class Listed:
    """A sequence whose elements are values of the graph."""

    value: Value
    elements: Sequence[Value | None]

    @classmethod
    def of(cls, value: Value) -> Self | None:
        node = producer(value, "SequenceConstruct", "SequenceEmpty")
        return None if node is None else cls(value, node.inputs)


def _index(position: Value | None, default: int, limit: int, length: int) -> int:
    """Give a position from `-length` up to `limit`, counted from the front."""
    index = default
    if position is not None:
        index = int(known(Const.of(position), "the position is not constant").array.item())
    require(-length <= index < limit, "the position is out of range")
    return index + length if index < 0 else index


@rule(any_of("SequenceAt"), numerics=EXACT)
def pick_from_sequence(b: Builder, x: Listed) -> list[Value | None]:
    """Read an element at a constant position from where it was put in."""
    length = len(x.elements)
    return [x.elements[_index(b.root.inputs[1], 0, length, length)]]


@rule(any_of("SequenceLength"), numerics=EXACT)
def fold_sequence_length(b: Builder, x: Listed) -> Value:
    """Replace the length of a sequence built in the graph by a constant."""
    return b.constant(np.int64(len(x.elements)))


@rule(any_of("SequenceInsert"), numerics=EXACT)
def insert_into_sequence(b: Builder, x: Listed) -> Value:
    """Build a sequence in one step instead of inserting into it."""
    length = len(x.elements)
    index = _index(input_at(b.root, 2), length, length + 1, length)
    return b.SequenceConstruct(*x.elements[:index], b.root.inputs[1], *x.elements[index:])


@rule(any_of("SequenceErase"), numerics=EXACT)
def erase_from_sequence(b: Builder, x: Listed) -> Value:
    """Build a sequence without the element that would be erased."""
    length = len(x.elements)
    require(length > 1, "nothing would be left")
    index = _index(input_at(b.root, 1), -1, length, length)
    return b.SequenceConstruct(*x.elements[:index], *x.elements[index + 1 :])


@rule(any_of("ConcatFromSequence"), numerics=EXACT)
def concat_sequence(b: Builder, x: Listed) -> Value:
    """Join the elements of a sequence built in the graph with a plain Concat."""
    require(x.elements, "the sequence is empty")
    axis, parts = attribute(b.root, "axis"), x.elements
    if attribute(b.root, "new_axis"):
        parts = [b.Unsqueeze(part, axes=[axis]) for part in parts]
    return b.Concat(*parts, axis=axis)


@rule(any_of("SplitToSequence"), numerics=EXACT)
def split_instead_of_sequence(b: Builder, x: Value) -> Value:
    """Cut a tensor into a known number of parts with a plain Split.

    The other rules for sequences then read the parts directly.
    """
    result, axis = b.root.outputs[0], attribute(b.root, "axis")
    plain = not result.is_graph_output() and all(map(_takes_apart, result.consumers()))
    require(plain, "the sequence is needed as a whole")
    split, drops_axis = input_at(b.root, 1), not attribute(b.root, "keepdims")
    # ONNX ignores keepdims beside a length. onnxruntime does not, if that is a scalar.
    require(not drops_axis or rank(split) != 0, "runtimes disagree on whether the axis stays")
    lengths = known(_lengths(x, axis, split), "the number of parts is unknown")
    require(0 < len(lengths) <= _MAX_PARTS, "there are no parts, or very many")
    parts = b.multi("Split", len(lengths), x, split=lengths, axis=axis)
    if drops_axis and split is None:
        parts = [b.Squeeze(part, axes=[axis]) for part in parts]
    return b.SequenceConstruct(*parts)


def _takes_apart(reader: Node) -> bool:
    if reader.op_type == "SequenceAt":
        return Const.of(reader.inputs[1]) is not None
    return reader.op_type in ("ConcatFromSequence", "SequenceLength")


def _lengths(x: Value, axis: int, split: Value | None) -> list[int] | None:
    stated, size = Const.of(split), static_size(x, axis)
    if stated and stated.shape:
        return list(map(int, stated.array))
    each = int(stated.array) if stated else 1
    if size is None or each < 1 or (split is not None and stated is None):
        return None
    return [min(each, size - start) for start in range(0, size, each)[: _MAX_PARTS + 1]]
