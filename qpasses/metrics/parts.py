"""The metric of numbers: each part of an output at its own scale, and about its own mean."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import ceil

import numpy as np

from qpasses.base.arrays import Array, real
from qpasses.metrics.fills import Fills
from qpasses.metrics.grouping import OFFSET, WIDE, grouped
from qpasses.metrics.heads import Kind, Segment
from qpasses.metrics.metric import Metric, Reading, by_channel, ratio, squares

_QUIETEST = 1e-4
"""A sample is judged at its own level down to this share of the usual one; below is silence."""
_SKEW = 10
"""The usual level is the mean, unless loud samples put that further than this over the median."""
_WORST_SHARE, _WORST_SLACK = 0.1, 4
"""The worst tenth of the samples may have this many times the noise, as Gaussian errors do."""
_PEAK_SLACK = 2
"""Peaks are few, and so their noise varies."""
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
    weights: Array
    """Of each part's noise: above 1 where the layers only add a residual to something else."""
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
        groups, centres, weights, is_absolute, start = [], np.zeros(pooled.shape[1]), [], [], 0
        for segment in segments:
            own = np.arange(start, start := start + segment.size)
            for group in grouped(segment.kind, values[:, own]):
                groups.append(channels := own[group.channels])
                centres[channels], weight = group.centres, group.weight
                total, term = (v[channels].sum() for v in residual) if residual else (1, 1)
                if total > OFFSET * term > 0:
                    centres[channels], weight = values[:, channels].mean(0).filled(0), total / term
                weights.append(weight)
                is_absolute.append(segment.kind in (Kind.SIGMOID, Kind.SOFTMAX))
        members = np.zeros((len(centres), len(groups)))
        for number, channels in enumerate(groups):
            members[channels, number] = 1
        each = np.split(np.square(values - centres), np.cumsum([len(r) for r in rows])[:-1])
        levels = [_usual([sample[:, channels] for sample in each]) for channels in groups]
        return cls(axis, fills, centres, members, *map(np.array, (levels, weights, is_absolute)))

    def record(self, wanted: Array, got: Array) -> Array:
        """Give for each part: signal, error, the same of its peaks, rows' noise, and size."""
        fits = self.axis is None or wanted.shape[self.axis :][:1] == self.means.shape
        if not wanted.size or not fits:
            return np.zeros((6, len(self.levels)))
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
        return np.stack([signal.sum(0), error.sum(0), *peaks, noise, counts.sum(0)])

    def readings(self, records: Array) -> Iterator[Reading]:
        signals, errors, peak_signals, peak_errors, noises, sizes = records.swapaxes(0, 1)
        # A few numbers may all lie near the mean by chance, and the worst of them far from it.
        least = np.where(sizes.sum(0) < WIDE, self.levels * sizes.sum(0), 0)
        pooled = ratio(errors.sum(0), np.maximum(signals.sum(0), least))
        each = np.where(self.is_absolute | (self.levels == 0), 0, np.sort(noises, axis=0))
        tail = each[-ceil(_WORST_SHARE * len(each)) :].mean(0) / _WORST_SLACK
        tail[sizes.mean(0) < WIDE] = 0
        prior = _PRIOR_PEAKS * _PEAK**2 * self.levels
        peaks = ratio(peak_errors.sum(0), peak_signals.sum(0) + prior) / _PEAK_SLACK
        for words, noise, by_sample in (
            ("{}", pooled * self.weights, errors / np.maximum(sizes, 1)),
            ("{}, sample by sample", each.mean(0) * self.weights, noises),
            ("{}, on the worst samples", tail * self.weights, noises),
            ("the peaks of {}", peaks * np.maximum(self.weights, 1), peak_errors),
        ):
            worst = int(noise.argmax())
            yield Reading(float(noise[worst]), words.format(self._name(worst)), by_sample[:, worst])

    def _name(self, part: int) -> str:
        channels = np.flatnonzero(self.members[:, part])
        first, last, count = channels[0], channels[-1], len(channels)
        if count == len(self.means):
            if self.weights[part] > 1:
                return "the residual"
            return "the variation" if self.means.any() else "the values"
        if count == 1:
            return f"channel {first}"
        if count == last - first + 1:
            return f"channels {first} to {last}"
        return f"{count} of the channels from {first} to {last}"


def _usual(samples: Sequence[Array]) -> float:
    """Give the usual size of an element, from a masked array for each sample."""
    levels = [level for sample in samples if (level := np.ma.filled(sample.mean(), 0)) > 0]
    return float(min(np.mean(levels), _SKEW * np.median(levels))) if levels else 0.0
