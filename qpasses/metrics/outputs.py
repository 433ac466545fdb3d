"""How far one model's outputs are from another's, summed a sample at a time, and the budget."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qpasses.base.arrays import Array, is_code, is_float, real
from qpasses.base.options import MAX_DB
from qpasses.metrics.classes import Divergence, Top1
from qpasses.metrics.metric import Metric, Reading
from qpasses.runtime.program import Program
from qpasses.samples.completion import has_cache
from qpasses.samples.roles import usage_of

DEFAULT_MIN_SNR, DEFAULT_MAX_KL = 20.0, 0.05

_LEAST_VOCABULARY = 1000
_NOTICEABLE = 1.01
"""A part whose noise is no further above that of the whole output is not worth naming."""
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
    distance = Distance("")
    for pair in zip(expected, actual, strict=True):
        distance.add(*(np.atleast_1d(real(v) if is_code(v) else as_array(v)) for v in pair))
    return math.inf if distance.shape_mismatches else math.sqrt(distance.noise)


@dataclass
class Distance:
    """The plain sums of squares of one output, and the records of its metrics.

    A NaN in the reference is left out. Any other NaN or infinity that the two do not share is an
    infinite error. Where shapes differ, as with detections, what only one has is error in full.
    """

    name: str
    is_logits: bool = False
    metrics: Sequence[Metric] = ()
    is_float: bool = False
    """It holds quantities, and not labels."""
    signal: float = 0.0
    non_finite: int = 0
    shape_mismatches: int = 0
    errors: list[float] = field(default_factory=list)
    """Of each sample: the sum of squares, or how many labels differ."""
    sizes: list[int] = field(default_factory=list)
    _product: float = 0.0
    _records: list[list[Array]] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.is_logits:
            self.metrics = list(dict.fromkeys([Divergence(), Top1(), *self.metrics]))

    def add(self, reference: Any, candidate: Any) -> None:
        """Take in what the two models gave for one sample."""
        wanted, got = as_array(reference), as_array(candidate)
        if wanted.size or not self.sizes:  # An empty sequence has no type.
            self.is_float = is_float(wanted) or any(m.is_numeric for m in self.metrics)
        if wanted.shape != got.shape:
            self.shape_mismatches += 1
            wanted, got = _padded_alike(wanted, got)
        self.sizes.append(wanted.size)
        self._records.append([metric.record(wanted, got) for metric in self.metrics])
        if not self.is_float:
            self.errors.append(np.count_nonzero(wanted != got) * 1.0)
            return
        wanted, got = wanted.ravel(), got.ravel()
        chunks = (slice(start, start + _CHUNK) for start in range(0, wanted.size, _CHUNK))
        self.errors.append(sum(self._add_numbers(wanted[at], got[at]) for at in chunks))

    def merge(self, other: Distance) -> None:
        """Take in the samples that another has seen."""
        self.is_float |= other.is_float
        for name, amount in vars(other).items():
            if name != "metrics" and not isinstance(amount, str | bool):
                setattr(self, name, getattr(self, name) + amount)

    def _add_numbers(self, wanted: Array, got: Array) -> float:
        wanted, got = wanted.astype(np.float64), got.astype(np.float64)
        if not (finite := np.isfinite(wanted) & np.isfinite(got)).all():
            self.non_finite += int(np.count_nonzero(~finite & ~np.isnan(wanted) & (wanted != got)))
            wanted, got = wanted[finite], got[finite]
        difference = wanted - got
        # einsum, since BLAS would wake its threads, and its sums depend on their number.
        self.signal += float(np.einsum("i,i", wanted, wanted))
        self._product += float(np.einsum("i,i", wanted, got))
        return float(np.einsum("i,i", difference, difference))

    def records(self, metric: Metric) -> Array:
        """Give one of its metrics' records, a row for each sample."""
        at = self.metrics.index(metric)
        return np.stack([sample[at] for sample in self._records])

    @property
    def error(self) -> float:
        return float(sum(self.errors))

    @property
    def noise(self) -> float:
        """Error over signal of the whole, or for labels the share that differs."""
        if not self.is_float:
            return self.error / max(sum(self.sizes), 1)
        if self.non_finite or (self.error and not self.signal):
            return math.inf
        return self.error and self.error / self.signal

    @property
    def worst(self) -> Reading:
        """The reading that an SNR budget is held against. It is never better than `noise`."""
        whole = Reading(self.noise, "", np.divide(self.errors, np.maximum(self.sizes, 1)))
        parts = (one for metric in self.metrics for one in metric.readings(self.records(metric)))
        part = max(parts, key=lambda one: one.noise, default=whole)
        return part if part.noise > whole.noise * _NOTICEABLE else whole

    @property
    def figures(self) -> dict[str, float]:
        found = (metric.figures(self.records(metric)) for metric in self.metrics)
        return {key: value for figures in found for key, value in figures.items()}

    @property
    def snr_db(self) -> float | None:
        return decibels(1.0, self.noise) if self.is_float else None

    @property
    def kl(self) -> float | None:
        return self.figures.get("kl") if self.is_logits else None

    @property
    def cosine(self) -> float | None:
        lengths = self.signal * (self.error + 2 * self._product - self.signal)
        if lengths <= 0 or self.non_finite:
            return None
        return min(max(self._product / math.sqrt(lengths), -1.0), 1.0)

    def to_report(self) -> dict[str, Any]:
        """Give `name` and `snr_db`, and each other figure where it applies."""
        worst = self.worst
        optional = self.figures | {
            "cosine": self.cosine,
            "equal": None if self.is_float else 1 - self.noise,
            "judged_db": decibels(1.0, worst.noise),
            "part": worst.part or None,
            "non_finite": self.non_finite or None,
            "shape_mismatches": self.shape_mismatches or None,
        }
        stated = {key: value for key, value in optional.items() if value is not None}
        return {"name": self.name, "snr_db": self.snr_db} | stated


