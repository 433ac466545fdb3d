"""Reductions followed by a change of shape that they can make themselves."""

from dataclasses import dataclass
from typing import Self

from onnx_ir import Node, Value

from qpasses.graph.layout import REDUCTIONS, RESHAPING
from qpasses.graph.operators import attribute, producer
from qpasses.graph.sizes import dims
from qpasses.graph.structure import is_read_once
from qpasses.rewrite import EXACT, Builder, any_of, require, rule


@dataclass(frozen=True)
class Reduced:
    """The result of a reduction, with one reader."""

    value: Value
    node: Node

    @classmethod
    def of(cls, value: Value) -> Self | None:
        node = producer(value, *REDUCTIONS, "ArgMax", "ArgMin")
        return cls(value, node) if node and is_read_once(value) else None


@rule(any_of(*RESHAPING), numerics=EXACT)
def reshape_into_reduction(b: Builder, x: Reduced) -> Value:
    """Let a reduction keep or drop its axes, instead of an Unsqueeze or Squeeze after it."""
    result = b.like(x.node, *x.node.inputs, keepdims=1 - attribute(x.node, "keepdims"))
    wanted = dims(b.root.outputs[0])
    require(wanted is not None and dims(result) == wanted, "other axes are added or dropped")
    return result
