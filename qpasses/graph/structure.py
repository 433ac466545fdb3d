"""How nodes, values and subgraphs hang together."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx_ir as ir

_GRAPH, _GRAPHS = ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    found: list[ir.Graph] = []
    for stated in node.attributes.data.values():
        if (kind := stated.type) is _GRAPH and not stated.is_ref():
            found.append(stated.value)
        elif kind is _GRAPHS and not stated.is_ref():
            found.extend(stated.value)
    return found


def walk(nodes: Iterable[ir.Node]) -> Iterator[ir.Node]:
    """Yield every node in an order that could run: a subgraph's nodes before their owner."""
    for node in nodes:
        if node.attributes.data:
            for subgraph in subgraphs(node):
                yield from walk(subgraph)
        yield node


def graphs(graph: ir.Graph) -> Iterator[ir.Graph]:
    """Yield the graph and all those nested in it, outermost first."""
    yield graph
    for node in graph:
        if node.attributes.data:
            for subgraph in subgraphs(node):
                yield from graphs(subgraph)


def defined_in(graph: ir.Graph) -> list[ir.Value]:
    """Give the graph's inputs, constants and results, without those of its subgraphs."""
    computed = (value for node in graph for value in node.outputs)
    return [*graph.inputs, *graph.initializers.values(), *computed]


def use_count(value: ir.Value) -> int:
    """Count the node inputs and graph outputs that read the value."""
    # Value.uses() copies its table, which is quadratic over a value with many users.
    return len(value._uses) + value.is_graph_output()


def sole_user(value: ir.Value) -> ir.Node | None:
    """Give the only reader of the value, if it has one and is not a graph output."""
    if use_count(value) != 1 or value.is_graph_output():
        return None
    return value.consumers()[0]


def is_read_once(value: ir.Value) -> bool:
    """Say whether one node reads the value, in its own graph and so not on every trip."""
    reader = sole_user(value)
    return reader is not None and reader.graph is value.graph
