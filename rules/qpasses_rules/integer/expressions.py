"""The float expressions before a quantizer that integers can compute in their place."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from onnx_ir import Node, Value

from qpasses.graph.clamps import clamp_bounds
from qpasses.graph.operators import operand, producer
from qpasses.rewrite import Array, Const, Dequantized

MOST_TERMS = 16


class Clamp(NamedTuple):
    low: float = -np.inf
    high: float = np.inf


class Term(NamedTuple):
    factor: Array
    source: Dequantized | Const


@dataclass(frozen=True)
class ClampedCodes:
    """A dequantized tensor behind any number of Relu and Clip nodes."""

    value: Value
    clamp: Clamp
    source: Dequantized

    @classmethod
    def of(cls, value: Value) -> ClampedCodes | None:
        inner, clamp = _unclamped(value)
        source = Dequantized.of(inner)
        return cls(value, clamp, source) if source else None


@dataclass(frozen=True)
class ClampedSum:
    """Dequantized tensors and constants, each times a constant, added up and then clamped."""

    value: Value
    clamp: Clamp
    node: Node
    terms: list[Term]

    @classmethod
    def of(cls, value: Value) -> ClampedSum | None:
        inner, clamp = _unclamped(value)
        node = producer(inner, "Add", "Sub", "Mul", "Div")
        if node is None or (terms := _terms(inner)) is None:
            return None
        has_codes = any(isinstance(term.source, Dequantized) for term in terms)
        return cls(value, clamp, node, terms) if has_codes else None


def _unclamped(value: Value) -> tuple[Value, Clamp]:
    """What a chain of clamps reads, and the one clamp that the chain amounts to."""
    clamp = Clamp()
    while (node := producer(value, "Relu", "Clip")) and (inner := clamp_bounds(node)):
        value, clamp = operand(node), Clamp(*np.clip((min(inner), inner[1]), *clamp))
    return value, clamp


def _terms(total: Value) -> list[Term] | None:
    terms: list[Term] = []
    pending: list[tuple[Array, Value]] = [(np.array(1.0), total)]
    while pending and len(terms) + len(pending) <= MOST_TERMS:
        factor, value = pending.pop()
        if source := Dequantized.of(value) or Const.of(value):
            terms.append(Term(factor, source))
        elif parts := _parts(value):
            pending += [(factor * weight, part) for weight, part in reversed(parts)]
        else:
            return None
    return None if pending else terms


def _parts(value: Value) -> list[tuple[Array | int, Value]]:
    """The value as a weighted sum of its producer's operands, if it is one."""
    if (node := producer(value, "Add", "Sub", "Mul", "Div")) is None:
        return []
    left, right = operand(node, 0), operand(node, 1)
    if node.op_type in ("Add", "Sub"):
        return [(1, left), (1 if node.op_type == "Add" else -1, right)]
    if node.op_type == "Mul" and Const.of(left):
        left, right = right, left
    if (constant := Const.of(right)) is None or not constant.array.all():
        return []
    weight = constant.array.astype(np.float64)
    return [(weight if node.op_type == "Mul" else 1 / weight, left)]
