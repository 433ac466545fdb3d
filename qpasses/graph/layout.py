"""The operators that add, drop, merge and reorder axes."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from qpasses.graph.operators import attribute, operand, producer
from qpasses.graph.sizes import dims, rank

RESHAPING = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
"""The same elements in the same order."""

REDUCTIONS = (
    "ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMax", "ReduceMean",
    "ReduceMin", "ReduceProd", "ReduceSum", "ReduceSumSquare",
)  # fmt: skip


def permutation(transpose: ir.Node) -> list[int] | None:
    """None if it is the default, which reverses the axes, and the rank is unknown."""
    if stated := attribute(transpose, "perm"):
        return list(stated)
    count = rank(operand(transpose))
    return None if count is None else list(range(count))[::-1]


def moves_only_ones(transpose: ir.Node) -> bool:
    """Whether a Transpose leaves the elements in their order."""
    before, perm = dims(operand(transpose)), permutation(transpose)
    if before is None or perm is None or len(perm) != len(before):
        return False
    moved = [axis for axis in perm if before[axis] != 1]
    return moved == sorted(moved)


@dataclass(frozen=True, slots=True)
class Reshaped:
    """A value that holds the elements of `source` in their order."""

    value: ir.Value
    source: ir.Value

    @classmethod
    def of(cls, value: ir.Value) -> Reshaped | None:
        node = producer(value, *RESHAPING, "Transpose")
        if node is None or (node.op_type == "Transpose" and not moves_only_ones(node)):
            return None
        return cls(value, operand(node))
