"""How far apart two values are, element by element. The child imports this too."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from qpasses.base.arrays import Array, energy, is_code, is_float, is_narrow, is_real, real
from qpasses.metrics import tolerances

_MAX_SORTED = 4096


@dataclass(frozen=True)
class Difference:
    error: float
    bound: float
    unit: Literal["relative", "codes", "absolute"]
    within: bool
    largest: float = 0.0
    """The largest absolute error."""
    share: float = 0.0
    """Of the elements, that differ at all."""
    fault: str = ""
    """Set where the two cannot be compared number by number."""
    is_excused: bool = False
    """It is beyond the bound, but the original's own rounding moves these elements as far."""

    @classmethod
    def incomparable(cls, fault: str) -> Difference:
        return cls(math.inf, 0, "absolute", False, math.inf, 1, fault)

    def __str__(self) -> str:
        if self.fault:
            return self.fault
        elements = f"in {100 * self.share:.3g}% of its elements"
        if self.unit == "codes":
            return f"is off by up to {self.error:g} code{'s' * (self.error != 1)} {elements}"
        text = f"is off by up to {self.largest:.3g} {elements}"
        if self.unit == "relative":
            text += f" (relative error {self.error:.2g}, bound {self.bound:.2g})"
        return text


def compare(expected: Sequence[Any], actual: Sequence[Any], rounding: float = 0.0) -> Difference:
    """Compare a value over all samples. Floats may differ by `rounding` of their local scale."""
    try:
        pairs = list(tensor_pairs(expected, actual))
    except ValueError as fault:
        return Difference.incomparable(str(fault))
    unequal = [pair for pair in pairs if not _equal(*pair)]
    first = pairs[0][0] if pairs else np.zeros(0)
    if first.dtype.kind in "OUS" and unequal:
        return Difference.incomparable("holds other strings")
    error, largest, differing = 0.0, 0.0, 0
    for wanted, got in unequal:
        errors = gap(wanted, got)
        largest, differing = (
            max(largest, float(errors.max())),
            differing + int(np.count_nonzero(errors)),
        )
        error = max(error, _relative_error(wanted, errors, rounding) if is_real(first) else largest)
    share = differing / max(sum(wanted.size for wanted, _ in pairs), 1)
    if is_real(first):
        within = not unequal or error <= rounding > 0
        return Difference(error, rounding, "relative", within, largest, share)
    in_codes = is_code(first) and not is_float(first)
    return Difference(error, 0, "codes" if in_codes else "absolute", not unequal, largest, share)


def tensor_pairs(expected: Sequence[Any], actual: Sequence[Any]) -> Iterator[tuple[Array, Array]]:
    """Look inside sequences, maps and optionals. Raises ValueError where the forms differ."""
    if len(expected) != len(actual):
        raise ValueError(f"holds {len(actual)} tensors instead of {len(expected)}")
    for wanted, got in zip(expected, actual, strict=True):
        if isinstance(wanted, dict) and isinstance(got, dict) and wanted.keys() == got.keys():
            yield np.array([*wanted.values()], "f"), np.array([got[key] for key in wanted], "f")
        elif isinstance(wanted, list) and isinstance(got, list):
            yield from tensor_pairs(wanted, got)
        elif isinstance(wanted, np.ndarray) and isinstance(got, np.ndarray):
            if wanted.shape != got.shape:
                raise ValueError(f"has shape {list(got.shape)} instead of {list(wanted.shape)}")
            yield wanted, got
        elif wanted is not None or got is not None:
            raise ValueError("is another kind of value")


def gap(wanted: Array, got: Array) -> Array:
    """Give absolute errors: 0 where both are NaN or one infinity, infinite where only one is."""
    if wanted.dtype.kind in "iu" and wanted.dtype == got.dtype:
        return real(
            np.atleast_1d(np.maximum(wanted, got) - np.minimum(wanted, got)).view(
                f"u{got.itemsize}"
            )
        )
    wanted, got = np.atleast_1d(real(wanted), real(got))
    with np.errstate(invalid="ignore", over="ignore"):
        errors: Array = np.abs(wanted - got)
    if np.isnan(errors.max(initial=0)):
        agree = (wanted == got) | (np.isnan(wanted) & np.isnan(got))
        errors = np.where(np.isnan(errors), np.where(agree, 0, np.inf), errors)
    return errors


def local_scale(array: Array) -> Array:
    """Give what each element's error is measured against: its size, plus its neighbours'.

    The neighbours are those along whichever axis has the smallest, so that neither a mask nor a
    channel of large values lends its size to the rest.
    """
    size = np.abs(np.atleast_1d(real(array)))
    if not np.isfinite(size.max(initial=0)):
        size[~np.isfinite(size)] = 0
    sampled = size.ravel()[:: size.size // _MAX_SORTED | 1]
    nonzero = np.sort(sampled[sampled > 0])
    tiny = np.finfo(array.dtype if array.dtype.kind == "f" else size.dtype).tiny
    if not nonzero.size:
        return np.asarray(size + tiny)
    small = nonzero[int(tolerances.SMALL_QUANTILE * nonzero.size)]
    with np.errstate(over="ignore"):
        typical = min(small / tolerances.SMALL_QUANTILE_OF_SPREAD, nonzero[-1])
        around = np.full(size.shape, typical, size.dtype)
        for axis in (
            at for at, count in enumerate(size.shape) if count >= tolerances.SHORTEST_LINE
        ):
            line = size.mean(axis, keepdims=True)
            np.minimum(around, np.where(line > 0, line, typical), out=around)
        floor = tolerances.FUNCTION_SCALE * min(nonzero[-1], tolerances.FUNCTION_RANGE)
        size += np.maximum(around, max(floor, tiny), out=around)
    return np.asarray(np.minimum(size, np.finfo(size.dtype).max, out=size))


def _equal(wanted: Array, got: Array) -> bool:
    if is_narrow(wanted.dtype) or is_narrow(got.dtype):
        wanted, got = real(wanted), real(got)
    if np.array_equal(wanted, got):
        return True
    floats = wanted.dtype.kind == got.dtype.kind == "f"
    return floats and bool(np.isnan(wanted).any()) and np.array_equal(wanted, got, equal_nan=True)


def _relative_error(wanted: Array, errors: Array, rounding: float) -> float:
    with np.errstate(over="ignore"):
        relative = errors / local_scale(wanted)
    if rounding <= tolerances.FLOAT32:
        return float(relative.max())
    typical = math.sqrt(energy(relative) / relative.size)
    return max(float(relative.max()), tolerances.HALF_PEAK_OVER_TYPICAL * typical)
