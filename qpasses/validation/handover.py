"""The candidate of one rewrite is the original of the next, and need not be run again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from qpasses.execution.executor import Values, by_sample
from qpasses.execution.program import Program
from qpasses.graph.operators import RANDOM
from qpasses.runtime.messages import Sample


class Handover:
    """Holds the outputs of the latest candidate. Its files must not change meanwhile."""

    def __init__(self) -> None:
        self._program: Program | None = None
        self._runs: list[tuple[Sample, Sample]] = []

    def keep(self, program: Program, samples: Sequence[Sample], outputs: Values) -> None:
        if program.operators.isdisjoint(RANDOM):
            self._program = program
            self._runs = list(zip(samples, by_sample(outputs, len(samples)), strict=True))

    def outputs(self, program: Program, sample: Sample) -> dict[str, Any] | None:
        """Give what the program makes of the sample, if that is known."""
        kept = self._program
        if kept is None or (kept.folder, kept.model) != (program.folder, program.model):
            return None
        return next((dict(found) for fed, found in self._runs if _is_same(fed, sample)), None)


def _is_same(first: Sample, second: Sample) -> bool:
    return first.keys() == second.keys() and all(
        isinstance(value, np.ndarray) and np.array_equal(value, second[name])
        for name, value in first.items()
    )
