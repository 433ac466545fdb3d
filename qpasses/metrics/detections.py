"""The metric of independent probabilities, of which each channel may detect another thing."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from qpasses.base.arrays import Array, real
from qpasses.metrics.metric import Metric, Reading, by_channel, squares

_SLACK = 10
"""The worst of many channels, each with a few detections, is this much worse than their pool."""
_ONE_DETECTION = 1.0
"""Added to each channel's signal, so that one which finds nothing is not held to its faint hum."""


@dataclass(frozen=True, eq=False)
class Detections(Metric):
    """Keeps busy channels from hiding the loss of one that seldom fires, such as objectness."""

    axis: int
    width: int
    channels: Array

    def record(self, wanted: Array, got: Array) -> Array:
        if not wanted.size or wanted.shape[self.axis : self.axis + 1] != (self.width,):
            return np.zeros((2, len(self.channels)))
        wanted, got = (by_channel(real(v), self.axis)[:, :, self.channels] for v in (wanted, got))
        with np.errstate(invalid="ignore"):
            clipped = wanted.clip(0, 1), (wanted - got).clip(-1, 1)
        return np.stack([squares(np.nan_to_num(values)).sum(0) for values in clipped])

    def readings(self, records: Array) -> Iterator[Reading]:
        signal, error = records.sum(0)
        noise = error / (signal + _ONE_DETECTION) / _SLACK
        worst = noise.argmax()
        part = f"the detections in channel {self.channels[worst]}"
        yield Reading(float(noise[worst]), part, records[:, 1, worst])
