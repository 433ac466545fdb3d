"""A model with the record of how it came about, which becomes the report at the end."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from qpasses.metrics.outputs import Distances
from qpasses.model.staging import Staging
from qpasses.model.stored import StoredModel
from qpasses.report.data import Recorder, Report
from qpasses.validation.history import History
from qpasses.validation.verdict import Verdict


@dataclass(frozen=True)
class Rewrite:
    """What is kept of one run of the rules."""

    before: Report
    after: Report
    examples: Report
    applied: Counter[str]
    notes: Mapping[str, Sequence[Report]]
    is_lossy: bool
    verdict: Verdict | None = None

    @classmethod
    def of(cls, recorder: Recorder, history: History) -> Rewrite:
        is_lossy = any(phase.is_lossy for phase in history.phases)
        surveys = recorder.before, recorder.after, recorder.examples
        return cls(*surveys, history.applied, history.notes, is_lossy)


@dataclass(frozen=True)
class Proof:
    """How a model fared on its target's runtime."""

    runtime: str
    status: str = "not run"
    repairs: Sequence[Report] = ()
    distance_as_deployed: float | None = None


@dataclass(frozen=True)
class Outcome:
    original: StoredModel
    target: str
    model: StoredModel
    staging: Staging | None = None
    rewrites: Sequence[Rewrite] = ()
    remarks: Sequence[str] = ()
    distances: Distances | None = None
    """From the original, after lossy rules."""
    proof: Proof | None = None
    blockers: Sequence[Report] = ()

    @classmethod
    def of(cls, original: StoredModel, target: str) -> Outcome:
        return cls(original, target, original)

    @property
    def is_lossy(self) -> bool:
        return any(rewrite.is_lossy for rewrite in self.rewrites)

    def then(self, rewrite: Rewrite) -> Outcome:
        return replace(self, rewrites=[*self.rewrites, rewrite])

    def saying(self, *remarks: str) -> Outcome:
        return replace(self, remarks=[*self.remarks, *remarks])

    def to_report(self) -> Report:
        report: Report = {"model": self.original.label, "target": self.target}
        for rewrite in self.rewrites:
            report.setdefault("before", rewrite.before | {"bytes": self.original.size})
            report["after"] = rewrite.after | ({"bytes": self.model.size} if self.staging else {})
            report["examples"] = rewrite.examples | report.get("examples", {})
            report["rules"] = dict((Counter(report.get("rules")) + rewrite.applied).most_common())
            for section, entries in rewrite.notes.items():
                report.setdefault(section, []).extend(entries)
        optional = {
            "validation": (verdict := self._verdict()) and verdict.to_report(),
            "outputs": self.distances and self.distances.to_report(),
            "deployment": self.proof
            and {k: v for k, v in vars(self.proof).items() if v is not None},
            "blockers": list(self.blockers),
            "remarks": list(self.remarks),
        }
        return report | {key: value for key, value in optional.items() if value}

    def _verdict(self) -> Verdict | None:
        """Let the weakest verdict speak for the run, with the pieces of all."""
        judged = [(r.verdict, r.is_lossy) for r in self.rewrites if r.verdict]
        if not judged:
            return None
        weakest, _ = max(
            reversed(judged), key=lambda p: (bool(p[0].error()), p[1], p[0].status != "exact")
        )
        return replace(weakest, findings=[f for verdict, _ in judged for f in verdict.findings])
