"""Floats at which arithmetic changes its behaviour. The child imports this too."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from qpasses.base.arrays import Array, energy, is_float, real

LARGEST = 2.0**20
"""No spread or threshold is larger, so that a cube is still a float32. Masks lie beyond."""
_TINY, _HUGE, _WIDE = 2.0**-20, 2.0**13, 8
_OFFSET = {4: 2.0**10, 8: 2.0**30}
"""By the bytes of a float: a mean that leaves about half its digits to the spread."""
_POOL = 65_521
"""A prime, so that the numbers fall in step with no row."""


@dataclass(frozen=True)
class _Numbers:
    """What a family is made from, each in the shape of the tensor."""

    normal: Array
    """With the spread of the real values."""
    uniform: Array
    rows: Array
    """The number of each element's row."""
    marks: Array
    """A threshold for each element."""
    gain: float
    dtype: np.dtype[Any]


def _wide(x: _Numbers) -> Array:
    near = x.marks * (1 + x.normal / (np.abs(x.normal).max() or 1))
    spread = x.normal * _WIDE ** (3 * x.uniform - 2)
    return np.where((x.uniform < 0.3) & np.isfinite(near) & (near != 0), near, spread)


def _on_marks(x: _Numbers) -> Array:
    """Half of the elements are thresholds, and a quarter are the floats next to one."""
    marks = x.marks.astype(x.dtype)
    beside = np.nextafter(marks, np.copysign(np.inf, x.normal).astype(x.dtype))
    beside = np.where(np.isfinite(marks) & (marks != 0), beside, marks)
    return np.select([x.uniform < 0.5, x.uniform < 0.75], [marks, beside], x.normal)


def _sparse(x: _Numbers) -> Array:
    """Rows take turns: zeros, scattered zeros, tiny values, and one value throughout."""
    turn = x.rows % 4
    choices = [0 * x.normal, np.maximum(x.normal, 0), _TINY * x.normal]
    return np.select([turn == 0, turn == 1, turn == 2], choices, x.normal.flat[0])


class Family(Enum):
    """In the order in which they are worth their time."""

    PLAIN = (lambda x: x.normal,)
    WIDE = (_wide,)
    ON_MARKS = (_on_marks,)
    PAST_MARKS = (lambda x: x.normal * x.gain,)
    """A threshold may lie behind a layer, so this is scaled up to carry results past it."""
    SPARSE = (_sparse,)
    HUGE = (lambda x: x.normal * _HUGE,)
    TIES = (lambda x: np.floor(5 * x.uniform) / 2 - 1 + 2 * (x.rows % 2),)
    ZEROS = (lambda x: 0 * x.uniform,)
    TINY = (lambda x: x.normal * _TINY,)
    OFFSET = (lambda x: x.normal + _OFFSET.get(x.dtype.itemsize, 0),)
    NEGATIVE = (lambda x: -np.abs(x.normal),)
    POSITIVE = (lambda x: np.abs(x.normal),)

    def __init__(self, make: Callable[[_Numbers], Array]) -> None:
        self._make = make

    def like(self, value: Any, seed: str, spread: float, marks: Array, gain: float) -> Array:
        """Draw a tensor of the value's type and shape. Integer codes are drawn evenly."""
        start, size = zlib.crc32(seed.encode()) % _POOL, min(value.size, _POOL)
        normal, uniform = (np.roll(pool, start)[:size] for pool in _pools())
        if not is_float(value):
            limits = ml_dtypes.iinfo(value.dtype)  # type: ignore[no-untyped-call]
            codes = np.floor(limits.min + uniform * (limits.max - limits.min + 1))
            return np.resize(codes.astype(value.dtype), value.shape)
        width = value.shape[-1] if value.shape else 1
        # Whole rows repeat, where a family tells rows apart.
        size = size if self != Family.SPARSE else min(value.size, max(size // width, 4) * width)
        normal, uniform = np.resize(normal, size), np.resize(uniform, size)
        picked = marks[(uniform * _POOL).astype(int) % marks.size] if marks.size else 0 * uniform
        rows = np.arange(size) // width + (start if size < 4 * width else 0)
        with np.errstate(all="ignore"):
            drawn = self._make(_Numbers(normal * spread, uniform, rows, picked, gain, value.dtype))
            return np.resize(drawn.astype(value.dtype), value.shape)


def spread_of(value: Any, most: float = LARGEST) -> float:
    """Give the root mean square of a float tensor; 1 if that is 0, a mask's, or not to be had."""
    if not is_float(value) or not value.size:
        return 1.0
    some = np.nan_to_num(real(value.flat[:_POOL]), posinf=0, neginf=0)
    spread = math.sqrt(energy(some) / some.size)
    return spread if 0 < spread < most else 1.0


def has_dead_channel(array: Array) -> bool:
    """Tell whether a channel is constant. It is on an image's second axis, else on the last."""
    is_image = array.ndim == 4
    rows = (
        array[0].reshape(array.shape[1], -1).T if is_image else array.reshape(-1, array.shape[-1])
    )
    suspects = rows[:, (rows[0] == rows[-1]) & (rows[0] == rows[len(rows) // 2])]
    return bool((suspects == suspects[0]).all(axis=0).any())


@cache
def _pools() -> tuple[Array, Array]:
    """Draw once, since millions of numbers would take longer than the piece that reads them."""
    rng = np.random.default_rng(0)
    return rng.standard_normal(_POOL), rng.random(_POOL)
