"""Metrics of scores for classes: top-1 agreement, and a language model's KL divergence."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from qpasses.base.arrays import Array, real
from qpasses.metrics.metric import Metric

MAX_KL = 1e9
"""It stands for infinity, which JSON lacks."""
_CHUNK = 1 << 17
"""Elements taken at once, so that the float64 copies of large logits stay in the cache."""


@dataclass(frozen=True)
class Top1(Metric):
    """The share of positions whose best class is the same."""

    axis: int = -1

    def record(self, wanted: Array, got: Array) -> Array:
        if not wanted.size or wanted.ndim <= self.axis:
            return np.zeros(2)
        same = real(wanted).argmax(self.axis) == real(got).argmax(self.axis)
        return np.array([np.count_nonzero(same), same.size])

    def figures(self, records: Array) -> dict[str, float]:
        same, positions = records.sum(0).tolist()
        return {"top1": same / positions} if positions else {}


@dataclass(frozen=True)
class Divergence(Metric):
    """The mean over positions of KL(reference ‖ candidate), in nats."""

    def record(self, wanted: Array, got: Array) -> Array:
        if not wanted.size:
            return np.zeros(2)
        wanted, got = (logits.reshape(-1, wanted.shape[-1]) for logits in (wanted, got))
        step = _CHUNK // wanted.shape[1] + 1
        chunks = (slice(start, start + step) for start in range(0, len(wanted), step))
        return np.array([sum(_divergence(wanted[at], got[at]) for at in chunks), len(wanted)])

    def figures(self, records: Array) -> dict[str, float]:
        total, positions = records.sum(0).tolist()
        return {"kl": min(total / positions, MAX_KL)} if positions else {}


def _divergence(wanted: Array, got: Array) -> float:
    """Sum KL over the rows. A token that the reference rules out adds nothing."""
    with np.errstate(invalid="ignore"):
        log_wanted, log_got = _log_softmax(wanted), _log_softmax(got)
        chances = np.exp(log_wanted)
        total = float(np.sum(chances * (log_wanted - log_got), where=chances > 0))
    return math.inf if math.isnan(total) else max(total, 0.0)


def _log_softmax(rows: Array) -> Array:
    shifted: Array = rows.astype(np.float64)
    shifted -= shifted.max(1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(1, keepdims=True))
    return shifted
