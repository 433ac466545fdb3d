"""Scales and zero points as operands of new nodes. What is constant stays constant."""

from collections.abc import Callable

import numpy as np
from onnx_ir import DataType, Value

from qpasses.graph.sizes import Dims, dims
from qpasses.rewrite import Builder, Const, known
from qpasses_rules.qdq.broadcast import reshaped


def shape_of(parameter: Value) -> Dims:
    return known(dims(parameter), "the shape of a scale or zero point is unknown")


def scalar(b: Builder, parameter: Value) -> Value:
    return reshaped(b, parameter, [])


def optional(
    b: Builder, convert: Callable[[Builder, Value], Value], value: Value | None
) -> Value | None:
    return None if value is None else convert(b, value)


def times(b: Builder, left: Value, right: Value) -> Value:
    """The float32 product of two scales, as a constant if both are."""
    return _combined(b, "Mul", np.multiply, left, right)


def over(b: Builder, left: Value, right: Value) -> Value:
    """The float32 quotient of two scales, as a constant if both are."""
    return _combined(b, "Div", np.divide, left, right)


def _combined(b: Builder, op_type: str, fold: np.ufunc, left: Value, right: Value) -> Value:
    first, second = Const.of(left), Const.of(right)
    if first is None or second is None:
        return b.op(op_type, b.cast(left, DataType.FLOAT), b.cast(right, DataType.FLOAT))
    with np.errstate(all="ignore"):
        return b.constant(fold(first.array, second.array, dtype=np.float32))
