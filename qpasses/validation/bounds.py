"""How far apart two values are, and how far they may be."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import ml_dtypes
import numpy as np

from qpasses.execution import tensors
from qpasses.graph.constants import Array

FLOAT32_ROUNDING = 2.0**-14
"""Long sums in another order stay well below this; a wrong constant lies well above it."""
STRAY_CODES = 0.005
"""The share of codes that float rounding may move by one, ties apart."""
MOST_CODES = 0.6
"""The share that another definition of rounding may move. A wrong zero point moves them all."""
NEAR = 0.25
"""Two values further apart than this, in relative L2 error, are not versions of each other."""

_NARROW_ROUNDING_ULPS = 8
_PEAK_OVER_TYPICAL = 4
"""Half precision rounds few elements by that much. A scale that is 1% off moves them all."""
_MASKED = -9000.0
"""Attention masks add -10,000 or less, which says nothing of the size of the other elements."""
_NOISE_MARGIN = 2.0


@dataclass(frozen=True)
class Bound:
    """The default asks for equal values."""

    relative: float = 0.0
    """For floats: the share of an element's size plus its tensor's root mean square."""
    flips: float = 0.0
    """For codes: the share that may be off by one."""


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


def rounding_of(dtypes: Iterable[np.dtype[Any]]) -> float:
    """The relative bound for arithmetic that passes through these types."""
    halves = {one for one in dtypes if one in (np.float16, ml_dtypes.bfloat16)}
    coarsest = max((tensors.epsilon(one) for one in halves), default=0.0)
    return max(FLOAT32_ROUNDING, _NARROW_ROUNDING_ULPS * coarsest)


def rounding_bound(values: Sequence[Any]) -> Bound:
    return Bound(rounding_of(one.dtype for one in values if isinstance(one, np.ndarray)))


def compare(expected: Sequence[Any], actual: Sequence[Any], bound: Bound) -> Difference:
    """Compare a value over all samples. The two sides may hold codes in different types."""
    try:
        pairs = list(_tensor_pairs(expected, actual))
    except ValueError as fault:
        return incomparable(str(fault))
    size = sum(wanted.size for wanted, _ in pairs)
    both = [array for pair in pairs[:1] for array in pair]
    unequal = [pair for pair in pairs if not _equal(*pair)]
    if any(array.dtype.kind in "OUS" for array in both):
        return (
            incomparable("holds other strings") if unequal else Difference(0, 0, "absolute", True)
        )
    if any(map(tensors.is_code, both)):
        return _compare_codes(unequal, size, bound)
    if any(map(tensors.is_float, both)):
        return _compare_floats(unequal, size, bound)
    gaps = [np.maximum(*pair) - np.minimum(*pair) for pair in map(_integers, unequal)]
    largest, differing = _tally(gaps)
    return Difference(largest, 0, "absolute", not unequal, largest, differing / max(size, 1))


def agree(expected: Sequence[Any], actual: Sequence[Any]) -> bool:
    """Whether the two are equal but for the rounding of their own type."""
    return compare(expected, actual, rounding_bound(expected)).within


def incomparable(fault: str) -> Difference:
    return Difference(math.inf, 0, "absolute", False, math.inf, 1, fault)


def excused(
    difference: Difference,
    expected: Sequence[Any],
    actual: Sequence[Any],
    noisy: Sequence[Sequence[Any]],
) -> Difference:
    """The difference, now within bounds if noise moves the expected value as far and as widely."""
    worst, energy, middle = np.zeros(2), np.zeros(2), np.zeros(2)
    for wanted, got, *trials in zip(expected, actual, *noisy, strict=True):
        if not isinstance(wanted, np.ndarray):
            return difference
        gaps = [_gap(wanted, one) for one in trials if one.shape == wanted.shape]
        response = np.nan_to_num(np.maximum.reduce(gaps or [np.zeros(wanted.shape)]), posinf=0)
        scale = _magnitude(wanted) if difference.unit == "relative" else 1.0
        for side, gap in enumerate((_gap(wanted, got), response)):
            scaled = gap.astype(np.float64) / scale
            worst[side] = max(worst[side], scaled.max(initial=0))
            energy[side] += np.square(scaled).sum()
            middle[side] += np.median(scaled) / len(expected) if scaled.size else 0
    if worst[0] > _NOISE_MARGIN * worst[1] or energy[0] > _NOISE_MARGIN**2 * energy[1]:
        return difference
    # A code that flips inside a layer moves a few rows; a wrong scale moves them all.
    if difference.unit == "relative" and middle[0] > _NOISE_MARGIN * middle[1] + difference.bound:
        return difference
    return replace(difference, within=True, bound=max(difference.error, _NOISE_MARGIN * worst[1]))


def distance(expected: Sequence[Any], actual: Sequence[Any]) -> float:
    """The relative L2 error over all samples; infinite if the two cannot be compared."""
    apart = whole = 0.0
    try:
        for wanted, got in _tensor_pairs(expected, actual):
            if _equal(wanted, got) and wanted.dtype.kind in "OUS":
                continue
            real = _real(wanted)
            apart += float(np.square(_gap(wanted, got), dtype=np.float64).sum())
            whole += float(np.square(real[np.isfinite(real)], dtype=np.float64).sum())
    except ValueError:
        return math.inf
    return math.sqrt(apart / whole) if whole else math.inf if apart else 0.0


def _tensor_pairs(expected: Sequence[Any], actual: Sequence[Any]) -> Iterable[tuple[Array, Array]]:
    """Looks inside sequences, maps and optionals. Raises ValueError where the forms differ."""
    if len(expected) != len(actual):
        raise ValueError(f"holds {len(actual)} tensors instead of {len(expected)}")
    for wanted, got in zip(expected, actual, strict=True):
        if isinstance(wanted, dict) and isinstance(got, dict) and wanted.keys() == got.keys():
            yield np.float32(list(wanted.values())), np.float32([got[key] for key in wanted])  # type: ignore[arg-type,misc]
        elif isinstance(wanted, list) and isinstance(got, list):
            yield from _tensor_pairs(wanted, got)
        elif isinstance(wanted, np.ndarray) and isinstance(got, np.ndarray):
            if wanted.shape != got.shape:
                raise ValueError(f"has shape {list(got.shape)} instead of {list(wanted.shape)}")
            yield wanted, got
        elif wanted is not None or got is not None:
            raise ValueError("is another kind of value")


def _equal(wanted: Array, got: Array) -> bool:
    if wanted.dtype.isbuiltin == 2 or got.dtype.isbuiltin == 2:
        wanted, got = _real(wanted), _real(got)
    if np.array_equal(wanted, got):
        return True
    floats = wanted.dtype.kind == got.dtype.kind == "f"
    return floats and bool(np.isnan(wanted).any()) and np.array_equal(wanted, got, equal_nan=True)


def _real(array: Array) -> Array:
    return array.astype(np.float64 if array.itemsize > 4 else np.float32, copy=False)


def _integers(pair: tuple[Array, Array]) -> tuple[Array, Array]:
    return (pair[0].astype(np.uint8), pair[1].astype(np.uint8)) if pair[0].dtype == bool else pair


def _gap(wanted: Array, got: Array) -> Array:
    """Absolute errors: 0 where both are NaN or the same infinity, infinite where only one is."""
    wanted, got = _real(wanted), _real(got)
    with np.errstate(invalid="ignore", over="ignore"):
        gap = np.asarray(wanted - got)
    if np.isnan(np.abs(gap, out=gap).max(initial=0)):
        undefined = np.isnan(gap)
        agree = (wanted == got) | (np.isnan(wanted) & np.isnan(got))
        gap[undefined] = np.where(agree, 0, np.inf)[undefined]
    return gap


def _magnitude(wanted: Array) -> Array:
    """What the error of each element is measured against."""
    real = _real(wanted)
    magnitude, typical = np.asarray(np.abs(real)), real.ravel()
    if not magnitude.max(initial=0) < -_MASKED:
        finite = np.isfinite(real)
        magnitude[~finite], typical = 0, real[finite & (real > _MASKED)].astype(np.float64)
    with np.errstate(over="ignore"):
        spread = math.sqrt(np.einsum("i,i", typical, typical) / max(typical.size, 1))
        smallest = np.finfo(wanted.dtype if wanted.dtype.kind == "f" else real.dtype).tiny
        magnitude += max(spread, float(smallest))
    return np.asarray(np.minimum(magnitude, np.finfo(real.dtype).max, out=magnitude))


def _compare_floats(unequal: list[tuple[Array, Array]], size: int, bound: Bound) -> Difference:
    error, largest, differing = 0.0, 0.0, 0
    for wanted, got in unequal:
        gap = _gap(wanted, got)
        largest, differing = max(largest, float(gap.max())), differing + _count(gap)
        with np.errstate(over="ignore"):
            gap /= _magnitude(wanted)
            error = max(error, float(gap.max()))
            if bound.relative > FLOAT32_ROUNDING:
                error = max(error, _PEAK_OVER_TYPICAL * math.sqrt(np.square(gap).mean()))
    within = error <= bound.relative and (bound.relative > 0 or not unequal)
    return Difference(error, bound.relative, "relative", within, largest, differing / max(size, 1))


def _compare_codes(unequal: list[tuple[Array, Array]], size: int, bound: Bound) -> Difference:
    largest, differing = _tally(_gap(*_ranks(wanted, got)) for wanted, got in unequal)
    allowed = 1 if bound.flips else 0
    within = largest <= allowed and differing <= math.ceil(bound.flips * size)
    return Difference(largest, allowed, "codes", within, largest, differing / max(size, 1))


def _ranks(wanted: Array, got: Array) -> tuple[Array, Array]:
    """Codes as whole numbers that are one apart where the codes are neighbours."""
    if not (tensors.is_float(wanted) and tensors.is_code(wanted)):
        return wanted, got
    values = tensors.finite_values(wanted.dtype)
    ranks = np.arange(values.size)
    return np.asarray(np.interp(_real(wanted), values, ranks)), np.interp(_real(got), values, ranks)


def _count(gap: Array) -> int:
    return int(np.count_nonzero(gap != 0))


def _tally(gaps: Iterable[Array]) -> tuple[float, int]:
    """The largest error, and how many elements have any."""
    found = [(abs(float(np.max(gap))), _count(gap)) for gap in gaps]
    return max((one[0] for one in found), default=0.0), sum(one[1] for one in found)
