"""How alike two tensors are, and a search among all of the reference's for the nearest."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from functools import lru_cache

import numpy as np

from qpasses.base.arrays import Array

MASKED = -9000.0
"""A number this low is taken for an attention mask's."""
ROUNDING = 1e-10
"""Noise below this, 100 dB, comes of summing floats in another order."""

_SKETCH_SIZE, _NEAREST = 1024, 12
_MAX_ROWS = 512


def difference(wanted: Array, got: Array) -> Array:
    """Give `got - wanted`, but 0 where both are masked or `wanted` is no finite number."""
    wanted = wanted.astype(np.float32, copy=False)
    got = got.astype(np.float32, copy=False).reshape(wanted.shape)
    error: Array = np.asarray(got - wanted)
    if wanted.size and not MASKED < wanted.min() <= wanted.max() < np.inf:
        error[~np.isfinite(wanted) | ((wanted <= MASKED) & (got <= MASKED))] = 0
    return error


def noise(wanted: Array, error: Array) -> float:
    """Give the power of the error over that of `wanted`, masked places apart."""
    if not (power := _power(error)):
        return 0.0
    if not MASKED < wanted.min() <= wanted.max() < np.inf:
        wanted = wanted[(wanted > MASKED) & np.isfinite(wanted)]
    signal = _power(wanted)
    return power / signal if signal and math.isfinite(power) else math.inf


def sketch(array: Array) -> Array:
    """Pick the same few places of any array of this size. All masks count as one number."""
    picked = array.flat[_spread(array.size, _SKETCH_SIZE)].astype(np.float64)
    return np.nan_to_num(picked, posinf=-MASKED).clip(MASKED)


class Index:
    """Sketches of the reference's float values of one size, in the order they are computed."""

    def __init__(self, sketches: Mapping[str, Array]) -> None:
        self.names, self._sketches = list(sketches), np.stack(list(sketches.values()))
        self._rows = {name: row for row, name in enumerate(self.names)}
        squares = np.square(self._sketches)
        self._lengths, self._signals = squares.sum(1), squares.sum(1, where=self._sketches > MASKED)

    def noises(self, array: Array, hints: Iterable[str] = ()) -> dict[str, float]:
        """Estimate the array's noise as a version of each hinted value, and of the nearest few."""
        own = sketch(array)
        distances = self._lengths - 2 * np.einsum("ij,j", self._sketches, own) + _power(own)
        nearest = np.argsort(distances / self._signals, kind="stable")[:_NEAREST].tolist()
        rows = [*(self._rows[name] for name in hints if name in self._rows), *nearest]
        errors = np.square(self._sketches[rows] - own).sum(1)
        noises = np.where(errors == 0, 0.0, errors / self._signals[rows])
        return {self.names[row]: one for row, one in zip(rows, noises.tolist(), strict=True)}


@lru_cache(maxsize=256)
def _spread(size: int, most: int) -> Array:
    """Pick places at random, since a stride could keep to one channel."""
    if size <= most:
        return np.arange(size)
    return np.sort(np.random.default_rng(0).choice(size, most, replace=False))


def _power(array: Array) -> float:
    flat = array.ravel()
    return float(np.einsum("i,i", flat, flat, dtype=np.float64, casting="unsafe"))
