"""Unfold the input of a convolution into a row for each window."""

from dataclasses import dataclass
from functools import reduce
from math import prod
from typing import Self

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import attribute
from qpasses.graph.sizes import dims
from qpasses.rewrite import Builder

_INDEX = DataType.INT32


@dataclass(frozen=True)
class Windows:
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

    def padded(self, b: Builder, x: Value, fill: Value | None = None) -> Value:
        """Move the channels of the convolution's input last, and pad it."""
        axes = len(self.kernel)
        x = b.Transpose(x, perm=[0, *range(2, axes + 2), 1])
        pads = [0, *self.pads[:axes], 0, 0, *self.pads[axes:], 0]
        return b.Pad(x, pads=pads, constant_value=fill) if any(pads) else x

    def channels_first(self, b: Builder, y: Value) -> Value:
        axes = len(self.kernel)
        return b.Transpose(y, perm=[0, axes + 1, *range(1, axes + 1)])

    def rows(self, b: Builder, x: Value, channels: int) -> Value:
        """From a padded `[batch, *input, channels]` to `[batch, *output, taps * channels]`.

        One Gather copies all the channels of a position at a time. Its indices depend on sizes
        alone, so the runtime folds them at load where those are fixed.
        """
        axes = len(self.kernel)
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
