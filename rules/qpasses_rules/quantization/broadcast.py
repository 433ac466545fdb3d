"""Lay a scale or zero point against the tensor it describes."""

import numpy as np
from onnx_ir import DataType, Value

from qpasses.graph.quantization import is_single
from qpasses.graph.sizes import dims, rank
from qpasses.rewrite import Builder, Const, QuantParams, known


def broadcast(
    b: Builder, parameter: Value, layout: QuantParams, against: Value, dtype: DataType
) -> Value:
    """The parameter in `dtype`, shaped so that elementwise operators pair it with `against`.

    A constant is reshaped, never expanded.
    """
    if layout.block_size:
        return _repeat_blocks(b, b.cast(parameter, dtype), layout, against)
    shape = [] if is_single(parameter) else [-1] + [1] * _axes_after(layout.axis, against)
    if constant := Const.of(parameter):
        return b.constant(constant.array.reshape(shape), dtype)
    # Cast first: the narrow types have no Reshape kernel.
    widened = b.cast(parameter, dtype)
    return widened if rank(widened) == len(shape) else b.Reshape(widened, shape)


def _axes_after(axis: int, against: Value) -> int:
    return -1 - axis if axis < 0 else known(rank(against), "the rank is unknown") - 1 - axis


def _repeat_blocks(b: Builder, parameter: Value, layout: QuantParams, against: Value) -> Value:
    """Element i reads block i // block_size, which also covers a short last block."""
    shape = dims(against)
    length = shape[layout.axis] if shape else None
    if isinstance(length, int):
        positions = b.Range(np.int64(0), length, 1)
    else:
        positions = b.Range(0, b.Gather(b.Shape(against), layout.axis), 1)
    return b.Gather(parameter, b.Div(positions, layout.block_size), axis=layout.axis)
