"""Refuse samples that say nothing of the data to come: copies, zeros, a state that never varies."""

from __future__ import annotations

import pickle
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from hashlib import blake2b
from typing import Any

import numpy as np

from qpasses.base.arrays import is_float, real
from qpasses.base.errors import UsageError
from qpasses.quantization.sampling import Subset, is_mask
from qpasses.runtime.messages import Sample

_STATE = re.compile(r"state|hidden|cell|cache|past|memory|^[hc](_?(0|n|in|prev))?$", re.IGNORECASE)
_LARGEST_SETTING = 16
"""An input of more numbers is data, and not a setting that may rightly be zero."""
_DITHER, _LEAST_DITHERED = 0.01, 256
"""A sample is a copy if no number has moved by this share of their spread, and it has this many."""
_RECORD = "`qpasses record` takes them from your program"


class Variety:
    """How the samples differ from each other."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self._count, first = len(samples), samples[0]
        data = {name: value for name, value in first.items() if np.size(value)}
        self._data = {name: value for name, value in data.items() if not is_mask(name)} or data
        self.largest = max(self._data, key=lambda name: np.size(data[name]), default="")
        """The input that holds the most data."""
        self._digests: dict[str, set[bytes]] = defaultdict(set)
        self._nonzero: set[str] = set()
        self._firsts: dict[tuple[bytes, ...], int] = {}
        for at, sample in enumerate(samples):
            own = {
                name: _digest(_snapped(sample[name], first.get(name))) for name in sorted(sample)
            }
            self._firsts.setdefault(tuple(own.values()), at)
            for name, value in sample.items():
                self._digests[name].add(own[name])
                if not isinstance(value, np.ndarray) or value.dtype.kind == "O" or value.any():
                    self._nonzero.add(name)
        self.distinct = Subset(samples, list(self._firsts.values()))
        """Copies are left out, since judging on a copy of a calibration sample would flatter."""

    @property
    def constant_inputs(self) -> list[str]:
        return [name for name, digests in self._digests.items() if len(digests) == 1]

    def without(self, other: Variety) -> Subset:
        """Give the distinct samples that the other lacks."""
        positions = [at for digest, at in self._firsts.items() if digest not in other._firsts]
        return Subset(self.distinct.samples, positions)

    def check(self, least: int, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Raise UsageError unless `least` samples differ. `shapes` are the outputs'."""
        data, largest = self._data, self.largest
        for name, value in sorted(data.items(), key=lambda pair: pair[0] != largest):
            is_zero, is_named = name not in self._nonzero, bool(_STATE.search(name))
            is_data = is_float(value) and value.size > _LARGEST_SETTING
            comes_back = is_float(value) and value.size > 1 and value.shape in shapes.values()
            is_state = comes_back and (is_named or is_zero) and len(data) > 1
            if is_state and (is_zero or name in self.constant_inputs):
                raise UsageError(
                    f"input {name!r} is a state that never varies, so the samples show only a "
                    f"stream's first step; bring the states of a running stream ({_RECORD})"
                )
            if is_zero and (self._nonzero.isdisjoint(data) or (is_data and not is_named)):
                raise UsageError(
                    f"input {name!r} is all zeros in every sample; bring real data ({_RECORD})"
                )
        if (count := len(self.distinct)) < min(least, self._count):
            copied = "one" if count == 1 else f"only {count}"
            raise UsageError(
                f"input {largest!r} hardly varies: the {self._count} samples are copies of "
                f"{copied}; bring at least {least} that differ ({_RECORD})"
            )


def _snapped(value: Any, first: Any) -> Any:
    """Give the first sample's value for one that differs from it by no more than dither."""
    if not is_float(value) or value.size < _LEAST_DITHERED or np.shape(first) != value.shape:
        return value
    some = real(first).ravel()[:: first.size // _LEAST_DITHERED]
    with np.errstate(invalid="ignore", over="ignore"):
        spread, change = np.median(np.abs(some - np.median(some))), np.abs(real(value) - first)
        return first if change.max() < _DITHER * spread else value


def _digest(value: Any) -> bytes:
    is_plain = isinstance(value, np.ndarray) and value.dtype.kind != "O"
    content = repr(value.shape).encode() + value.tobytes() if is_plain else pickle.dumps(value)
    return blake2b(content, digest_size=16).digest()
