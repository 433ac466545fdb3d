"""The metric of numbers: each part of an output at its own scale, and about its own mean."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import ceil

import numpy as np

from qpasses.base.arrays import Array, real
from qpasses.metrics.fills import Fills
from qpasses.metrics.heads import Kind, Segment
from qpasses.metrics.metric import Metric, Reading, by_channel, ratio, squares

WIDE = 32
"""This many channels are a vector that is used as a whole, and not as separate quantities."""
_LEAST_ROWS = 4
"""Fewer say nothing of a channel's mean."""
_OFFSET, _FEATURES_OFFSET = 4, 10
"""A vector is centred if that divides its energy by more. Embeddings share a direction by nature,
and their users' cosines include it."""
_MIXED, _MIXED_WIDE, _LOUD = 10, 30, 100
"""Ratios of variance that mean other units: of any two channels, of the deciles of many, and of
one to the median of many."""
_BAND = 4
"""Many channels in mixed units are grouped in bands of this ratio of variance."""
_CONSTANT = 1e-12
"""A channel whose variance is less of its energy varies by float rounding alone."""
_QUIETEST = 1e-4
"""A sample is judged at its own level down to this share of the usual one; below is silence."""
_SKEW = 3
"""The usual level is the mean, unless loud samples put that further than this over the median."""
_WORST_SHARE, _WORST_SLACK = 0.1, 4
"""The worst tenth of the samples may have this many times the noise, as Gaussian errors do."""
_PEAK, _PRIOR_PEAKS = 5, 4
"""A peak is this many deviations from the mean. Some unharmed ones are added: one proves little."""


@dataclass(frozen=True, eq=False)
class Parts(Metric):
    """Groups the channels along one axis. Mask fills are no signal, but must stay in place."""

    is_numeric = True

    axis: int | None
    fills: Fills
    means: Array
    members: Array
    """[channels, parts], with a one where a channel belongs."""
    levels: Array
    """The usual square of an element, for each part."""
    gains: Array
    """How much of each part's variance the layers add to a residual, as its inverse."""
    is_absolute: Array
    """Probabilities have one scale for all samples."""

    @classmethod
    def fit(
        cls,
        rows: Sequence[Array],
        axis: int | None,
        segments: Sequence[Segment],
        constants: Sequence[float],
        residual: tuple[Array, Array] | None = None,
    ) -> Parts:
        """Fit to the reference's [rows, channels] of each sample.

        `residual` has the variances, by channel, of a sum and of the layers' term in it.
        """
        pooled = np.concatenate(rows).astype(np.float64)
        fills = Fills.fit(pooled, constants)
        values = np.ma.masked_where(fills.among(pooled.T).T | ~np.isfinite(pooled), pooled)
        means, variances = values.mean(0).filled(0), values.var(0).filled(0)
        energies = variances + means**2
        variances[(variances < _CONSTANT * energies) | (values.count(0) < _LEAST_ROWS)] = 0
        groups, centres, gains, is_absolute, start = [], np.zeros_like(means), [], [], 0
        for segment in segments:
            own = np.arange(start, start := start + segment.size)
            for group, is_centred in _grouped(segment.kind, variances[own], energies[own]):
                channels = own[group]
                total, term = (v[channels].sum() for v in residual) if residual else (1, 1)
                gain = total / term if total > _OFFSET * term > 0 else 1
                if (is_centred or gain > 1) and variances[channels].any():
                    centres[channels] = means[channels]
                elif not variances[channels].any() and np.ptp(means[channels]) and own.size > 2:
                    centres[channels] = np.median(means[channels])  # All that one row can tell.
                groups.append(channels)
                gains.append(gain)
                is_absolute.append(segment.kind in (Kind.SIGMOID, Kind.SOFTMAX))
        members = np.zeros((len(means), len(groups)))
        for number, channels in enumerate(groups):
            members[channels, number] = 1
        each = np.split(np.square(values - centres), np.cumsum([len(r) for r in rows])[:-1])
        levels = [_usual([sample[:, channels] for sample in each]) for channels in groups]
        return cls(axis, fills, centres, members, *map(np.array, (levels, gains, is_absolute)))

    def record(self, wanted: Array, got: Array) -> Array:
        """Give for each part: signal, error, the same of its peaks, and the rows' mean noise."""
        fits = self.axis is None or wanted.shape[self.axis :][:1] == self.means.shape
        if not wanted.size or not fits:
            return np.zeros((5, len(self.levels)))
        wanted, got = by_channel(real(wanted), self.axis), by_channel(real(got), self.axis)
        with np.errstate(invalid="ignore", over="ignore"):
            errors, centred = wanted - got, wanted - self.means[:, None].astype(wanted.dtype)
        counts = np.full(wanted.shape[::2], wanted.shape[1] * wanted.shape[3])
        is_fill, is_finite = self.fills.among(wanted), np.isfinite(errors)
        if (is_blank := is_fill | ~is_finite).any():
            errors[(is_fill & self.fills.among(got)) | ~is_finite] = centred[is_blank] = 0
            wanted, counts = np.where(is_blank, 0, wanted), counts - is_blank.sum((1, 3))
        signal, error = squares(centred) @ self.members, squares(errors) @ self.members
        # A quiet row is far from the mean of loud ones, but no louder for that.
        own = np.minimum(signal, squares(wanted) @ self.members) if self.means.any() else signal
        counts = counts @ self.members
        floor = np.where((counts < WIDE) | self.is_absolute, 1, _QUIETEST) * self.levels
        noise = ratio(error, np.maximum(own, floor * np.maximum(counts, 1))).mean(0)
        limits = _PEAK * np.sqrt(self.members @ self.levels)
        at = np.unravel_index(np.flatnonzero(np.abs(centred) > limits[:, None]), centred.shape)
        peaks = (
            np.bincount(at[2], np.square(v[at], dtype=float), len(limits)) @ self.members
            for v in (centred, errors)
        )
        return np.stack([signal.sum(0), error.sum(0), *peaks, noise])

    def readings(self, records: Array) -> Iterator[Reading]:
        signal, error, peak_signal, peak_error, _ = records.sum(0)
        each = np.where(self.is_absolute | (self.levels == 0), 0, np.sort(records[:, 4], axis=0))
        for words, noise, errors in (
            ("{}", ratio(error, signal), records[:, 1]),
            ("{} of the typical sample", each.mean(0), records[:, 4]),
            ("{} of the worst samples", _worst(each) / _WORST_SLACK, records[:, 4]),
            (
                "the peaks of {}",
                ratio(peak_error, peak_signal + _PRIOR_PEAKS * _PEAK**2 * self.levels),
                records[:, 3],
            ),
        ):
            worst = int(np.argmax(noise := noise * self.gains))
            yield Reading(float(noise[worst]), words.format(self._name(worst)), errors[:, worst])

    def _name(self, part: int) -> str:
        channels = np.flatnonzero(self.members[:, part])
        first, last, count = channels[0], channels[-1], len(channels)
        if count == len(self.means):
            if self.gains[part] > 1:
                return "the residual"
            return "the variation" if self.means.any() else "the values"
        if count == 1:
            return f"channel {first}"
        if count == last - first + 1:
            return f"channels {first} to {last}"
        return f"channel {first} and {count - 1} like it"


