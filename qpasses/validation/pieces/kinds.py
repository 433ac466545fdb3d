"""Pieces repeat from layer to layer, so the boundaries of one stand for those of its kind."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from onnx import TensorProto

from qpasses.runtime.program import Node, Program, once_per_node
from qpasses.runtime.tensors import load
from qpasses.samples.roles import marks_of
from qpasses.validation.alignment.numbering import operation
from qpasses.validation.alignment.pairs import Alignment, Piece
from qpasses.validation.alignment.structure import MEASURES

_COUNTS = (TensorProto.INT32, TensorProto.INT64)
_MAX_SETTING = 8
"""A constant with more elements is a weight, or a table."""
_MAX_ANCESTORS = 64
"""Masks and positions are made by fewer nodes."""


def first_of_each_kind(alignment: Alignment) -> list[Piece]:
    """Pick the earliest of the pieces that have the same operators, integers and thresholds."""
    kinds: dict[object, Piece] = {}
    for piece in (piece for piece in alignment.pieces if piece.inputs and not piece.statement):
        own = [_kind_of(*pair) for pair in both_sides(piece, alignment)]
        marks = {repr(mark) for pair in surroundings(piece, alignment) for mark in marks_of(*pair)}
        has_bodies = any(node.bodies for node in piece.nodes)
        kinds.setdefault(piece if has_bodies else (*own, frozenset(marks)), piece)
    return list(kinds.values())


def both_sides(piece: Piece, alignment: Alignment) -> Iterator[tuple[Node, Program]]:
    """Give the nodes of the piece and those that it replaced, with all in their subgraphs."""
    yield from within(piece.nodes, alignment.sides.candidate)
    yield from within(alignment.region(piece), alignment.sides.original)


def surroundings(piece: Piece, alignment: Alignment) -> Iterator[tuple[Node, Program]]:
    """Give both sides of the piece, and the original's nodes before it, as far as a layer."""
    yield from both_sides(piece, alignment)
    original = alignment.sides.original
    pending = [alignment.matches[name].name for name in piece.inputs]
    pending += original.leaves(alignment.region(piece))
    seen: set[Node] = set()
    for name in pending:
        node = original.producers.get(name)
        if node is None or node in seen or node.is_layer or node.op in MEASURES:
            continue
        if len(seen) < _MAX_ANCESTORS and name not in original.static:
            seen.add(node)
            pending += node.reads
            yield from within([node], original)


def within(nodes: Iterable[Node], program: Program) -> Iterator[tuple[Node, Program]]:
    for node in nodes:
        yield node, program
        for body in (program.body(node, name) for name in node.bodies):
            yield from within(body.nodes, body)


@once_per_node
def integers_of(node: Node, program: Program) -> list[int]:
    """List the sizes and counts that the node reads from small constants."""
    found = []
    for name in node.reads:
        tensor = program.constants.get(name)
        if tensor and tensor.data_type in _COUNTS and math.prod(tensor.dims) <= _MAX_SETTING:
            found += load(tensor, program.folder).ravel().tolist()
    return found


@once_per_node
def _kind_of(node: Node, program: Program) -> object:
    return operation(node, program, bodies=False), *integers_of(node, program)
