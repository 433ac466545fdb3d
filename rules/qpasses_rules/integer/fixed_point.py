"""Requantization on numpy arrays, equal bit for bit to TensorFlow's UniformRequantize."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from qpasses.base.errors import UsageError
from qpasses.rewrite import Array

MULTIPLIER_BITS = 31
_LEAST_SHIFT, _GREATEST_SHIFT = -31, 30
_INT32 = np.iinfo(np.int32)


class RequantizationError(UsageError, ValueError):
    """The parameters do not describe a requantization of this tensor."""


def is_positive_and_finite(scale: Array) -> bool:
    return bool((np.isfinite(scale) & (scale > 0)).all())


def multiplier_and_shift(ratio: ArrayLike) -> tuple[Array, Array]:
    """The int64 pair for which `multiplier * 2 ** (shift - 31)` is nearest to each ratio.

    The multiplier lies in [2^30, 2^31). A ratio below 2^-32 counts as 0, and one from 2^30 up
    as the largest that a pair can state.
    """
    ratio = np.asarray(ratio, np.float64)
    _check(is_positive_and_finite(ratio), "the ratio of the scales must be positive and finite")
    fraction, exponent = np.frexp(ratio)
    multiplier = np.floor(fraction * 2**MULTIPLIER_BITS + 0.5).astype(np.int64)
    carry = multiplier >> MULTIPLIER_BITS
    multiplier, shift = multiplier >> carry, exponent + carry
    out_of_range = [shift < _LEAST_SHIFT, shift > _GREATEST_SHIFT]
    return (
        np.select(out_of_range, [0, _INT32.max], multiplier),
        np.select(out_of_range, [0, _GREATEST_SHIFT], shift),
    )


def requantize(
    codes: ArrayLike,
    input_scale: ArrayLike,
    input_zero_point: ArrayLike,
    output_scale: ArrayLike,
    output_zero_point: ArrayLike,
    *,
    input_axis: int | None = None,
    output_axis: int | None = None,
    dtype: DTypeLike = np.int8,
    bounds: tuple[int, int] | None = None,
) -> Array:
    """The codes of the same real numbers under another scale and zero point.

    A side without an axis has one scale and zero point; with one, a vector of each. A negative
    axis counts from the last, as in ONNX. Scales are taken as float32. There is one rounding,
    with ties toward +infinity, and the result is held within `bounds`, by default the range of
    `dtype`.
    """
    codes = _int32s(codes, "the codes")
    old_scale, old_zero = _lay_out("input", input_scale, input_zero_point, input_axis, codes)
    new_scale, new_zero = _lay_out("output", output_scale, output_zero_point, output_axis, codes)
    if input_axis is not None and output_axis is not None:
        _check(
            input_axis % codes.ndim == output_axis % codes.ndim,
            f"the input axis is {input_axis} and the output axis {output_axis}; they must agree",
        )
    low, high = _bounds(bounds, np.dtype(dtype))
    multiplier, shift = multiplier_and_shift(old_scale / new_scale)
    # Shifting in two steps rounds as adding a half would, and cannot overflow.
    halves = ((codes - old_zero) * multiplier) >> (MULTIPLIER_BITS - shift - 1)
    return np.asarray(np.clip(((halves + 1) >> 1) + new_zero, low, high), dtype)


def _lay_out(
    side: str, scale: ArrayLike, zero_point: ArrayLike, axis: int | None, codes: Array
) -> tuple[Array, Array]:
    """A scale as float64 and a zero point as int64, shaped to broadcast against the codes."""
    scale = np.asarray(scale, np.float32).astype(np.float64)
    zero_point = _int32s(zero_point, f"the {side} zero point")
    _check(is_positive_and_finite(scale), f"the {side} scale must be positive and finite")
    _check(
        axis is None or -codes.ndim <= axis < codes.ndim,
        f"the {side} axis is {axis}, but the codes have {codes.ndim} axes",
    )
    expected = () if axis is None else (codes.shape[axis],)
    for name, found in (("scale", scale.shape), ("zero point", zero_point.shape)):
        _check(found == expected, f"the {side} {name} has shape {found}, expected {expected}")
    shape = () if axis is None else (*expected, *[1] * ((-1 - axis) % codes.ndim))
    return scale.reshape(shape), zero_point.reshape(shape)


def _bounds(bounds: tuple[int, int] | None, dtype: np.dtype[Any]) -> tuple[int, int]:
    _check(_fits_int32(dtype), f"the output type is {dtype}, expected integers that fit int32")
    limits = np.iinfo(dtype)
    low, high = bounds or (limits.min, limits.max)
    _check(
        limits.min <= low <= high <= limits.max,
        f"the bounds are {low} and {high}, expected rising values that fit {dtype}",
    )
    return low, high


def _fits_int32(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "iu" and np.can_cast(dtype, np.int32)


def _int32s(numbers: ArrayLike, name: str) -> Array:
    """Numbers that fit int32, widened so that their products fit too."""
    array = np.asarray(numbers)
    fits = array.dtype.kind in "iu" and ((array >= _INT32.min) & (array <= _INT32.max)).all()
    _check(fits, f"{name} must be integers that fit int32")
    return array.astype(np.int64)


def _check(holds: object, fault: str) -> None:
    if not holds:
        raise RequantizationError(fault)
