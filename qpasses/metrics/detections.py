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
_LEAST_KEPT = 0.25
"""The lowest threshold that detectors are commonly used with."""
_DENSE = 256


@dataclass(frozen=True, eq=False)
class Detections(Metric):
    """Keeps busy channels from hiding the loss of one that seldom fires, such as objectness."""

    axis: int | None
    width: int
    channels: Array

    def finds(self, output: Array) -> bool | None:
        """Tell whether a score is high enough to be kept. None unless there are many positions."""
        if (scores := self._scores(output)) is None:
            return None
        is_dense = output.ndim > 2 and scores.shape[1] * scores.shape[3] >= _DENSE
        return bool((scores >= _LEAST_KEPT).any()) if is_dense else None

    def _scores(self, output: Array) -> Array | None:
        fits = self.axis is None or output.shape[self.axis :][:1] == (self.width,)
        if not output.size or not fits:
            return None
        return by_channel(real(output), self.axis)[:, :, self.channels]

    def record(self, wanted: Array, got: Array) -> Array:
        scores, others = self._scores(wanted), self._scores(got)
        if scores is None or others is None:
            return np.zeros((2, len(self.channels)))
        with np.errstate(invalid="ignore"):
            clipped = scores.clip(0, 1), (scores - others).clip(-1, 1)
        return np.stack([squares(np.nan_to_num(values)).sum(0) for values in clipped])

    def readings(self, records: Array) -> Iterator[Reading]:
        signal, error = records.sum(0)
        noise = error / (signal + _ONE_DETECTION) / _SLACK
        worst = noise.argmax()
        part = f"the detections in channel {self.channels[worst]}"
        yield Reading(float(noise[worst]), part, records[:, 1, worst])
