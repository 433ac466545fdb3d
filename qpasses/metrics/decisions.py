"""The metric of labels and masks, of which the rare ones are what the user looks for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qpasses.base.arrays import Array
from qpasses.metrics.metric import Metric, Reading

_RARE_SLACK = 5
"""Rare labels may change this many times as often as the budget lets labels at large."""


@dataclass(frozen=True, eq=False)
class RareLabels(Metric):
    """Counts the changes against the labels other than the background, so that losing all shows."""

    background: Any

    @classmethod
    def fit(cls, references: Sequence[Array]) -> Iterator[RareLabels]:
        pooled = np.concatenate([labels.ravel() for labels in references])
        labels, counts = np.unique(pooled, return_counts=True)
        if labels.size:
            yield cls(labels[counts.argmax()])

    def record(self, wanted: Array, got: Array) -> Array:
        return np.array([np.sum(wanted != got), np.sum(wanted != self.background)])

    def readings(self, records: Array) -> Iterator[Reading]:
        changed, rare = records.sum(0).tolist()
        if rare:
            yield Reading(changed / (_RARE_SLACK * rare), "the rarer labels", records[:, 0])
