"""The arithmetic that computes shapes at run time, done once or not at all."""

from collections.abc import Hashable
from functools import partial
from itertools import groupby

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.graph.contents import TRACKED_TYPES, contents
from qpasses.graph.sizes import Dim, Dims, dims, static_dims
from qpasses.graph.structure import is_read_once
from qpasses.rewrite import EXACT, Builder, Editor, graph_pass


@graph_pass(numerics=EXACT)
def fold_known_sizes(editor: Editor) -> None:
    """Replace shape arithmetic by a constant where it reads only static dimensions."""
    for node in reversed(editor.nodes()):
        elements = _elements(node)
        if elements is not None and all(isinstance(size, int) for size in elements):
            editor.rewrite(node, partial(_constant, elements))


@graph_pass(numerics=EXACT)
def share_shape_arithmetic(editor: Editor) -> None:
    """Compute each dynamic size, and each list of them, once.

    Values with the same symbolic contents are equal on every run, whichever tensor they were
    read from, so the first serves for all. A list that took several steps to shuffle into
    order becomes one Concat of sizes already at hand.
    """
    first_seen: dict[Hashable, Value] = {}
    for node in editor.nodes():
        elements = _elements(node)
        if elements is None or all(isinstance(size, int) for size in elements):
            continue
        value = node.outputs[0]
        key = node.graph, value.dtype, dims(value), elements
        first = first_seen.get(key)
        if first is None or first.graph is None:
            first_seen[key] = _rebuilt(editor, node, elements, first_seen)
        elif not value.is_graph_output() and not editor.is_kept(node):
            editor.forward(value, first)


def _elements(node: Node) -> Dims | None:
    """Give the contents of the node's only result."""
    if node.graph is None or len(node.outputs) != 1 or node.outputs[0].dtype not in TRACKED_TYPES:
        return None
    elements = contents(node.outputs[0])
    return None if elements is None or static_dims(node.outputs[0]) is None else elements


def _constant(elements: Dims, b: Builder) -> Value:
    result = b.root.outputs[0]
    return b.constant(np.reshape(np.array(elements), static_dims(result) or ()), result.dtype)


def _rebuilt(editor: Editor, node: Node, elements: Dims, at_hand: dict[Hashable, Value]) -> Value:
    """Give the node's result, or a Concat in its place if that frees the node before it."""
    value = node.outputs[0]
    if node.op_type == "Concat" or value.dtype != DataType.INT64 or dims(value) != (len(elements),):
        return value
    if len(elements) < 2 or not any(map(_serves_one_reader, node.inputs)):
        return value
    pieces: list[Value | list[Dim]] = []
    for is_number, run in groupby(elements, lambda size: isinstance(size, int)):
        if is_number:
            pieces.append(list(run))
            continue
        for size in run:
            piece = at_hand.get((node.graph, value.dtype, (1,), (size,)))
            if piece is None or piece.graph is None:
                return value
            pieces.append(piece)
    built: list[Value] = []

    def join(b: Builder) -> Value:
        built.append(b.Concat(*pieces, axis=0))
        return built[0]

    return built[0] if editor.rewrite(node, join) else value


def _serves_one_reader(value: Value | None) -> bool:
    return value is not None and value.producer() is not None and is_read_once(value)
