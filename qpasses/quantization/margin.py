"""How much worse than on the held-out samples a plan may do on the next ones."""

from __future__ import annotations

from collections.abc import Sequence
from math import sqrt

import numpy as np

from qpasses.base.arrays import Array

_STANDARD_ERRORS = 1.5
_DOUBT = 2
"""The error of a single row varies about as much as it is large. That counts as this many samples,
since a few that happen to agree prove little."""


def margin(harms: Array, rows: Sequence[Array]) -> float:
    """Give a factor for the mean of each sample's harm.

    `rows` has the reference output of each sample, if that is a single row, as a classifier's is.
    """
    if len(harms) < 2 or not (np.isfinite(harms).all() and harms.sum() > 0):
        return 1.0
    count, variance = float(len(harms)), float(harms.var(ddof=1) / harms.mean() ** 2)
    if rows:
        count = _independent(np.stack(rows))
        variance = max(variance, ((count - 1) * variance + _DOUBT) / (count - 1 + _DOUBT))
    return 1 + _STANDARD_ERRORS * sqrt(variance / count)


def _independent(rows: Array) -> float:
    """Count the samples as fewer where neighbours are alike, as crops of one photograph are."""
    rows = np.nan_to_num(rows.astype(float), posinf=0, neginf=0)
    apart, anywhere = np.square(np.diff(rows, axis=0)).mean(), 2 * rows.var(0, ddof=1).mean()
    likeness = max(1 - apart / anywhere, 0) if anywhere else 1
    return max(len(rows) * float((1 - likeness) / (1 + likeness)), 1)
