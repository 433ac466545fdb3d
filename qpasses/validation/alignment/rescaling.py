"""A value that is the reference's but for a scale and shift of each channel."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from qpasses.base.arrays import Array
from qpasses.metrics.likeness import difference, noise

_MIN_ROWS = 8
_LEAST_SLOPE = 1e-3
"""Of the median. A channel that has less was lost, and not scaled."""


@dataclass(frozen=True, eq=False)
class Rescaling:
    shape: tuple[int, ...]
    """That of the reference's value."""
    slopes: Array
    offsets: Array

    @classmethod
    def fit(cls, wanted: Array, got: Array) -> tuple[Rescaling | None, float]:
        """Give the rescaling that leaves the least noise, if any helps, and that noise."""
        best: tuple[Rescaling | None, float] = None, noise(wanted, difference(wanted, got))
        for rescaling in cls._along_each_axis(
            wanted.astype("f"), got.astype("f").reshape(wanted.shape)
        ):
            if (left := noise(wanted, difference(wanted, rescaling.undone(got)))) < best[1]:
                best = rescaling, left
        return best

    @classmethod
    def _along_each_axis(cls, wanted: Array, got: Array) -> Iterator[Rescaling]:
        for axis in sorted({1, wanted.ndim - 1}) if wanted.ndim > 1 else ():
            if wanted.size >= _MIN_ROWS * wanted.shape[axis]:
                others = tuple(other for other in range(wanted.ndim) if other != axis)
                means = [array.mean(others, keepdims=True) for array in (wanted, got)]
                centered = wanted - means[0]
                spread = np.square(centered).sum(others, keepdims=True)
                slopes = np.nan_to_num(
                    (centered * got).sum(others, keepdims=True) / spread, posinf=0, neginf=0
                )
                is_lost = slopes <= _LEAST_SLOPE * np.median(np.abs(slopes))
                offsets = np.where(
                    is_lost & (spread > 0), 0, means[1] - np.where(is_lost, 1, slopes) * means[0]
                )
                yield cls(wanted.shape, np.where(is_lost, 1, slopes), offsets)

    def applied(self, wanted: Array) -> Array:
        return np.asarray(wanted * self.slopes + self.offsets, wanted.dtype)

    def undone(self, got: Array) -> Array:
        return np.asarray((got.reshape(self.shape) - self.offsets) / self.slopes)
