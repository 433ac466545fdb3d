"""Replace each If by the branch that a sample takes, to tell apart the layers inside."""

from __future__ import annotations

from collections.abc import Iterator

from onnx import GraphProto, helper

from qpasses.runtime.client import Runtime
from qpasses.runtime.messages import Sample
from qpasses.runtime.program import Node, Program, bodies_of
from qpasses.validation.alignment.values import Shelf, Values


def along_taken_branches(
    program: Program, sample: Sample, runtime: Runtime, shelf: Shelf
) -> Values:
    """Give the values of the program, with as few Ifs left in it as names allow."""
    while True:
        values = Values(program, sample, runtime, shelf)
        for node in (node for node in program.nodes if node.op == "If"):
            branch = "then_branch" if values[node.inputs[0]].item() else "else_branch"
            if inlined := _inlined(program, node, branch):
                program = inlined
                break
        else:
            return values


def _inlined(program: Program, node: Node, branch: str) -> Program | None:
    """Give a copy with the branch in the node's place; None if a name in it is taken outside."""
    body = node.bodies[branch]
    pairs = zip(body.output, node.proto.output, strict=True)
    renamed = [(inner.name, outer) for inner, outer in pairs if outer and inner.name != outer]
    copy = program.copy()
    graph = copy.graph
    graph.node.remove(node.proto)
    if not {*_defined(body)}.isdisjoint([*_defined(graph), *(outer for _, outer in renamed)]):
        return None
    graph.node.extend(body.node)
    graph.node.extend(helper.make_node("Identity", [inner], [outer]) for inner, outer in renamed)
    graph.initializer.extend(body.initializer)
    return Program.of(copy.model, copy.folder)


def _defined(graph: GraphProto) -> Iterator[str]:
    """Name the values of a graph and of its subgraphs."""
    yield from (declared.name for declared in graph.input)
    yield from (tensor.name for tensor in graph.initializer)
    for node in graph.node:
        yield from filter(None, node.output)
        for body in bodies_of(node).values():
            yield from _defined(body)
