"""Single numbers within formulas that are written out node by node."""

from collections.abc import Sequence
from math import isclose

import numpy as np
from onnx_ir import Value

from qpasses.graph.operators import producer
from qpasses.graph.quantization import is_single
from qpasses.rewrite import Const

_TOLERANCE = 1e-6


def number(value: Value | None) -> float | None:
    """The value of a scalar constant, or of a vector of one."""
    constant = Const.of(value)
    return float(constant.array.item()) if constant and is_single(value) else None


def is_number(value: Value | None, expected: float) -> bool:
    """Whether it is that number, as nearly as its type and seven digits can say it.

    A whole number must be exact: a power of 2.000001 has no value below 0.
    """
    constant, found = Const.of(value), number(value)
    if constant is None or found is None or float(expected).is_integer():
        return found == expected
    if constant.dtype.is_floating_point():
        expected = float(np.asarray(expected, constant.dtype.numpy()))
    return isclose(found, expected, rel_tol=_TOLERANCE)


def number_and_other(value: Value | None, op_type: str) -> tuple[float | None, Value | None]:
    """The operands of the Add or Mul that computes the value, if one of them is a number."""
    for constant, other in either_order(value, op_type):
        if (found := number(constant)) is not None:
            return found, other
    return None, None


def without(value: Value | None, op_type: str, expected: float) -> Value | None:
    """`x`, if the value is `x + expected` or `x * expected`. A Div counts as a Mul."""
    if op_type == "Mul" and (quotient := producer(value, "Div")):
        return quotient.inputs[0] if is_number(quotient.inputs[1], 1 / expected) else None
    pairs = either_order(value, op_type)
    return next((other for constant, other in pairs if is_number(constant, expected)), None)


def either_order(value: Value | None, op_type: str) -> list[Sequence[Value | None]]:
    """The operands of the Add or Mul that computes the value, both ways round."""
    node = producer(value, op_type)
    return [node.inputs, node.inputs[::-1]] if node else []
