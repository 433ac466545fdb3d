"""Averages of codes as integer sums, with the count divided into the scale."""

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import attribute, integers
from qpasses.graph.sizes import Dim, Dims, dims, product
from qpasses.rewrite import ROUNDING, Array, Builder, Dequantized, any_of, known, lowering, require
from qpasses_rules.common.pools import span, window_fits
from qpasses_rules.integer.grids import Grid, centered, dequantize_sums

INT32, INT64 = DataType.INT32, DataType.INT64

_FIRST_OPSET_THAT_CLIPS_WINDOWS = 19
"""Before it, onnxruntime counts the whole of a window that overhangs the padding."""

_MEAN_UNITS = 2**23
"""Where the count is not one number, the mean is kept in this fraction of a code."""


@lowering(any_of("GlobalAveragePool", "ReduceMean"), numerics=ROUNDING)
def integer_mean(b: Builder, x: Dequantized) -> Value:
    """Sum the codes under a GlobalAveragePool or ReduceMean, and dequantize the sums.

    A count that is known divides the scale. One that depends on the input divides the sums, in
    fixed point.
    """
    grid, shape = _byte_grid(x), known(dims(x.codes), "the rank is unknown")
    axes = known(_averaged_axes(b.root, len(shape)), "the axes are not constant")
    require(axes, "no axis is averaged")
    count = product(shape[axis] for axis in axes)
    keepdims = attribute(b.root, "keepdims", 1)
    sums = b.ReduceSum(centered(b, x.codes, grid, INT64), axes=axes, keepdims=keepdims)
    if isinstance(count, int):
        return _mean(b, sums, count, grid)
    return _mean(b, sums, b.ReduceProd(b.Gather(b.Shape(x.codes), axes), keepdims=0), grid)


@lowering(any_of("AveragePool"), numerics=ROUNDING)
def integer_average_pool(b: Builder, x: Dequantized) -> Value:
    """Sum each window of an AveragePool with ConvInteger, and dequantize the sums.

    The kernel is all ones, with a group per channel. Where windows at the border count fewer
    elements, the same convolution over a tensor of ones gives each window's count.
    """
    grid, shape = _byte_grid(x), known(dims(x.codes), "the rank is unknown")
    channels = known(_number(shape[1]), "the number of channels is unknown")
    kernel = attribute(b.root, "kernel_shape")
    window = {name: attribute(b.root, name) for name in ("strides", "dilations")}
    pads = np.array(attribute(b.root, "pads") or [0] * 2 * len(kernel))
    overhang = np.array([0] * len(kernel) + _overhang(b.root, shape[2:], pads))
    padding = {"pads": (pads + overhang).tolist()}
    if (auto_pad := attribute(b.root, "auto_pad")) != "NOTSET":
        require(not overhang.any(), "auto_pad is combined with ceil_mode")
        padding = {"auto_pad": auto_pad}
    ones = np.ones((channels, 1, *kernel), grid.dtype.numpy())
    zero_point = grid.zero_point.astype(ones.dtype)
    counts_pads, fits = (
        attribute(b.root, "count_include_pad"),
        overhang.any() or window_fits(b.root),
    )
    is_free = not all(isinstance(size, int) for size in shape[2:])
    require(fits or is_free, "a window exceeds the input")
    has_one_count = not overhang.any() and (counts_pads or not (pads.any() or "SAME" in auto_pad))
    if fits and has_one_count:
        sums = b.ConvInteger(x.codes, ones, zero_point, group=channels, **window, **padding)
        return _mean(b, sums, int(np.prod(kernel)), grid)
    extent = b.Gather(b.Shape(x.codes), list(range(2, len(shape))))
    filling = None if fits else _up_to_one_window(b, extent, pads)
    codes = x.codes if filling is None else b.Pad(x.codes, filling, zero_point.reshape(()))
    sums = b.ConvInteger(codes, ones, zero_point, group=channels, **window, **padding)
    if has_one_count and counts_pads and b.opset < _FIRST_OPSET_THAT_CLIPS_WINDOWS:
        return _mean(b, sums, int(np.prod(kernel)), grid)
    if counts_pads:
        extent, padding = b.Add(extent, pads.reshape(2, -1).sum(0)), {"pads": overhang.tolist()}
    counted = b.Expand(np.ones((1,) * len(shape), ones.dtype), extent)
    counted = counted if filling is None else b.Pad(counted, filling)
    return _mean(b, sums, b.ConvInteger(counted, ones[:1], **window, **padding), grid)


def _up_to_one_window(b: Builder, extent: Value, pads: Array) -> Value:
    """Give the amounts of a Pad that fills an image up to the window, where it is smaller.

    onnxruntime pools such an image, and a convolution would refuse it.
    """
    needed = (span(b.root) - pads.reshape(2, -1).sum(0)).astype(np.int64)
    missing = b.Max(b.Sub(needed, extent), 0)
    return b.Concat(np.zeros(len(needed) + 4, np.int64), missing, axis=0)


def _mean(b: Builder, sums: Value, count: int | Value, grid: Grid) -> Value:
    if isinstance(count, int) and 0 < count * grid.reach <= INT32.max:
        return dequantize_sums(b, b.cast(sums, INT32), grid.scale / np.float32(count))
    divisor = b.constant(count, INT64) if isinstance(count, int) else b.cast(count, INT64)
    # An empty tensor has a count of 0, and integer division by 0 is an error.
    means = b.Div(b.Mul(b.cast(sums, INT64), _MEAN_UNITS), b.Max(divisor, 1))
    return dequantize_sums(b, b.Cast(means, to=INT32), grid.scale / np.float32(_MEAN_UNITS))


def _byte_grid(x: Dequantized) -> Grid:
    grid = Grid.under(x)
    require(grid.dtype.bitwidth == 8, "the codes do not have 8 bits")
    require(grid.per_tensor, "the input is not quantized per tensor")
    return grid


def _averaged_axes(node: Node, rank: int) -> list[int] | None:
    if node.op_type == "GlobalAveragePool":
        return list(range(2, rank))
    axes = integers(node, "axes")
    if axes == [] and not attribute(node, "noop_with_empty_axes"):
        return list(range(rank))
    return axes and sorted({axis % rank for axis in axes})


def _overhang(pool: Node, extent: Dims, pads: np.ndarray) -> list[int]:
    """How far `ceil_mode` takes the last window beyond the padding, on each axis."""
    if not attribute(pool, "ceil_mode"):
        return [0] * len(extent)
    sizes = np.array([known(_number(size), "ceil_mode has unknown sizes") for size in extent])
    before, after = pads.reshape(2, -1)
    strides = np.array(attribute(pool, "strides") or 1)
    slack = before + sizes + after - span(pool)
    beyond = -slack % strides
    starts_in_the_data = slack + beyond < before + sizes
    return [int(length) for length in beyond * starts_in_the_data]


def _number(size: Dim) -> int | None:
    return size if isinstance(size, int) else None
