"""Arithmetic and logic that do less than they seem to."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.graph.clamps import clamp_bounds
from qpasses.graph.operators import operand
from qpasses.graph.structure import is_read_once
from qpasses.rewrite import EXACT, ROUNDING, Builder, Const, known, require, rule
from qpasses_rules.common.shapes import keeps_shape

_MAX_UNIFORM_ELEMENTS = 1 << 16
_SEES_SIGN_OF_ZERO = ("Div", "Pow", "Reciprocal")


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


def _leaves_shape(b: Builder, x: Value, other: Const) -> bool:
    return not other.shape or keeps_shape(b, x)


@rule(
    lambda op, x, one: op.Mul(x, one),
    lambda op, x, one: op.Div(x, one),
    lambda op, x, one: op.Pow(x, one),
    lambda op, x, one: op.And(x, one),
    numerics=EXACT,
)
def drop_times_one(b: Builder, x: Value, one: Ones) -> Value:
    """Remove a multiplication, division or power by exactly 1, or an And with true."""
    require(_leaves_shape(b, x, one.constant), "the constant may broadcast the operand")
    return x


@rule(
    lambda op, x, zero: op.Add(x, zero),
    lambda op, x, zero: op.Sub(x, zero),
    lambda op, x, zero: op.Or(x, zero),
    lambda op, x, zero: op.Xor(x, zero),
    numerics=EXACT,
)
def drop_plus_zero(b: Builder, x: Value, zero: Zeros) -> Value:
    """Remove an addition or subtraction of 0 that keeps every bit, or an Or with false."""
    require(_leaves_shape(b, x, zero.constant), "the constant may broadcast the operand")
    if zero.constant.dtype.is_floating_point():
        harmless = np.signbit(zero.constant.array) == (b.root.op_type == "Add")
        require(harmless.all(), "it turns -0.0 into 0.0")
    return x


@rule(lambda op, x, zero: op.Add(x, zero), numerics=ROUNDING)
def drop_plus_float_zero(b: Builder, x: Value, zero: Zeros) -> Value:
    """Remove the addition of 0.0, which changes only the sign of a zero."""
    require(_leaves_shape(b, x, zero.constant), "the constant may broadcast the operand")
    readers = {node.op_type for node in b.root.successors()}
    require(readers.isdisjoint(_SEES_SIGN_OF_ZERO), "a reader may divide by the zero")
    return x


@rule(lambda op, choice, yes, no: op.Where(op.Not(choice), yes, no), numerics=EXACT)
def swap_negated_where(b: Builder, choice: Value, yes: Value, no: Value) -> Value:
    """Swap the operands of a Where instead of negating its condition."""
    require(is_read_once(operand(b.root)), "the negation has other readers")
    return b.Where(choice, no, yes)


@rule(
    lambda op, x: op.Clip(
        op.Clip(x, _allow_other_inputs=True, _outputs=["clamped"]), _allow_other_inputs=True
    ),
    lambda op, x: op.Clip(op.Relu(x, _outputs=["clamped"]), _allow_other_inputs=True),
    lambda op, x: op.Relu(op.Clip(x, _allow_other_inputs=True, _outputs=["clamped"])),
    numerics=EXACT,
)
def merge_clips(b: Builder, x: Value, clamped: Node) -> Value:
    """Clamp once where a Clip follows or precedes another Clip or a Relu.

    The bounds of the first are clamped by the second, which is right even if the two ranges do
    not meet.
    """
    require(is_read_once(operand(b.root)), "the first clamp has other readers")
    dtype = known(x.dtype, "the type is unknown")
    # A Clip without a bound stops at the largest finite number.
    first, (low, high) = (
        known(clamp_bounds(node, absent=(dtype.min, dtype.max)), "a bound is not constant")
        for node in (clamped, b.root)
    )
    low, high = (min(max(bound, low), high) for bound in (min(first), first[1]))
    return b.Clip(x, min=low, max=high)


@rule(
    lambda op, x, low, high: op.Min(op.Max(x, low), high),
    lambda op, x, low, high: op.Max(op.Min(x, high), low),
    numerics=ROUNDING,
)
def min_max_to_clip(b: Builder, x: Value, low: Const, high: Const) -> Value:
    """Replace a Max and a Min with scalar constants by a Clip, but for the sign of a zero."""
    require(is_read_once(operand(b.root)), "the first clamp has other readers")
    scalars = low.shape == high.shape == () and x.dtype == DataType.FLOAT
    require(scalars and low.array <= high.array, "the bounds are not an interval of float32")
    return b.Clip(x, min=low.array.item(), max=high.array.item())
