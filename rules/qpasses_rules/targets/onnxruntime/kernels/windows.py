"""A convolution as an integer matmul, whose rows are its windows."""

from dataclasses import dataclass
from functools import reduce
from math import prod
from typing import Self

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import attribute, operand
from qpasses.graph.quantization import flipped
from qpasses.graph.sizes import dims, static_dims
from qpasses.rewrite import Array, Builder, Const, known, require
from qpasses_rules.targets.onnxruntime.channels import ScaleProduct
from qpasses_rules.targets.onnxruntime.kernels.projections import MATMUL_TO_FLOAT

WIDE = 32
"""With fewer channels than this, moving the data costs more than the matmul saves."""

_INDEX = DataType.INT32


def is_dense(conv: Node) -> bool:
    shape = static_dims(operand(conv, 1))
    return attribute(conv, "group") == 1 and shape is not None and min(shape[:2]) >= WIDE


def conv_as_matmul(
    b: Builder, conv: Node, x: Value, w: Const, zx: Value | None, zw: Const | None,
    scale: ScaleProduct,
) -> Value:  # fmt: skip
    """The scaled sums of a convolution with the attributes of `conv`, without its bias."""
    filters, channels, *kernel = w.shape
    require(is_dense(conv), "the convolution has groups or few channels")
    require(x.dtype == DataType.UINT8, "the input is not uint8")
    windows = known(_Windows.of(conv, tuple(kernel)), "the padding depends on the input's size")
    spatial = range(2, len(w.shape))
    rows = windows.rows(b, b.Transpose(x, perm=[0, *spatial, 1]), channels, fill=zx)
    matrix = _unsigned(w.array).transpose(*spatial, 1, 0).reshape(-1, filters)
    zero = _unsigned(zw.array if zw else np.zeros((), w.dtype.numpy()))
    y = b.op(MATMUL_TO_FLOAT, rows, matrix, scale.activation, scale.weight_operand(b), zx, zero)
    return b.Transpose(y, perm=[0, spatial[-1], *range(1, spatial[-1])])


def _unsigned(codes: Array) -> Array:
    return flipped(codes) if codes.dtype == np.int8 else codes


@dataclass(frozen=True)
class _Windows:
    """Which positions each output of a convolution reads."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...]

    @classmethod
    def of(cls, conv: Node, kernel: tuple[int, ...]) -> Self | None:
        """None if the padding depends on the input's size."""
        ones = (1,) * len(kernel)
        strides, dilations = attribute(conv, "strides", ones), attribute(conv, "dilations", ones)
        pads = attribute(conv, "pads", (0, 0) * len(kernel))
        if (mode := attribute(conv, "auto_pad")).startswith("SAME"):
            if kernel != ones and {*strides, *dilations} != {1}:
                return None
            less, more = [(taps - 1) // 2 for taps in kernel], [taps // 2 for taps in kernel]
            pads = less + more if mode == "SAME_UPPER" else more + less
        return cls(kernel, tuple(strides), tuple(dilations), tuple(pads))

    def rows(self, b: Builder, x: Value, channels: int, fill: Value | None) -> Value:
        """From `[batch, *input, channels]` to `[batch, *output, taps * channels]`.

        One Gather copies all the channels of a position at a time. Its indices depend on sizes
        alone, so the runtime folds them at load where those are fixed.
        """
        axes = len(self.kernel)
        if any(self.pads):
            pads = [0, *self.pads[:axes], 0, 0, *self.pads[axes:], 0]
            x = b.Pad(x, pads=pads, constant_value=fill)
        if {*self.kernel, *self.strides} == {1}:
            return x
        sizes = [_size(b, x, axis + 1) for axis in range(axes)]
        taps = b.Gather(_flattened(b, x, sizes, channels), self._positions(b, sizes), axis=1)
        return b.Reshape(taps, [0] * (axes + 1) + [prod(self.kernel) * channels])

    def _positions(self, b: Builder, sizes: list[Value]) -> Value:
        """The flat position of every tap of every window, as `[*output, taps]`."""
        starts, offsets = [], []
        for size, taps, stride, dilation in zip(
            sizes, self.kernel, self.strides, self.dilations, strict=True
        ):
            starts.append(b.Range(0, b.Sub(size, (taps - 1) * dilation), stride))
            offsets.append(b.constant(np.arange(taps) * dilation, _INDEX))
        column = b.Reshape(_flat_grid(b, offsets, sizes), [-1] + [1] * len(sizes))
        # Broadcasting is slow when the last axis is short, so the taps move there afterwards.
        positions = b.Add(column, _flat_grid(b, starts, sizes))
        return b.Transpose(positions, perm=[*range(1, len(sizes) + 1), 0])


def _flattened(b: Builder, x: Value, sizes: list[Value], channels: int) -> Value:
    """`x` with one spatial axis.

    A size of -1 fails on an empty batch, and onnxruntime would turn a Concat of sizes into that.
    """
    if len(sizes) == 1:
        return x
    area = b.cast(reduce(b.Mul, sizes), DataType.INT64)
    return b.Reshape(x, b.Add(b.Mul(area, [0, 1, 0]), [0, 0, channels]))


def _flat_grid(b: Builder, coordinates: list[Value], sizes: list[Value]) -> Value:
    """The flat position of every combination of one coordinate on each axis."""
    grid = coordinates[0]
    for along, size in zip(coordinates[1:], sizes[1:], strict=True):
        grid = b.Add(b.Unsqueeze(b.Mul(grid, size), axes=[-1]), along)
    return grid


def _size(b: Builder, x: Value, axis: int) -> Value:
    shape = dims(x)
    if shape is not None and isinstance(shape[axis], int):
        return b.constant(shape[axis], _INDEX)
    return b.cast(b.Gather(b.Shape(x), axis), _INDEX)
