"""What each metric of an output offers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from qpasses.base.arrays import Array


class Reading(NamedTuple):
    """A figure that the budget limits."""

    noise: float
    """Error over signal, as sums of squares."""
    part: str
    """What of the output it is about, to stand after "in". Blank for the whole."""
    errors: Array
    """Of each sample, for each element, to tell how much they vary."""


class Metric(ABC):
    """Keeps no state, so one serves every comparison. `records` has a row for each sample."""

    is_numeric = False
    """It takes the output for quantities, even if they are integers."""

    @abstractmethod
    def record(self, wanted: Array, got: Array) -> Array:
        """Reduce two arrays of one shape to a few sums."""

    def readings(self, records: Array) -> Iterable[Reading]:
        return ()

    def figures(self, records: Array) -> dict[str, float]:
        """Give the keys that the metric adds to the output's report."""
        return {}


def ratio(error: Array, signal: Array) -> Array:
    """Divide, so that no error is no noise even without a signal."""
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        return np.where(error > 0, error / signal, 0)


def by_channel(array: Array, axis: int | None) -> Array:
    """View an array as [batch, positions, channels, positions]. No axis means one channel."""
    if axis is None:
        return array.reshape(len(array) if array.ndim > 1 else 1, -1, 1, 1)
    after = int(np.prod(array.shape[axis + 1 :]))
    return array.reshape(len(array) if axis else 1, -1, array.shape[axis], after)


def squares(array: Array) -> Array:
    """Sum the squares of a `by_channel` view, as [batch, channels]."""
    return np.asarray(np.einsum("bpcq,bpcq->bc", array, array, dtype=np.float64))
