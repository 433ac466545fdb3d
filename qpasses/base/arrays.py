"""What kind of numbers a value holds. The child imports this, so it does without onnx."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

_USER_DEFINED = 2


def is_narrow(dtype: np.dtype[Any]) -> bool:
    """Tell whether numpy lacks the type, as it does bfloat16, float8 and int4."""
    return dtype.isbuiltin == _USER_DEFINED


def is_float(value: Any) -> bool:
    dtype = getattr(value, "dtype", None)
    return dtype is not None and (dtype.kind == "f" or (is_narrow(dtype) and "float" in dtype.name))


def is_code(value: Any) -> bool:
    """Tell whether the value has a type that quantizers write."""
    dtype = getattr(value, "dtype", None)
    if dtype is None:
        return False
    if is_narrow(dtype):
        return bool(dtype.itemsize == 1)
    return bool(dtype.kind in "iu" and dtype.itemsize <= 2)


def is_real(value: Any) -> bool:
    """Tell whether the value holds floats of 16 bits or more."""
    return is_float(value) and not is_code(value)


def is_all_nan(value: Any) -> bool:
    if not isinstance(value, np.ndarray):
        return bool(getattr(value, "is_all_nan", False))
    return bool(
        is_float(value) and value.size and np.isnan(value.flat[0]) and np.isnan(value).all()
    )


def shows_nothing(value: Any) -> bool:
    """Tell whether the value is empty, or all NaN."""
    return isinstance(value, np.ndarray) and (not value.size or is_all_nan(value))


def total_size(values: Mapping[str, Any]) -> int:
    """Give the bytes of a sample, or of any values by name."""

    def size_of(value: Any) -> int:
        return sum(map(size_of, value)) if isinstance(value, list) else getattr(value, "nbytes", 0)

    return sum(map(size_of, values.values()))


def real(array: Array) -> Array:
    """Give the array in a float type that holds it."""
    is_wide = array.itemsize > 4 or (array.itemsize == 4 and array.dtype.kind in "iu")
    return array.astype(np.float64 if is_wide else np.float32, copy=False)


def saturating_cast(array: Array, dtype: np.dtype[np.generic]) -> Array:
    """Convert floats, so that one too large for the type, as in a mask, stays finite."""
    if array.dtype.itemsize > dtype.itemsize:
        most = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
        array = np.where(np.isfinite(array), array.clip(-most, most), array)
    return array.astype(dtype, copy=False)


def energy(array: Array) -> float:
    """Give the sum of the squares."""
    flat = real(array).ravel()
    return float(np.einsum("i,i", flat, flat, dtype=np.float64))


def epsilon(dtype: np.dtype[Any]) -> float:
    """Give the gap between 1 and the next number of a float type."""
    return float(ml_dtypes.finfo(dtype).eps)  # type: ignore[no-untyped-call]


def finite_values(dtype: np.dtype[Any]) -> Array:
    """List in order every number that a float type of 8 bits or fewer holds."""
    with np.errstate(invalid="ignore"):
        values = np.arange(256, dtype=np.uint8).view(dtype).astype(np.float64)
    return np.unique(values[np.isfinite(values)])
