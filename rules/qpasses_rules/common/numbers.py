"""Single numbers within formulas that are written out node by node."""

from collections.abc import Iterable
from math import isclose, prod

import numpy as np
from onnx_ir import Node, Value

from qpasses.graph.operators import operand
from qpasses.graph.quantization import is_single
from qpasses.graph.structure import is_read_once
from qpasses.rewrite import Const, Pattern, SubPattern, either, skipping, where

_TOLERANCE = 1e-6


def number(value: Value | None) -> float | None:
    """Give the value of a scalar constant, or of a vector of one."""
    constant = Const.of(value)
    return float(constant.array.item()) if constant and is_single(value) else None


def is_number(value: Value | None, expected: float) -> bool:
    """Say whether it is that number, as nearly as its type and seven digits can tell.

    A whole number must be exact: a power of 2.000001 has no value below 0.
    """
    constant, found = Const.of(value), number(value)
    if constant is None or found is None or float(expected).is_integer():
        return found == expected
    if constant.dtype.is_floating_point():
        expected = float(np.asarray(expected, constant.dtype.numpy()))
    return isclose(found, expected, rel_tol=_TOLERANCE)


def scalar(expected: float | None = None, name: str | None = None) -> Pattern:
    """Match a constant that is this number, or any single number."""
    if expected is None:
        return where(lambda value: number(value) is not None, name=name)
    return where(lambda value: is_number(value, expected), name=name)


def times(x: Pattern, factor: float) -> Pattern:
    """Match `x * factor`, written with a Mul or a Div."""
    return either(x * scalar(factor), x / scalar(1 / factor))


def once(pattern: Pattern, name: str | None = None) -> Pattern:
    """Match a value that nothing else reads, so that a fusion does away with it."""
    return where(is_read_once, pattern, name)


def scaled(x: Pattern) -> Pattern:
    """Match `x` times any numbers, or none."""
    return skipping(lambda inner: once(either(inner * scalar(), inner / where(number))), x)


def factor_of(nodes: Iterable[Node]) -> float:
    """Multiply the numbers that `scaled` matched among these nodes."""
    return prod((_factor(node) for node in nodes if node.op_type in ("Mul", "Div")), start=1.0)


class Scaled(SubPattern):
    """`x` times any numbers, or none."""

    x: Value

    @staticmethod
    def pattern(op: Pattern, x: Pattern) -> Pattern:
        return scaled(x)

    @property
    def factor(self) -> float:
        return factor_of(self.nodes)


def _factor(node: Node) -> float:
    last = number(operand(node, 1))
    if node.op_type == "Div":
        return 1 / (last or 1)
    return (number(operand(node)) or 0) if last is None else last
