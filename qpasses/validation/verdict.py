"""What validation concludes, and its part of the report."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from qpasses.base.errors import MismatchError, QpassesError, UnverifiedError
from qpasses.metrics.tolerances import WHOLE_MARGIN
from qpasses.runtime.messages import Sample
from qpasses.validation.pieces.findings import Finding, worst_of_each

Status: TypeAlias = Literal["exact", "close", "failed", "unverified", "skipped"]

_DEPLOYED = "As deployed, with onnxruntime's default options,"
_NOTICEABLE = 1e-3
"""A smaller distance needs no explaining."""


class OutputDistance(NamedTuple):
    """How far an output is from the original's, with the optimizer off."""

    name: str
    max_error: float = 0.0
    relative_error: float = 0.0
    differing: float = 0.0


class DeployedDistance(NamedTuple):
    """The same with it on: between the two models, and of each from the exact values."""

    name: str
    distance: float
    original: float
    result: float
    noise: float
    bound: float


@dataclass(frozen=True)
class Verdict:
    status: Status
    summary: str
    """What the verdict rests on, or what went wrong and what to do."""
    samples: Sequence[dict[str, list[int]]] = ()
    outputs: Sequence[OutputDistance] = ()
    deployed: Sequence[DeployedDistance] = ()
    findings: Sequence[Finding] = ()
    notes: Sequence[str] = ()
    failure: Finding | None = None
    region: Path | None = None
    """Where the two sides of the failure are saved."""
    not_run_whole: str | None = None

    def error(self) -> QpassesError | None:
        kind = {"failed": MismatchError, "unverified": UnverifiedError}.get(self.status)
        return kind(self.summary) if kind else None

    def to_report(self) -> dict[str, Any]:
        region = {"region": self.region and str(self.region)}
        optional = {
            "deployed": [_plain(output._asdict()) for output in self.deployed],
            "failure": self.failure and _entry(self.failure) | region,
            "not_run_whole": self.not_run_whole,
        }
        return {
            "status": self.status,
            "summary": self.summary,
            "samples": list(self.samples),
            "outputs": [_plain(output._asdict()) for output in self.outputs],
            "layers": [_entry(finding) for finding in worst_of_each(self.findings)],
            "notes": [*_as_deployed(self.deployed), *self.notes],
        } | {key: value for key, value in optional.items() if value}


def shapes_of(sample: Sample) -> dict[str, list[int]]:
    first = {name: v[0] if isinstance(v, list) and v else v for name, v in sample.items()}
    return {name: list(np.shape(value)) for name, value in first.items()}


def _as_deployed(outputs: Sequence[DeployedDistance]) -> list[str]:
    if (worst := max(outputs, key=lambda output: output.distance, default=None)) is None:
        return []
    if not worst.distance:
        return [f"{_DEPLOYED} the outputs are equal."]
    if math.isinf(worst.distance):
        return [f"{_DEPLOYED} output {worst.name!r} has another shape, or a new NaN or infinity."]
    note = f"{_DEPLOYED} output {worst.name!r} differs by {_percent(worst.distance)}."
    if _NOTICEABLE < worst.distance <= WHOLE_MARGIN * worst.noise < math.inf:
        note += f" Rounding alone moves the original's by {_percent(worst.noise)}."
    return [note]


def _percent(share: float) -> str:
    return f"{100 * share:.0f}%" if share >= 0.1 else f"{100 * share:.2g}%"


def _entry(finding: Finding) -> dict[str, Any]:
    node, difference = finding.node, finding.difference
    entry = {
        "value": finding.value,
        "node": node and node.proto.name,
        "operator": node and node.op,
        "rules": list(finding.rules),
        "error": difference.error,
        "bound": difference.bound,
        "unit": difference.unit,
        "differing": difference.share,
    }
    entry |= {"excused": True} if difference.is_excused else {}
    return _plain(entry if finding.loss is None else entry | {"loss": finding.loss})


def _plain(entry: dict[str, Any]) -> dict[str, Any]:
    """JSON has no infinity."""
    return {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in entry.items()
    }
