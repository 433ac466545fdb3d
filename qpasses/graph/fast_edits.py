"""Edits that cost the same in a graph of any width.

onnx-ir's own visit every graph output to remove a node or replace an output, and every input of a
node to change one. Over thousands of either that is quadratic, so these go behind its interface.
"""

from __future__ import annotations

from collections import defaultdict

import onnx_ir as ir

_POSITIONS = "qpasses.output_positions"


def remove(node: ir.Node) -> None:
    assert node.graph is not None
    node.graph._nodes.remove(node)
    node.graph = None


def set_input(node: ir.Node, position: int, new: ir.Value) -> None:
    inputs = list(node.inputs)
    old, inputs[position] = inputs[position], new
    node._inputs = tuple(inputs)
    new._add_usage(node, position)
    if old is not None and old is not new:
        old._remove_usage(node, position)
        if hasattr(node, "_drop_sharding_for_value"):  # Older onnx-ir has no sharding.
            node._drop_sharding_for_value(old)


def clear_inputs(node: ir.Node) -> None:
    for position, value in enumerate(node.inputs):
        if value is not None:
            value._remove_usage(node, position)
    node._inputs = ()


def replace_output(old: ir.Value, new: ir.Value) -> None:
    """Put `new` in each place that `old` has among its graph's outputs."""
    graph = old.graph
    assert graph is not None
    while old.is_graph_output():
        known = graph.meta.get(_POSITIONS, {}).get(old)
        if not known or known[-1] >= len(graph.outputs) or graph.outputs[known[-1]] is not old:
            graph.meta[_POSITIONS] = _positions(graph)
            continue
        graph.outputs[position := known.pop()] = new
        graph.meta[_POSITIONS][new].append(position)


def _positions(graph: ir.Graph) -> dict[ir.Value, list[int]]:
    positions = defaultdict(list)
    for position, value in enumerate(graph.outputs):
        positions[value].append(position)
    return positions
