"""Arithmetic and logic that do less than they seem to."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
from onnx_ir import Value

from qpasses.graph.elementwise import COMPARISONS
from qpasses.graph.layout import REDUCTIONS
from qpasses.graph.operators import operand
from qpasses.graph.structure import is_read_once
from qpasses.rewrite import EXACT, ROUNDING, Builder, Const, require, rule
from qpasses_rules.common.shapes import keeps_shape

_MAX_UNIFORM_ELEMENTS = 1 << 16
_DIVISORS = {"Div": 1, "Pow": 0, "Reciprocal": 0}
"""The input whose sign decides the result, even if it is 0."""
_LOSE_SIGN_OF_ZERO = frozenset({
    *COMPARISONS, *REDUCTIONS, "Add", "Conv", "ConvTranspose", "DynamicQuantizeLinear", "Exp",
    "Gemm", "MatMul", "QuantizeLinear", "Shape", "Sigmoid", "Softmax", "Sub",
})  # fmt: skip


@dataclass(frozen=True)
class _Uniform:
    """A constant with one number throughout. A large one is not read to find out."""

    number: ClassVar[float]
    constant: Const

    @classmethod
    def of(cls, value: Value) -> Self | None:
        constant = Const.of(value)
        if constant is None or not 0 < constant.size <= _MAX_UNIFORM_ELEMENTS:
            return None
        array = constant.array
        return cls(constant) if array.flat[0] == cls.number == array.min() == array.max() else None


class Zeros(_Uniform):
    number = 0


class Ones(_Uniform):
    number = 1


def _unchanged(b: Builder, x: Value, neutral: Const) -> Value:
    require(not neutral.shape or keeps_shape(b, x), "the constant may broadcast the operand")
    return x


@rule(
    lambda op, x, one: op.Mul(x, one),
    lambda op, x, one: op.Div(x, one),
    lambda op, x, one: op.Pow(x, one),
    lambda op, x, one: op.And(x, one),
    numerics=EXACT,
)
def drop_times_one(b: Builder, x: Value, one: Ones) -> Value:
    """Remove a multiplication, division or power by exactly 1, or an And with true."""
    return _unchanged(b, x, one.constant)


@rule(
    lambda op, x, zero: op.Add(x, zero),
    lambda op, x, zero: op.Sub(x, zero),
    lambda op, x, zero: op.Or(x, zero),
    lambda op, x, zero: op.Xor(x, zero),
    numerics=EXACT,
)
def drop_plus_zero(b: Builder, x: Value, zero: Zeros) -> Value:
    """Remove an addition or subtraction of 0 that keeps every bit, or an Or with false."""
    if zero.constant.dtype.is_floating_point():
        harmless = np.signbit(zero.constant.array) == (b.root.op_type == "Add")
        require(harmless.all(), "it turns -0.0 into 0.0")
    return _unchanged(b, x, zero.constant)


@rule(lambda op, x, zero: op.Add(x, zero), numerics=ROUNDING)
def drop_plus_float_zero(b: Builder, x: Value, zero: Zeros) -> Value:
    """Remove the addition of 0.0, which changes only the sign of a zero."""
    require(not _may_divide_by(b.root.outputs[0]), "a reader may divide by the zero")
    return _unchanged(b, x, zero.constant)


def _may_divide_by(zero: Value) -> bool:
    """Say whether a zero could keep its sign all the way to a division."""
    pending, seen = [zero], set()
    while pending:
        for reader, position in pending.pop().uses():
            if _DIVISORS.get(reader.op_type) == position:
                return True
            if reader not in seen and reader.op_type not in _LOSE_SIGN_OF_ZERO:
                seen.add(reader)
                pending += reader.outputs
    return False


@rule(lambda op, choice, yes, no: op.Where(op.Not(choice), yes, no), numerics=EXACT)
def swap_negated_where(b: Builder, choice: Value, yes: Value, no: Value) -> Value:
    """Swap the operands of a Where instead of negating its condition."""
    require(is_read_once(operand(b.root)), "the negation has other readers")
    return b.Where(choice, no, yes)
