"""Tell the numbers that a mask writes from those that a layer computes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import isfinite

import numpy as np

from qpasses.base.arrays import Array

_GAP = 8
"""Masked values lie this many times further below zero than any other lies from it."""
_LEAST_FILL = 50
"""A smaller one would not silence a logit."""
_SURE_FILL = 1e8
"""It is taken for one even if no sample so far had a mask."""
_MOST_FILLS, _LEAST_REPEATS = 2, 8
_ROUNDING = 1e-6


@dataclass(frozen=True, eq=False)
class Fills:
    constants: Sequence[float]
    """Those of a Where, or the zero of a product with a mask."""
    ceilings: Array
    """For each channel, the value under which a mask has been added."""

    @classmethod
    def fit(cls, rows: Array, constants: Sequence[float] = ()) -> Fills:
        """Look for a gap under the values of [rows, channels].

        Where the graph fills in `constants`, later nodes may turn them into others, which repeat.
        """
        if constants:
            distinct, counts = np.unique(rows[np.isfinite(rows)], return_counts=True)
            commonest = np.argsort(-counts)[:_MOST_FILLS]
            repeated = distinct[commonest[counts[commonest] >= _LEAST_REPEATS]]
            constants = list({*constants, *repeated.tolist()})
        values = rows[np.isfinite(rows) & (rows != 0)]
        sizes = np.sort(np.abs(values))
        least = max(_LEAST_FILL, _GAP * float(values.max(initial=0)))
        gaps = np.flatnonzero((sizes[1:] / _GAP > sizes[:-1]) & (sizes[1:] >= least))
        ceiling = -_GAP * float(sizes[gaps[0]]) if gaps.size else -max(least, _SURE_FILL)
        # A channel that is always down there, and varies, holds a quantity with a large offset.
        is_quantity = (rows < ceiling).all(0) & (rows != rows[:1]).any(0)
        return cls(constants, np.where(is_quantity, -np.inf, ceiling))

    def among(self, values: Array) -> Array:
        """Mark the fills in an array whose last axis but one has the channels."""
        marked: Array = values < self.ceilings[:, None]
        for constant in filter(isfinite, self.constants):
            slack = _ROUNDING * abs(constant)
            marked |= (values >= np.float64(constant - slack)) & (
                values <= np.float64(constant + slack)
            )
        return marked
