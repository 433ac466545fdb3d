"""How far one model's outputs are from another's, summed a sample at a time, and the budget."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qpasses.base.arrays import Array, is_code, is_float, real
from qpasses.base.options import MAX_DB
from qpasses.runtime.program import Program
from qpasses.samples.completion import has_cache
from qpasses.samples.roles import usage_of

DEFAULT_MIN_SNR, DEFAULT_MAX_KL = 20.0, 0.05
MAX_KL = 1e9
"""It stands for infinity, which JSON lacks."""

_LEAST_VOCABULARY = 1000
_CHUNK = 1 << 17
"""Elements taken at once, so that the float64 copies of a large output stay in the cache."""


def decibels(signal: float, error: float) -> float:
    """Give the SNR for two sums of squares, within ±`MAX_DB`."""
    if not error:
        return MAX_DB
    ratio = signal / error
    return min(max(10 * math.log10(ratio), -MAX_DB), MAX_DB) if ratio > 0 else -MAX_DB


def relative_error(expected: Sequence[Any], actual: Sequence[Any]) -> float:
    """Give the root of a value's `Distance.noise` over samples; infinite if a shape differs.

    Codes count as the numbers that they are, and not as labels.
    """
    distance = Distance("", ranks_rows=False)
    for pair in zip(expected, actual, strict=True):
        distance.add(*(np.atleast_1d(real(v) if is_code(v) else _as_array(v)) for v in pair))
    return math.inf if distance.shape_mismatches else math.sqrt(distance.noise)


@dataclass
class Distance:
    """Running sums for one output, from which each metric follows.

    A NaN in the reference is left out. Any other NaN or infinity that the two do not share is an
    infinite error. Where shapes differ, as with detections, what only one has is error in full.
    """

    name: str
    is_logits: bool = False
    ranks_rows: bool = True
    is_float: bool = False
    signal: float = 0.0
    error: float = 0.0
    elements: int = 0
    unequal: int = 0
    """Of the elements of an output that is not float."""
    non_finite: int = 0
    shape_mismatches: int = 0
    _product: float = 0.0
    _rows: int = 0
    _same_top: int = 0
    _divergence: float = 0.0

    def add(self, reference: Any, candidate: Any) -> None:
        """Take in what the two models gave for one sample."""
        wanted, got = _as_array(reference), _as_array(candidate)
        self.is_float |= is_float(wanted)
        if wanted.shape != got.shape:
            self.shape_mismatches += 1
            wanted, got = _padded_alike(wanted, got)
        self.elements += wanted.size
        if not is_float(wanted):
            self.unequal += int(np.count_nonzero(wanted != got))
        elif wanted.size:
            width = wanted.shape[-1] if wanted.ndim else 1
            wanted, got, step = wanted.reshape(-1, width), got.reshape(-1, width), _CHUNK // width
            for start in range(0, len(wanted), step + 1):
                rows = slice(start, start + step + 1)
                self._add_rows(wanted[rows].astype(np.float64), got[rows].astype(np.float64))

    def merge(self, other: Distance) -> None:
        """Take in the samples that another has seen."""
        self.is_float |= other.is_float
        for name, amount in vars(other).items():
            if not isinstance(amount, str | bool):
                setattr(self, name, getattr(self, name) + amount)

    def _add_rows(self, wanted: Array, got: Array) -> None:
        if self.ranks_rows and wanted.shape[1] > 1:
            self._rows += len(wanted)
            self._same_top += int(np.count_nonzero(wanted.argmax(1) == got.argmax(1)))
            if self.is_logits:
                self._divergence += _divergence(wanted, got)
        if not (finite := np.isfinite(wanted) & np.isfinite(got)).all():
            self.non_finite += int(np.count_nonzero(~finite & ~np.isnan(wanted) & (wanted != got)))
            wanted, got = wanted[finite], got[finite]
        wanted, got = wanted.ravel(), got.ravel()
        difference = wanted - got
        # einsum, since BLAS would wake its threads, and its sums depend on their number.
        self.signal += float(np.einsum("i,i", wanted, wanted))
        self.error += float(np.einsum("i,i", difference, difference))
        self._product += float(np.einsum("i,i", wanted, got))

    @property
    def noise(self) -> float:
        """Error over signal, or for an output that is not float the share that differs."""
        if not self.is_float:
            return self.unequal / max(self.elements, 1)
        if self.non_finite or (self.error and not self.signal):
            return math.inf
        return self.error and self.error / self.signal

    @property
    def snr_db(self) -> float | None:
        return decibels(1.0, self.noise) if self.is_float else None

    @property
    def kl(self) -> float | None:
        """The mean over positions of KL(reference ‖ candidate) in nats, for logits alone."""
        return min(self._divergence / self._rows, MAX_KL) if self.is_logits and self._rows else None

    @property
    def cosine(self) -> float | None:
        lengths = self.signal * (self.error + 2 * self._product - self.signal)
        if lengths <= 0 or self.non_finite:
            return None
        return min(max(self._product / math.sqrt(lengths), -1.0), 1.0)

    @property
    def top1(self) -> float | None:
        """The share of positions whose largest element along the last axis is the same."""
        return self._same_top / self._rows if self._rows else None

    def to_report(self) -> dict[str, Any]:
        """Give `name` and `snr_db`, and each other metric where it applies."""
        optional = {
            "kl": self.kl,
            "cosine": self.cosine,
            "top1": self.top1,
            "equal": None if self.is_float else 1 - self.noise,
            "non_finite": self.non_finite or None,
            "shape_mismatches": self.shape_mismatches or None,
        }
        stated = {key: value for key, value in optional.items() if value is not None}
        return {"name": self.name, "snr_db": self.snr_db} | stated


class Distances:
    """A `Distance` for each output of the reference."""

    def __init__(self, logits: Collection[str] = ()) -> None:
        """`logits` names the outputs whose KL is measured; see `logits_among`."""
        self.logits = logits
        self.outputs: dict[str, Distance] = {}

    def add(self, reference: Mapping[str, Any], candidate: Mapping[str, Any]) -> None:
        """Take in the outputs of one sample. The candidate has each name of the reference."""
        for name, value in reference.items():
            distance = self.outputs.setdefault(name, Distance(name, name in self.logits))
            distance.add(value, candidate[name])

    def merge(self, other: Distances) -> None:
        for name, distance in other.outputs.items():
            self.outputs.setdefault(name, Distance(name, distance.is_logits)).merge(distance)

    def __iter__(self) -> Iterator[Distance]:
        return iter(self.outputs.values())

    @property
    def judged(self) -> list[Distance]:
        """The outputs that an SNR is asked of: the float ones, or all where there is none."""
        return [output for output in self if output.is_float] or list(self)

    @property
    def snr_db(self) -> float:
        """That of the worst output. Labels of which 1% differ count as 20 dB."""
        return decibels(1.0, max((output.noise for output in self.judged), default=0.0))

    @property
    def kl(self) -> float | None:
        return max((output.kl for output in self if output.kl is not None), default=None)

    def to_report(self) -> list[dict[str, Any]]:
        return [output.to_report() for output in self]


@dataclass(frozen=True)
class Budget:
    """The error that is allowed. A limit that is None is not checked."""

    min_snr: float | None = None
    max_kl: float | None = None

    def or_default(self, logits: Collection[str]) -> Budget:
        """Give this budget, or where it is empty the default for a model with these logits."""
        if self != Budget():
            return self
        return Budget(max_kl=DEFAULT_MAX_KL) if logits else Budget(min_snr=DEFAULT_MIN_SNR)

    def spent(self, distances: Distances) -> float:
        """Give the share of the budget that is used. Those of independent errors about add up."""
        shares = [0.0]
        if self.min_snr is not None:
            shares += (output.noise * 10 ** (self.min_snr / 10) for output in distances.judged)
        if self.max_kl is not None and distances.kl:
            shares.append(distances.kl / self.max_kl if self.max_kl else math.inf)
        return max(shares)

    def misses(self, distances: Distances) -> list[str]:
        """Say which outputs miss the budget, a sentence each."""
        return [*self._snr_misses(distances.judged), *self._kl_misses(distances)]

    def _snr_misses(self, outputs: Iterable[Distance]) -> Iterator[str]:
        for output in outputs:
            if self.min_snr is not None and (snr := decibels(1.0, output.noise)) < self.min_snr:
                yield f"output {output.name!r} is at {snr:.1f} dB, below {self.min_snr:g} dB"

    def _kl_misses(self, outputs: Iterable[Distance]) -> Iterator[str]:
        for output in outputs:
            if self.max_kl is not None and output.kl is not None and output.kl > self.max_kl:
                yield f"output {output.name!r} has a KL of {output.kl:.3g}, above {self.max_kl:g}"

    def to_report(self) -> dict[str, float]:
        return {name: limit for name, limit in vars(self).items() if limit is not None}


def logits_among(outputs: Mapping[str, Any], program: Program) -> list[str]:
    """Name a language model's logits, given what the program gave for one sample.

    They have a score for each row of the embedding table at each position. Where the table is
    another or lies outside the model, their name and their width or a cache tell.
    """
    tables = (usage_of(name, program, is_float=False).rows or 0 for name in program.inputs)
    vocabulary = max(tables, default=0)
    is_cached = has_cache(program)

    def is_logits(name: str, value: Any) -> bool:
        if not is_float(value) or value.ndim not in (2, 3):
            return False
        is_named, width = "logit" in name.lower(), value.shape[-1]
        if width == vocabulary:
            return is_named or value.ndim == 3
        return is_named and value.ndim == 3 and (is_cached or width >= _LEAST_VOCABULARY)

    return [name for name, value in outputs.items() if is_logits(name, value)]


def _divergence(wanted: Array, got: Array) -> float:
    """Sum KL over the rows. A token that the reference rules out adds nothing."""
    with np.errstate(invalid="ignore"):
        log_wanted, log_got = _log_softmax(wanted), _log_softmax(got)
        chances = np.exp(log_wanted)
        total = float(np.sum(chances * (log_wanted - log_got), where=chances > 0))
    return math.inf if math.isnan(total) else max(total, 0.0)


def _log_softmax(rows: Array) -> Array:
    shifted: Array = rows - rows.max(1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(1, keepdims=True))
    return shifted


def _as_array(value: Any) -> Array:
    """Make one array of a sequence, a map or an optional value."""
    if isinstance(value, Mapping):
        return np.array([value[key] for key in sorted(value)])
    if isinstance(value, list) and value:
        return np.concatenate([_as_array(item).ravel() for item in value])
    return np.asarray([] if value is None else value)


def _padded_alike(wanted: Array, got: Array) -> tuple[Array, Array]:
    """Give both one shape, with zeros where one of them has nothing."""
    if wanted.ndim != got.ndim:
        wanted, got = wanted.ravel(), got.ravel()
    shape = np.maximum(wanted.shape, got.shape)

    def padded(array: Array) -> Array:
        return np.pad(array, [(0, missing) for missing in shape - array.shape])

    return padded(wanted), padded(got)
