"""Lay a scale or zero point against the tensor it describes."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType, Value

from qpasses.graph.quantization import is_single
from qpasses.graph.sizes import Dims, dims, rank
from qpasses.rewrite import Builder, Const, QuantParams

INT64 = DataType.INT64


def broadcast(
    b: Builder, parameter: Value, layout: QuantParams, against: Value, dtype: DataType
) -> Value:
    """The parameter in `dtype`, shaped so that elementwise operators pair it with `against`.

    A constant is reshaped, never expanded.
    """
    if layout.block_size:
        return _repeat_blocks(b, b.cast(parameter, dtype), layout, against)
    if is_single(parameter) or rank(against) == 0:
        return reshaped(b, parameter, [], dtype)
    if layout.axis < 0:
        return reshaped(b, parameter, [-1] + [1] * (-1 - layout.axis), dtype)
    if (axes := rank(against)) is not None:
        return reshaped(b, parameter, [-1] + [1] * (axes - 1 - layout.axis), dtype)
    # The parameter may yet turn out to be a single number, and the axis out of range.
    count = b.Shape(b.Shape(against))
    axes_after = b.Mul(b.Sub(count, layout.axis + 1), b.cast(b.Greater(count, layout.axis), INT64))
    ones = b.ConstantOfShape(axes_after, value=ir.tensor([1], INT64))
    shape = b.Slice(b.Concat([-1], ones, axis=0), [0], count)
    return b.Reshape(b.cast(parameter, dtype), shape)


def reshaped(
    b: Builder, parameter: Value, shape: Sequence[int], dtype: DataType | None = None
) -> Value:
    """The parameter in another shape, and type if one is given. A constant stays a constant."""
    if dims(parameter) == tuple(shape) and dtype in (None, parameter.dtype):
        return parameter
    if constant := Const.of(parameter):
        return b.constant(constant.array.reshape(shape), dtype)
    # Cast first: the narrow types have no Reshape kernel.
    converted = b.cast(parameter, dtype) if dtype else parameter
    is_shaped = rank(converted) == len(shape) <= 1
    return converted if is_shaped else b.Reshape(converted, list(shape))


def whole_blocks(shape: Dims | None, layout: QuantParams) -> tuple[list[int], list[int]] | None:
    """Shapes for a blocked tensor and its parameters under which they broadcast as they are.

    Each block gets an axis of its own, which takes a static shape and no short last block.
    """
    sizes = [size for size in shape or () if isinstance(size, int) and size]
    if not layout.block_size or not shape or len(sizes) < len(shape):
        return None
    axis = layout.axis % len(sizes)
    count, rest = divmod(sizes[axis], layout.block_size)
    before, after = [*sizes[:axis], count], sizes[axis + 1 :]
    return None if rest else ([*before, layout.block_size, *after], [*before, 1, *after])


def _repeat_blocks(b: Builder, parameter: Value, layout: QuantParams, against: Value) -> Value:
    """Element i reads block i // block_size, which also covers a short last block."""
    shape = dims(against)
    length = shape[layout.axis] if shape else None
    if isinstance(length, int):
        blocks = b.constant(np.arange(length) // layout.block_size, DataType.INT32)
    else:
        positions = b.Range(0, b.Gather(b.Shape(against), layout.axis), 1)
        blocks = b.Div(positions, layout.block_size)
    return b.Gather(parameter, blocks, axis=layout.axis)
