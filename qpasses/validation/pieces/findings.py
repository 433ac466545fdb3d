"""What the checker finds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from qpasses.metrics.elements import Difference
from qpasses.runtime.program import Node


@dataclass(frozen=True)
class Finding:
    """How one piece compares."""

    value: str
    node: Node | None
    rules: Sequence[str]
    difference: Difference
    loss: float | None = None
    """After a lossy rule, the relative L2 error. `difference` is then from its statement."""

    @property
    def differs(self) -> bool:
        return bool(self.difference.share) or self.loss is not None


def worst_of_each(findings: Sequence[Finding]) -> list[Finding]:
    """Keep one finding for each value, of those from several runs."""
    worst: dict[str, Finding] = {}
    for finding in findings:
        rivals = worst.get(finding.value, finding), finding
        worst[finding.value] = max(
            rivals, key=lambda one: (not one.difference.within, one.loss or 0, one.difference.error)
        )
    return list(worst.values())


@dataclass
class Mismatch(Exception):
    finding: Finding
    save: Callable[[Path], None] | None = None
    """Writes the smallest region that shows it into a folder."""


@dataclass
class Uncheckable(Exception):
    subject: str
    reason: str
    rules: Sequence[str] = ()
