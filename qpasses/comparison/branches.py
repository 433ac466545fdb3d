"""Replace each If by the branch that a sample takes, to tell apart the layers inside."""

from __future__ import annotations

from onnx import helper

from qpasses.comparison.values import Shelf, Values
from qpasses.execution.program import Node, Program
from qpasses.runtime.client import Runtime
from qpasses.runtime.messages import Sample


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
    own = {name for inner in body.node for name in inner.output if name}
    own.update(tensor.name for tensor in body.initializer)
    others = (other for other in program.graph.node if other.output != node.proto.output)
    taken = {*(name for other in others for name in other.output), *program.constants}
    if not own.isdisjoint({*taken, *(outer for _, outer in renamed)}):
        return None
    copy = program.copy()
    graph = copy.graph
    graph.node.remove(node.proto)
    graph.node.extend(body.node)
    graph.node.extend(helper.make_node("Identity", [inner], [outer]) for inner, outer in renamed)
    graph.initializer.extend(body.initializer)
    return Program.of(copy.model, copy.folder)
