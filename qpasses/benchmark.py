"""`--benchmark`: time the original and the result here, as onnxruntime would deploy them."""

from __future__ import annotations

import time
from statistics import median, quantiles

import numpy as np

from qpasses.model.stored import StoredModel
from qpasses.options import Options
from qpasses.report.data import Report
from qpasses.runtime.client import RunFailure, Runtime, Session
from qpasses.runtime.messages import SECONDS, Sample
from qpasses.validation.baseline import samples_for

_BUDGET_SECONDS = 3
_MIN_ROUNDS, _MAX_ROUNDS = 5, 200


def compare_speed(
    original: StoredModel, result: StoredModel, options: Options, runtime: Runtime
) -> Report:
    """The two take turns on the first sample. The spread is the middle half of the ratios."""
    try:
        sample = samples_for(original, options, runtime)[0]
        with _timed(original, runtime) as before, _timed(result, runtime) as after:
            rounds = _take_turns(before, after, sample)
    except RunFailure as failure:
        return {"error": str(failure)}
    low, middle, high = quantiles((old / new for old, new in rounds), method="inclusive")
    return {
        "speedup": middle,
        "low": low,
        "high": high,
        "rounds": len(rounds),
        "before_ms": 1e3 * median(old for old, _ in rounds),
        "after_ms": 1e3 * median(new for _, new in rounds),
        "shapes": {
            name: list(one.shape) for name, one in sample.items() if isinstance(one, np.ndarray)
        },
    }


def _timed(model: StoredModel, runtime: Runtime) -> Session:
    return runtime.session(model.proto.SerializeToString(), model.folder, timed=True)


def _take_turns(before: Session, after: Session, sample: Sample) -> list[tuple[float, float]]:
    def one_round() -> tuple[float, float]:
        return before.run([sample])[0][SECONDS], after.run([sample])[0][SECONDS]

    one_round()  # The first run also loads, and allocates.
    rounds: list[tuple[float, float]] = []
    end = time.monotonic() + _BUDGET_SECONDS
    while len(rounds) < _MIN_ROUNDS or (len(rounds) < _MAX_ROUNDS and time.monotonic() < end):
        rounds.append(one_round())
    return rounds
