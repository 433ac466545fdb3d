"""If, Loop and Scan. Their subgraphs are inferred first."""

from __future__ import annotations

import onnx_ir as ir

from qpasses.graph.inference.facts import infers
from qpasses.graph.inference.symbols import Symbols
from qpasses.graph.operators import attribute
from qpasses.graph.sizes import dims
from qpasses.ops import Fact


@infers("If")
def if_(node: ir.Node, symbols: Symbols) -> list[Fact]:
    branches = attribute(node, "then_branch").outputs, attribute(node, "else_branch").outputs
    return [_either(*pair) for pair in zip(*branches, strict=True)]


def _either(first: ir.Value, second: ir.Value) -> Fact:
    left, right = dims(first), dims(second)
    if left is None or right is None or len(left) != len(right):
        return Fact(first.type)
    return Fact(first.type, [a if a == b else None for a, b in zip(left, right, strict=True)])


@infers("Loop", "Scan")
def repeated(node: ir.Node, symbols: Symbols) -> list[Fact]:
    results = attribute(node, "body").outputs
    return [Fact(value.type) for value in results[1 if node.op_type == "Loop" else 0 :]]
