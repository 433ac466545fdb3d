"""Numbers for one input, given its usage."""

from __future__ import annotations

import math
import zlib
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
import onnx_ir as ir

from qpasses.base.arrays import Array, finite_values
from qpasses.ops import Role
from qpasses.samples.roles import Quantizer, Usage

_SPREADS = (0.5, 0.2, 3.0, 12.0)
"""The standard deviation of plain floats, by sample. Only a small model gets to the wide ones."""
_TIES, _SATURATING = 0.2, 0.05
_WORDS = np.array(["the", "Quick", "fox", "", "42", "naïve words"], object)


class Extreme(Enum):
    """A part of an input's domain that plain samples leave out."""

    NEGATIVE_INDICES = auto()
    LEFT_PADDING = auto()
    HOLES = auto()
    """In a mask."""
    NOTHING = auto()
    """A row of a mask that hides everything, and integers that are 0."""
    LARGE_INTEGERS = auto()
    """Beyond what float32 and, for int64, what int32 holds, as timestamps and hashes are."""
    MARKS = auto()
    """Each number that the input is compared with, and its neighbours."""


@dataclass(frozen=True)
class Draw:
    """One tensor to fill."""

    name: str
    dtype: ir.DataType
    shape: tuple[int, ...]
    usage: Usage
    sample: int = 0
    length: int = 1
    """Of the sequences that a length input describes."""
    tame: bool = False
    """Keep to small positive numbers, which nearly any operator takes."""

    def array(self) -> Array:
        rng = np.random.default_rng([zlib.crc32(self.name.encode()), self.sample])
        return np.asarray(self._numbers(rng)).reshape(self.shape).astype(self.dtype.numpy())

    def at(self, extreme: Extreme, plain: Array) -> Array | None:
        """Give a plain array moved to the extreme; None if this input has no such extreme."""
        role, usage, rng = self.usage.role, self.usage, np.random.default_rng(extreme.value)
        is_mask = role == Role.MASK and plain.ndim > 1
        is_number = role <= Role.FACTOR and plain.dtype.kind in "iu" and plain.itemsize >= 4
        marks = [mark for mark in usage.marks if abs(mark) < 2**31]
        match extreme:
            case Extreme.NEGATIVE_INDICES if usage.rows and plain.dtype.kind == "i":
                moved = np.where(plain % 2, plain - usage.rows, plain)
                moved.flat[:1] = -1
            case Extreme.LEFT_PADDING if is_mask:
                moved = plain[..., ::-1]
            case Extreme.HOLES if is_mask:
                moved = np.broadcast_to(np.arange(plain.shape[-1]) % 3 != 1, plain.shape)
            case Extreme.NOTHING if is_mask or is_number:
                moved = plain.copy()
                moved[slice(-1, None) if is_mask else ...] = 0
            case Extreme.LARGE_INTEGERS if is_number:
                bits = 8 * plain.itemsize * 13 // 16
                moved = rng.integers(-(2**bits) * (plain.dtype.kind == "i"), 2**bits, plain.shape)
            case Extreme.MARKS if marks and role <= Role.FACTOR and plain.dtype.kind in "fiu":
                around = (0,) if plain.dtype.kind == "f" else (0, -1, 1)
                moved = np.resize([mark + step for step in around for mark in marks], plain.shape)
            case _:
                return None
        return np.array(moved, order="C").astype(plain.dtype)

    @property
    def _size(self) -> int:
        return math.prod(self.shape)

    def _numbers(self, rng: np.random.Generator) -> Array:
        role = self.usage.role
        if self._is_categorical:
            choices = np.array(self.usage.choices, object)
            return choices[(np.arange(self._size) + self.sample) % len(choices)]
        if self.dtype == ir.DataType.STRING:
            return rng.choice(_WORDS, self._size)
        if role == Role.MASK and len(self.shape) > 1:
            return self._mask()
        if self.dtype == ir.DataType.BOOL:
            return (
                rng.random(self._size) < 0.5 if self._size != 1 else np.array(self.sample % 2 == 0)
            )
        if role == Role.INDEX:
            return _spanning(self.usage.rows or (1 if self.tame else 2), self._size, rng)
        if role in (Role.MASK, Role.LENGTH, Role.LAST_POSITION) and self.dtype.is_integer():
            lengths = _lengths(self._size, 1 if role == Role.MASK else self.length, self.sample)
            return np.full(self._size, self.length - 1) if role == Role.LAST_POSITION else lengths
        if role == Role.COUNT:
            return np.ones(self._size) if self.tame else rng.integers(2, 4, self._size)
        return self._integers(rng) if self.dtype.is_integer() else self._floats(rng)

    @property
    def _is_categorical(self) -> bool:
        """A tensor that is compared with one number, such as a padding token, holds others too."""
        usage, is_text = self.usage, self.dtype == ir.DataType.STRING
        if (
            not usage.choices
            or is_text != isinstance(usage.choices[0], str)
            or usage.role != Role.DATA
        ):
            return False
        is_selector = (
            self._size == 1
            and self.dtype.is_integer()
            and self.sample < len(usage.choices) + self.tame
        )
        return (
            is_text
            or is_selector
            or (len(usage.choices) > 1 and self.dtype.is_integer() and not self.tame)
        )

    def _mask(self) -> Array:
        """Ones, then padding."""
        width = self.shape[-1]
        lengths = _lengths(math.prod(self.shape[:-1]), width, self.sample)
        return np.arange(width) < lengths[:, None]

    def _integers(self, rng: np.random.Generator) -> Array:
        low, high = int(self.dtype.min), int(self.dtype.max)
        if self.usage.role == Role.POSITIVE:
            return rng.integers(1, min(high, 7), self._size, endpoint=True)
        if self.tame:
            return rng.integers(0, 2, self._size) if self._size != 1 else np.array(self.sample % 2)
        if self.dtype.bitwidth <= 8:
            return self._cycling(np.arange(low, high + 1))
        if self.dtype.bitwidth > 16:
            reach = 2**15 if self.usage.role == Role.CODES else 10 ** (1 + self.sample % 3)
            low, high = max(low, -reach), reach
        return low + _spanning(high - low + 1, self._size, rng)

    def _floats(self, rng: np.random.Generator) -> Array:
        usage = self.usage
        if self.dtype.bitwidth <= 8:
            return self._cycling(finite_values(self.dtype.numpy()))
        if self.tame or usage.role == Role.POSITIVE:
            return rng.uniform(*((0.8, 1.0) if self.tame else (0.8, 1.25)), self._size)
        if usage.grid is not None:
            return _around(usage.grid, self.shape, rng)
        spread = _SPREADS[self.sample % len(_SPREADS)]
        precision = np.float64 if self.dtype.bitwidth > 32 else np.float32
        drawn: Array = rng.standard_normal(self._size, precision) * spread
        if spread > 1:  # Halves are ties for Round, and the usual bounds of Clip and comparisons.
            drawn = np.where(rng.random(self._size) < _TIES, np.round(2 * drawn) / 2, drawn)
        return drawn

    def _cycling(self, codes: Array) -> Array:
        """Shuffled codes, each sample going on where the last one stopped."""
        shuffled = np.random.default_rng(zlib.crc32(self.name.encode())).permutation(codes)
        first = np.roll(shuffled, -self.sample * self._size)[: self._size]
        rng = np.random.default_rng([zlib.crc32(self.name.encode()), self.sample])
        return np.concatenate([first, rng.choice(codes, self._size - first.size)])


