"""The scheme stated in numpy. It quantizes weights, and validation holds each layer to it."""

from functools import cache

import numpy as np
from numpy.typing import ArrayLike
from onnx_ir import DataType

from qpasses.base.errors import UsageError
from qpasses.rewrite import Array

FLOAT8_OPSET = 19
TYPES = {
    name: DataType[f"FLOAT8{name.upper()}"] for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")
}


def spread(dtype: DataType) -> float:
    """The standard deviation of the type's finite values, over all 256 bit patterns."""
    return float(np.float32(_finite_values(dtype).std()))


def largest(dtype: DataType) -> float:
    return float(_finite_values(dtype).max())


def quantize(x: ArrayLike, dtype: DataType, scale: str = "rms") -> tuple[Array, Array]:
    """Float8 codes and their float32 scale. NaNs stay NaN and do not count toward the scale.

    `rms` gives the codes the spread of the type's values, and clips outliers. `max` maps the
    largest magnitude to the type's largest value.
    """
    real, limit = np.asarray(x, np.float32), np.float32(largest(dtype))
    numbers = real[~np.isnan(real)]
    with np.errstate(invalid="ignore"):
        if scale == "max":
            step = abs(numbers).max(initial=0) / limit
        elif scale == "rms":
            mean_square = np.square(numbers, dtype=np.float64).sum() / numbers.size
            step = np.float32(np.sqrt(mean_square)) / np.float32(spread(dtype))
        else:
            raise UsageError(f"the scale is {scale!r}, expected 'max' or 'rms'")
        step = np.asarray(step or 1, np.float32)
        return np.asarray(np.clip(real / step, -limit, limit), DataType(dtype).numpy()), step


@cache
def _finite_values(dtype: DataType) -> Array:
    if dtype not in TYPES.values():
        raise UsageError(f"{dtype!r} is not one of the four float8 types")
    values = np.arange(256, dtype=np.uint8).view(DataType(dtype).numpy()).astype(np.float64)
    return values[np.isfinite(values)]
