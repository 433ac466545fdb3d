"""Recognise a GELU that is written out as arithmetic."""

from dataclasses import dataclass
from math import pi, sqrt
from typing import Self

from onnx_ir import DataType, Value

from qpasses.graph.operators import operand, producer
from qpasses.graph.sizes import dims
from qpasses.graph.structure import is_read_once
from qpasses.rewrite import Builder, Const, require
from qpasses_rules.common.numbers import either_order, is_number, without
from qpasses_rules.common.shapes import keeps_shape

_CUBIC = 0.044715


@dataclass(frozen=True)
class Gate:
    """`1 + erf(x / sqrt(2))`, or its approximation by tanh: twice what GELU multiplies x by."""

    value: Value
    x: Value
    approximate: str
    """As the attribute of Gelu has it."""

    @classmethod
    def of(cls, value: Value) -> Self | None:
        sum_ = producer(value, "Add")
        if sum_ is None or not is_read_once(value):
            return None
        if not any(producer(term, "Erf", "Tanh") for term in sum_.inputs):
            return None
        if (curve := producer(without(value, "Add", 1), "Erf", "Tanh")) is None:
            return None
        if curve.op_type == "Erf":
            x = without(operand(curve), "Mul", sqrt(0.5))
        else:
            x = _cubic_base(without(operand(curve), "Mul", sqrt(2 / pi)))
        return None if x is None else cls(value, x, "none" if curve.op_type == "Erf" else "tanh")


def _cubic_base(value: Value | None) -> Value | None:
    """`x`, if the value is `x + 0.044715 * x ** 3`."""
    for x, term in either_order(value, "Add"):
        if _factors(without(term, "Mul", _CUBIC), x) == 3:
            return x
    return None


def _factors(value: Value | None, x: Value | None, depth: int = 2) -> int:
    """How many times `x` is multiplied together to give the value, up to 4; 0 if it is not."""
    if power := producer(value, "Pow"):
        return 3 if power.inputs[0] is x and is_number(power.inputs[1], 3) else 0
    if value is x or not depth or (product := producer(value, "Mul")) is None:
        return int(value is x)
    counts = [_factors(one, x, depth - 1) for one in product.inputs]
    return sum(counts) if all(counts) else 0


GELU_PATTERNS = (
    lambda op, x, gate, half: op.Mul(op.Mul(x, gate), half),
    lambda op, x, gate, half: op.Mul(op.Mul(x, half), gate),
    lambda op, x, gate, half: op.Mul(op.Mul(gate, half), x),
)
"""For a rule with the parameters of `require_gelu`."""


def require_gelu(b: Builder, x: Value, gate: Gate, half: Const) -> None:
    """Decline unless a match of `GELU_PATTERNS` is GELU of `x`."""
    require(gate.x is x and is_number(half.value, 0.5), "it is not x times half of its gate")
    require(x.dtype in (DataType.FLOAT, DataType.FLOAT16), "runtimes have no kernel for the type")
    fits = not half.shape if dims(x) is None else keeps_shape(b, x)
    require(fits, "the constant may broadcast the operand")
