"""A value of the candidate and the value of the original that may stand in for it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qpasses.execution import tensors
from qpasses.graph.constants import Array

_SIGN_SHIFT = {1: 128, 2: 32768}
_MAX_PERMUTED_RANK = 5


@dataclass(frozen=True)
class Twin:
    """Codes may have the other signedness, or sit in floats; any tensor, another layout."""

    origin: str
    dtype: np.dtype[Any] | None = None
    offset: int = 0
    order: tuple[int, ...] | None = None
    shapes: tuple[tuple[int, ...], ...] | None = None
    """For each sample."""

    @property
    def is_plain(self) -> bool:
        return self == Twin(self.origin)

    def arranged(self, values: Sequence[Any]) -> list[Any]:
        """The original's values in the candidate's layout and signedness."""
        if self.order:
            values = [np.ascontiguousarray(one.transpose(self.order)) for one in values]
        if self.shapes:
            values = [
                one.reshape(shape) if one.size == np.prod(shape) else one
                for one, shape in zip(values, self.shapes, strict=True)
            ]
        if self.offset:
            values = [np.asarray(one.astype(np.float32) + self.offset) for one in values]
        return list(values)

    def fed(self, values: Sequence[Any]) -> list[Any]:
        """The same, in the candidate's type."""
        arranged = self.arranged(values)
        return arranged if self.dtype is None else [_cast(one, self.dtype) for one in arranged]


def possible_twins(origin: str, expected: Sequence[Any], actual: Sequence[Any]) -> Iterator[Twin]:
    """Each way in which the one value could be the other, the plainest first."""
    wanted, got = expected[0], actual[0]
    if not isinstance(wanted, np.ndarray) or not isinstance(got, np.ndarray):
        yield Twin(origin)
        return
    if any(np.size(one) != np.size(other) for one, other in zip(expected, actual, strict=True)):
        return
    dtype, offset = None, 0
    if wanted.dtype != got.dtype:
        codes = [one for one in (wanted, got) if tensors.is_code(one)]
        if not codes or not all(one.dtype.kind in "iuf" for one in (wanted, got)):
            return
        if not all(map(_holds_whole_numbers, (*expected, *actual))):
            return
        shift = _SIGN_SHIFT[codes[0].itemsize]
        apart = (got.sum(dtype=np.float64) - wanted.sum(dtype=np.float64)) / max(got.size, 1)
        dtype, offset = got.dtype, min((0, shift, -shift), key=lambda one: abs(apart - one))
        if abs(apart - offset) > 1:
            return
    for order, shapes in _layouts(expected, actual):
        yield Twin(origin, dtype, offset, order, shapes)


def _holds_whole_numbers(array: Array) -> bool:
    """Floats that do not are no codes, however near to some they lie."""
    return array.dtype.kind != "f" or bool((array == np.rint(array)).all())


def _layouts(
    expected: Sequence[Array], actual: Sequence[Array]
) -> Iterator[tuple[tuple[int, ...] | None, tuple[tuple[int, ...], ...] | None]]:
    shapes = tuple(one.shape for one in actual)
    yield None, None if shapes == tuple(one.shape for one in expected) else shapes
    rank = expected[0].ndim
    if rank <= _MAX_PERMUTED_RANK and all(one.ndim == rank for one in expected):
        for order in itertools.islice(itertools.permutations(range(rank)), 1, None):
            if shapes == tuple(one.transpose(order).shape for one in expected):
                yield order, None


def _cast(array: Array, dtype: np.dtype[Any]) -> Array:
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        array = np.asarray(np.clip(array.astype(np.float64), limits.min, limits.max))
    return array.astype(dtype)
