"""Quantization parameters as numbers, since multipliers are worked out at rewrite time."""

from typing import NamedTuple

import numpy as np
from onnx_ir import DataType, Value

from qpasses.graph.sizes import rank
from qpasses.rewrite import Array, Builder, Dequantized, QuantParams, known, require
from qpasses_rules.integer.fixed_point import is_positive_and_finite


class Grid(NamedTuple):
    """A float32 scale and an int64 zero point, shaped to broadcast against their tensor."""

    scale: Array
    zero_point: Array
    dtype: DataType

    @classmethod
    def of(cls, params: QuantParams, codes: Value) -> "Grid":
        dtype, scale, zero_point = codes.dtype, params.constant_scale, params.constant_zero_point
        require(dtype and dtype.is_integer(), "the codes are not integers")
        require(not params.block_size, "the scale is per block")
        scale = known(scale, "the scale is not constant")
        zero_point = known(zero_point, "the zero point is not constant")
        require(scale.dtype == np.float32, "the scale is not float32")
        require(is_positive_and_finite(scale), "the scale is not positive and finite")
        require(dtype != DataType.INT32 or not zero_point.any(), "int32 codes have a zero point")
        assert dtype is not None
        return cls(_along(scale, params, codes), _along(zero_point, params, codes), dtype)

    @classmethod
    def under(cls, real: Dequantized) -> "Grid":
        require(real.value.dtype == DataType.FLOAT, "the dequantized type is not float32")
        return cls.of(real.params, real.codes)

    @property
    def per_tensor(self) -> bool:
        return self.scale.ndim == self.zero_point.ndim == 0

    @property
    def reach(self) -> int:
        """The furthest that a code can lie from its zero point."""
        ends = (self.dtype.max - self.zero_point, self.zero_point - self.dtype.min)
        return int(np.max(ends))

    def varies_only_along(self, axis: int) -> bool:
        """The axis is counted from the last, and so is negative."""
        return {self.scale.ndim, self.zero_point.ndim} <= {0, -axis}


def centered(b: Builder, codes: Value, grid: Grid, dtype: DataType) -> Value:
    """The codes less their zero point, in a type that is wide enough."""
    wide = b.cast(codes, dtype)
    return b.Sub(wide, b.constant(grid.zero_point, dtype)) if grid.zero_point.any() else wide


def dequantize_sums(b: Builder, sums: Value, scale: Array, axis: int = 1) -> Value:
    """The real value of int32 sums. A later quantizer turns this into a requantization."""
    require(is_positive_and_finite(scale), "the product of the scales is out of range")
    if scale.size == 1:
        return b.DequantizeLinear(sums, scale.reshape(()))
    return b.DequantizeLinear(sums, scale.reshape(-1), axis=axis)


def _along(parameter: Array, params: QuantParams, codes: Value) -> Array:
    """One number if all are equal, else a vector followed by a 1 for each later axis."""
    if (parameter == parameter.flat[0]).all():
        return np.asarray(parameter.flat[0])
    later_axes = (-1 - params.axis) % known(rank(codes), "the rank is unknown")
    return parameter.reshape(-1, *[1] * later_axes)
