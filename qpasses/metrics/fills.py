"""Tell the numbers that a mask writes from those that a layer computes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qpasses.base.arrays import Array

_GAP = 8
"""Masked values lie this many times further below zero than any other lies from it."""
_LEAST_FILL = 50
"""A smaller one would not silence a logit."""
_SURE_FILL = 1e8


@dataclass(frozen=True, eq=False)
class Fills:
    constants: Sequence[float]
    """Those of a Where."""
    ceilings: Array
    """For each channel, the value under which a mask has been added."""

    @classmethod
    def fit(cls, rows: Array, constants: Sequence[float]) -> Fills:
        """Look for a gap under the values of [rows, channels]."""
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
        for constant in self.constants:
            marked |= values == constant
        return marked
