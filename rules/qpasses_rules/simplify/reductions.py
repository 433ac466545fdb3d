"""Reductions of single elements, and changes of shape that a reduction can make itself."""

from dataclasses import dataclass
from typing import Self

from onnx_ir import Node, Value

from qpasses.graph.layout import REDUCTIONS, RESHAPING
from qpasses.graph.operators import attribute, producer
from qpasses.graph.structure import is_read_once
from qpasses.rewrite import EXACT, ROUNDING, Builder, any_of, require, rule
from qpasses_rules.common.shapes import keeps_shape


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
    require(keeps_shape(b, result), "other axes are added or dropped")
    return result


@rule(any_of("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum"), numerics=ROUNDING)
def drop_reduction(b: Builder, x: Value) -> Value:
    """Remove a sum, mean, product or extreme of single elements, but for the sign of a zero."""
    require(keeps_shape(b, x), "the shape may change")
    return x
