"""Which values depend on the elements of which. To read a shape is not to depend on them."""

from collections.abc import Iterable

from onnx_ir import Graph, Node, Value

from qpasses.graph.operators import operator
from qpasses.graph.structure import subgraphs


def readers(value: Value) -> list[Node]:
    """List the nodes that read a value's elements, and not just its shape."""
    return [node for node in value.consumers() if operator(node) != "Shape"]


def downstream(graph: Graph, values: Iterable[Value]) -> set[Value]:
    """Collect the values that depend on the elements of these."""
    found = set(values)
    for node in graph:
        if subgraphs(node) or (operator(node) != "Shape" and not found.isdisjoint(node.inputs)):
            found.update(node.outputs)
    return found


def upstream(value: Value) -> set[Value]:
    """Collect the values on whose elements this one depends."""
    found, pending = {value}, [value]
    while pending:
        if (node := pending.pop().producer()) and operator(node) != "Shape":
            pending += (fresh := set(filter(None, node.inputs)) - found)
            found |= fresh
    return found
