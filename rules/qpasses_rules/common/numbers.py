"""Single numbers within formulas that are written out node by node."""

import numpy as np
from onnx_ir import Value

from qpasses.graph.operators import producer
from qpasses.rewrite import Const

_TOLERANCE = 1e-6


def number(value: Value | None) -> float | None:
    """The value of a scalar constant, or of a vector of one."""
    constant = Const.of(value)
    return float(constant.array.item()) if constant and constant.shape in ((), (1,)) else None


def is_number(value: Value | None, expected: float) -> bool:
    """Whether it is that number, as nearly as its type and seven digits can say it."""
    constant, found = Const.of(value), number(value)
    if constant is None or found is None:
        return False
    if constant.dtype.is_floating_point():
        expected = float(np.asarray(expected, constant.dtype.numpy()))
    return abs(found - expected) <= abs(expected) * _TOLERANCE


def number_and_other(value: Value | None, op_type: str) -> tuple[float | None, Value | None]:
    """The operands of the Add or Mul that computes the value, if one of them is a number."""
    node = producer(value, op_type)
    for constant, other in (node.inputs, node.inputs[::-1]) if node else ():
        if (found := number(constant)) is not None:
            return found, other
    return None, None


def without(value: Value | None, op_type: str, expected: float) -> Value | None:
    """`x`, if the value is `x + expected` or `x * expected`. A Div counts as a Mul."""
    if op_type == "Mul" and (quotient := producer(value, "Div")):
        return quotient.inputs[0] if is_number(quotient.inputs[1], 1 / expected) else None
    node = producer(value, op_type)
    pairs = (node.inputs, node.inputs[::-1]) if node else ()
    return next((other for constant, other in pairs if is_number(constant, expected)), None)
