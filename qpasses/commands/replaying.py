"""Judge graphs together and over time, by replaying a recording through them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from qpasses.commands.planning import blaming
from qpasses.metrics.classes import MAX_KL
from qpasses.metrics.measure import Measure
from qpasses.metrics.outputs import Budget, Distances
from qpasses.model.shelved import Shelved
from qpasses.model.stored import StoredModel
from qpasses.report.data import Report
from qpasses.runtime.client import Runtime
from qpasses.runtime.copies import program_of
from qpasses.runtime.draws import with_fixed_draws
from qpasses.samples.replay import Replay

_CALLS_IN_A_FILE = 32


class Standard(NamedTuple):
    """What one graph's outputs are held to."""

    budget: Budget
    measure: Measure


@dataclass(frozen=True)
class Replayed:
    calls: int
    distances: Mapping[Path, Distances]
    budgets: Mapping[Path, Budget]

    @property
    def spent(self) -> float:
        """The largest share of its budget that any graph's outputs use."""
        return max(map(self.spent_at, self.distances))

    def spent_at(self, key: Path) -> float:
        return min(self.budgets[key].spent(self.distances[key]), MAX_KL)

    @property
    def misses(self) -> dict[Path, str]:
        missed = {key: self.budgets[key].misses(own) for key, own in self.distances.items()}
        return {key: f"in a replay, {own[0]}" for key, own in missed.items() if own}

    def to_report(self) -> Report:
        outputs = {key.as_posix(): own.to_report() for key, own in self.distances.items()}
        report: Report = {"calls": self.calls, "outputs": outputs}
        return report | (
            {"spent": self.spent} if any(map(Budget.to_report, self.budgets.values())) else {}
        )


class ReplayJudge:
    """Replays the originals once, and measures candidates against what they gave."""

    def __init__(
        self,
        replay: Replay,
        originals: Mapping[Path, StoredModel],
        standards: Mapping[Path, Standard],
        runtime: Runtime,
    ) -> None:
        self._replay, self._originals, self._runtime = replay, originals, runtime
        self._standards = standards
        programs = {key: with_fixed_draws(program_of(originals[key])) for key in replay.graphs}
        with blaming("the original fails when the recording is replayed"):
            runs = replay.run(programs, runtime)
            judged = (self._judged(key, outputs) for key, outputs in runs)
            chunks = iter(lambda: list(islice(judged, _CALLS_IN_A_FILE)), [])
            self._references = list(map(Shelved, chunks))

    def judge(self, candidates: Mapping[Path, StoredModel]) -> Replayed:
        """Replay with these in the place of their originals."""
        keys = self._replay.graphs
        models = {**self._originals, **candidates}
        programs = {key: with_fixed_draws(program_of(models[key])) for key in keys}
        distances = {key: self._standards[key].measure.distances() for key in keys}
        with blaming("the result fails when the recording is replayed"):
            runs = self._replay.run(programs, self._runtime)
            references = (one for chunk in self._references for one in chunk.fetch())
            for (key, outputs), reference in zip(runs, references, strict=True):
                distances[key].add(reference, outputs)
        budgets = {key: self._standards[key].budget for key in keys}
        return Replayed(len(self._replay), distances, budgets)

    def _judged(self, key: Path, outputs: dict[str, Any]) -> dict[str, Any]:
        return {name: outputs[name] for name in self._standards[key].measure.limited}
