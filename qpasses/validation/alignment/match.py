"""How a value of the candidate stands for one of the original."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np

from qpasses.base.arrays import Array, is_float, saturating_cast
from qpasses.validation.alignment.grid import Grid
from qpasses.validation.alignment.rescaling import Rescaling


@dataclass(frozen=True)
class Rows:
    """Some rows of a value, as when the padding of a batch is left out."""

    index: str
    """The value of the candidate that lists them."""
    shape: tuple[int, ...]
    """In which the candidate holds them, with -1 for the rows."""
    listed: Array | None = field(default=None, compare=False)
    """What the index holds in the one sample on which matches are guessed."""

    @property
    def width(self) -> int:
        return -prod(self.shape)

    def of(self, array: Array) -> Array:
        assert self.listed is not None
        return array.reshape(-1, self.width)[self.listed].reshape(self.shape)


@dataclass(frozen=True)
class Match:
    """A value of the original, and the steps that lead from it to the candidate's, in order."""

    name: str
    rows: Rows | None = None
    """No finished alignment has a match with these: see `packed`."""
    rescaling: Rescaling | None = None
    """What smoothing or equalization has done to it, and a later layer undoes."""
    shape: tuple[int, ...] | None = None
    order: tuple[int, ...] | None = None
    """Of its axes."""
    grid: Grid | None = None
    """On which its floats become codes."""
    offset: int = 0
    """Added to its codes."""
    dtype: np.dtype[Any] | None = None

    @property
    def is_plain(self) -> bool:
        steps = self.rows, self.rescaling, self.shape, self.order, self.dtype
        return all(step is None for step in steps)

    def transformed(self, values: Sequence[Any]) -> list[Any]:
        """Give the original's values as the candidate would hold them."""
        return list(map(self.encoded, values))

    def encoded(self, value: Any) -> Any:
        value = self.rows.of(value) if self.rows else value
        value = self.rescaling.applied(value) if self.rescaling else value
        value = value if self.shape is None else value.reshape(self.shape)
        value = np.ascontiguousarray(value.transpose(self.order)) if self.order else value
        if self.dtype is None:
            return value
        if is_float(value) and not self.grid:
            return saturating_cast(value, self.dtype)
        codes = self.grid.codes(value) if self.grid else value
        return np.asarray(codes.astype(np.int64) + self.offset).astype(self.dtype)

    def decoded(self, array: Array) -> Array:
        """Give the numbers that the candidate's array stands for, in the original's order."""
        array = self.grid.numbers(array) if self.grid else array
        array = array.transpose(np.argsort(self.order)) if self.order else array
        return self.rescaling.undone(array) if self.rescaling else array

    def rounds(self, value: Any) -> bool:
        """Tell whether the original's value loses digits on its way."""
        return bool(self.grid) or (self.dtype is not None and self.dtype.itemsize < value.itemsize)