def _lengths(rows: int, longest: int, sample: int) -> Array:
    """One full row and shorter ones. A lone row is full in every other sample."""
    if rows == 1:
        return np.array([longest - (longest + 1) // 3 * (sample % 2)])
    return np.ceil(np.linspace(longest, longest / 2, rows)).astype(np.int64)


def _spanning(rows: int, count: int, rng: np.random.Generator) -> Array:
    """One index from each of `count` equal stretches of a table, and both its ends."""
    indices = ((np.arange(count) + rng.random(count)) * rows / max(count, 1)).astype(np.int64)
    if count > 3:
        indices[[0, -1]] = 0, rows - 1
    return rng.permutation(indices)


def _around(grid: Quantizer, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Floats over a quantizer's whole range, some on its ties and some beyond its ends."""
    dtype, size = grid.zero_point.dtype, math.prod(shape)
    channel = _channels(grid, shape, rng)
    chance = rng.random(size, np.float32)
    fraction = np.where(chance < _TIES, np.float32(0.5), rng.random(size, np.float32))
    if (limits := ir.DataType.from_numpy(dtype)).is_integer():
        steps = rng.integers(int(limits.min), int(limits.max), size, np.int32) + fraction
        steps -= grid.zero_point.astype(np.float64)[channel]
        reach = float(limits.max - limits.min)
    else:
        values = finite_values(dtype)
        below = rng.integers(0, values.size - 1, size)
        steps = values[below] + fraction * np.diff(values)[below]
        reach = values[-1]
    steps += (chance > 1 - _SATURATING) * rng.choice([-reach, reach], size)
    result: Array = steps * grid.scale[channel]
    return result


def _channels(grid: Quantizer, shape: tuple[int, ...], rng: np.random.Generator) -> Array | int:
    """For each element, the scale that it meets; any one of them where that is not plain."""
    count = grid.scale.size
    if count == 1:
        return 0
    if not -len(shape) <= grid.axis < len(shape) or shape[grid.axis] != count:
        return rng.integers(0, count, math.prod(shape))
    return np.broadcast_to(np.indices(shape, sparse=True)[grid.axis], shape).ravel()