def _grouped(kind: Kind, variances: Array, energies: Array) -> Iterator[tuple[Array, bool]]:
    """Yield a mask for each part of a segment, and whether the part is centred."""
    is_wide, live = len(variances) >= WIDE, variances[variances > 0]
    bands = np.zeros(len(variances))
    if is_wide and kind is Kind.FEATURES and live.size:
        is_loud = energies > _LOUD * np.median(energies[energies > 0])
        rest = ~is_loud
        yield rest, energies[rest].sum() > _FEATURES_OFFSET * variances[rest].sum()
        yield from [(is_loud, False)] if is_loud.any() else ()
        return
    if is_mixed := live.size > 0 and _has_mixed_units(kind, live, is_wide):
        sizes = np.maximum(variances, live.min())  # A constant channel goes with the quietest.
        bands = np.log(sizes / live.max()) // np.log(_BAND) if is_wide else sizes
    is_offset = energies.sum() > _OFFSET * variances.sum()
    for band in np.unique(bands):
        yield bands == band, is_mixed or is_offset or not is_wide


def _has_mixed_units(kind: Kind, variances: Array, is_wide: bool) -> bool:
    if kind in (Kind.SCALED, Kind.SIGMOID, Kind.SOFTMAX, Kind.LOGITS):
        return kind is Kind.SCALED
    if not is_wide:
        return bool(variances.max() > _MIXED * variances.min())
    least, low, median, high, most = np.quantile(variances, [0, 0.1, 0.5, 0.9, 1])
    return bool(high > _MIXED_WIDE * low or most > _LOUD * median or median > _LOUD**2 * least)


def _usual(samples: Sequence[Array]) -> float:
    """Give the usual size of an element, from a masked array for each sample."""
    levels = [level for sample in samples if (level := np.ma.filled(sample.mean(), 0)) > 0]
    return float(min(np.mean(levels), _SKEW * np.median(levels))) if levels else 0.0


def _worst(ascending: Array) -> Array:
    return np.asarray(ascending[-ceil(_WORST_SHARE * len(ascending)) :].mean(0))
