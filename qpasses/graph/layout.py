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
    """Give a Transpose's `perm`, or its default; None if the rank is unknown or disagrees."""
    count = rank(operand(transpose))
    if stated := attribute(transpose, "perm"):
        return list(stated) if count in (None, len(stated)) else None
    return None if count is None else list(range(count))[::-1]


def moves_only_ones(transpose: ir.Node) -> bool:
    """Say whether a Transpose leaves the elements in their order."""
    before, perm = dims(operand(transpose)), permutation(transpose)
    if before is None or perm is None:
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