class Distances:
    """A `Distance` for each output of the reference. Get one from `Measure.distances`.

    Without `metrics` each output is judged only as a whole, in which a loud part hides the rest.
    """

    def __init__(
        self, logits: Collection[str] = (), metrics: Mapping[str, Sequence[Metric]] | None = None
    ) -> None:
        """`logits` names the outputs whose KL is measured; see `logits_among`."""
        self.logits, self._metrics = logits, metrics or {}
        self.outputs: dict[str, Distance] = {}

    def add(self, reference: Mapping[str, Any], candidate: Mapping[str, Any]) -> None:
        """Take in the outputs of one sample. The candidate has each name of the reference."""
        for name, value in reference.items():
            empty = Distance(name, name in self.logits, self._metrics.get(name, ()))
            self.outputs.setdefault(name, empty).add(value, candidate[name])

    def merge(self, other: Distances) -> None:
        for name, distance in other.outputs.items():
            empty = Distance(name, distance.is_logits, distance.metrics)
            self.outputs.setdefault(name, empty).merge(distance)

    def __iter__(self) -> Iterator[Distance]:
        return iter(self.outputs.values())

    @property
    def judged(self) -> list[Distance]:
        """The outputs that `snr_db` is about: the float ones, or all where there is none."""
        return [output for output in self if output.is_float] or list(self)

    @property
    def snr_db(self) -> float:
        """That of the worst output as a whole. Labels of which 1% differ count as 20 dB."""
        return decibels(1.0, max((output.noise for output in self.judged), default=0.0))

    @property
    def noise(self) -> float:
        """That of the worst part of any output."""
        return max((output.worst.noise for output in self), default=0.0)

    @property
    def kl(self) -> float | None:
        return max((output.kl for output in self if output.kl is not None), default=None)

    def to_report(self) -> list[dict[str, Any]]:
        return [output.to_report() for output in self]


@dataclass(frozen=True)
class Charge:
    """What one output takes of the budget."""

    share: float
    output: str
    errors: Array
    """Of each sample."""
    miss: str
    """What to say if the share is over 1."""


@dataclass(frozen=True)
class Budget:
    """The error that is allowed. A limit that is None is not checked.

    Labels of which 1% differ count as 20 dB. With a KL alone, that share of them may differ,
    and the other outputs that have metrics get the default SNR.
    """

    min_snr: float | None = None
    max_kl: float | None = None

    def or_default(self, logits: Collection[str]) -> Budget:
        """Give this budget, or where it is empty the default for a model with these logits."""
        if self != Budget():
            return self
        return Budget(max_kl=DEFAULT_MAX_KL) if logits else Budget(min_snr=DEFAULT_MIN_SNR)

    def charges(self, distances: Distances) -> list[Charge]:
        """List what each limit takes of each output, the largest share first."""
        found = (charge for output in distances for charge in self._charges(output))
        return sorted(found, key=lambda charge: -charge.share)

    def spent(self, distances: Distances) -> float:
        """Give the share of the budget that is used. Those of independent errors about add up."""
        return max((charge.share for charge in self.charges(distances)), default=0.0)

    def misses(self, distances: Distances) -> list[str]:
        """Say which outputs miss the budget, a sentence each."""
        return [charge.miss for charge in self.charges(distances) if charge.share > 1]

    def _charges(self, output: Distance) -> Iterator[Charge]:
        name, least, most = output.name, self.min_snr, self.max_kl
        if most is not None and (kl := output.kl) is not None:
            miss = f"output {name!r} has a KL of {kl:.3g}, above {most:g}"
            share = kl and (kl / most if most else math.inf)
            totals, positions = output.records(Divergence()).T
            yield Charge(share, name, totals / np.maximum(positions, 1), miss)
        if least is None and most is not None and not output.is_float:
            least = round(decibels(1.0, most), 1)
        elif least is None and most is not None and output.metrics and not output.is_logits:
            least = DEFAULT_MIN_SNR
        if least is not None:
            noise, part, errors = output.worst
            where = f" in {part}" if part else ""
            miss = f"output {name!r} is at {decibels(1.0, noise):.1f} dB{where}, below {least:g} dB"
            yield Charge(noise * 10 ** (least / 10), name, errors, miss)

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


def as_array(value: Any) -> Array:
    """Make one array of a sequence, a map or an optional value."""
    if isinstance(value, Mapping):
        return np.array([value[key] for key in sorted(value)])
    if isinstance(value, list) and value and isinstance(value[0], Mapping):
        return np.stack([as_array(item) for item in value])
    if isinstance(value, list) and value:
        return np.concatenate([as_array(item).ravel() for item in value])
    return np.asarray([] if value is None else value)


def _padded_alike(wanted: Array, got: Array) -> tuple[Array, Array]:
    """Give both one shape, with zeros where one of them has nothing."""
    if wanted.ndim != got.ndim:
        wanted, got = wanted.ravel(), got.ravel()
    shape = np.maximum(wanted.shape, got.shape)

    def padded(array: Array) -> Array:
        return np.pad(array, [(0, missing) for missing in shape - array.shape])

    return padded(wanted), padded(got)
