"""Cut a segment of an output into parts of one scale, and find what each varies about."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qpasses.base.arrays import Array
from qpasses.metrics.heads import Kind

WIDE = 32
"""This many channels are a vector that is used as a whole, and not as separate quantities."""
_LEAST_ROWS = 4
"""Fewer say nothing of a channel's mean."""
_CONSTANT = 1e-12
"""A channel whose variance is less of its energy varies by float rounding alone."""
OFFSET, _SHARED_BY_NATURE = 4, 10
"""A vector is centred if that divides its energy by more. The second is for embeddings, whose
users' cosines include the direction that all share, and for the lead of a common class."""
_MIXED, _MIXED_WIDE, _LOUD = 10, 30, 100
"""Ratios of variance that mean other units: of any two channels, of the deciles of many, and of
one to the median of many."""
_BAND = 4
"""Many channels in mixed units are grouped in bands of this ratio of variance."""
_COMPETING = 0.25
"""Scores compete if their sum has less than this share of the variance that chance would give."""
_WINNER, _LOPSIDED = 4, 1.4
"""The best of many classes is this many deviations up, and this much further than the worst."""


class Group(NamedTuple):
    channels: Array
    centres: Array | float
    weight: float = 1.0
    """Of its noise, where its variance is not the scale of what it says."""


def grouped(kind: Kind, values: Array) -> Iterator[Group]:
    """Group the columns of a masked array of [rows, channels]."""
    means, variances = np.ma.filled(values.mean(0), 0), np.ma.filled(values.var(0), 0)
    energies, every = variances + means**2, np.arange(len(means))
    variances[(variances < _CONSTANT * energies) | (np.ma.count(values, 0) < _LEAST_ROWS)] = 0
    is_wide, live = len(means) >= WIDE, variances[variances > 0]
    most_shared = _SHARED_BY_NATURE if kind in (Kind.FEATURES, Kind.LOGITS) else OFFSET
    if not live.size:  # All that a single row can tell.
        yield Group(every, np.median(means) if len(means) > 2 and np.ptp(means) else 0)
    elif is_wide and kind is Kind.FEATURES:
        is_loud = energies > _LOUD * np.median(energies[energies > 0])
        rest = every[~is_loud]
        is_offset = energies[rest].sum() > most_shared * variances[rest].sum() > 0
        yield Group(rest, means[rest] if is_offset else 0)
        yield from [Group(every[is_loud], 0)] if is_loud.any() else ()
    elif _has_mixed_units(kind, live, is_wide):
        sizes = np.maximum(variances, live.min())  # A constant channel goes with the quietest.
        bands = np.log(sizes / live.max()) // np.log(_BAND) if is_wide else sizes
        yield from (Group(every[bands == band], means[bands == band]) for band in np.unique(bands))
    elif is_wide and energies.sum() <= most_shared * variances.sum():
        yield Group(every, 0)
    elif kind not in (Kind.LINEAR, Kind.LOGITS):
        yield Group(every, means)
    elif is_wide:
        yield Group(every, means, _against_winners(np.ma.filled(values - means, 0)))
    else:
        competes = np.ma.filled(values - means, 0).sum(1).var() < _COMPETING * variances.sum()
        is_lead = competes and means.var() < _SHARED_BY_NATURE * variances.mean()
        yield Group(every, means.mean() if is_lead else means)


def _has_mixed_units(kind: Kind, variances: Array, is_wide: bool) -> bool:
    if kind not in (Kind.LINEAR, Kind.FEATURES):
        return kind is Kind.SCALED
    if not is_wide:
        return bool(variances.max() > _MIXED * variances.min())
    least, low, median, high, most = np.quantile(variances, [0, 0.1, 0.5, 0.9, 1])
    return bool(high > _MIXED_WIDE * low or most > _LOUD * median or median > _LOUD**2 * least)


def _against_winners(centred: Array) -> float:
    """Weigh the error of scores for many classes by the winner's height, as only that is read."""
    variance = centred.var()
    height, depth = np.square(centred.max(1)).mean(), np.square(centred.min(1)).mean()
    has_winners = height > max(_WINNER**2 * variance, _LOPSIDED**2 * depth)
    return float(variance / height) if has_winners else 1.0
