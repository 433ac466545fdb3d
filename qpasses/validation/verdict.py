"""What validation concludes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

from qpasses.errors import MismatchError, QpassesError, UnverifiedError

Status: TypeAlias = Literal["exact", "close", "failed", "unverified", "skipped"]


@dataclass(frozen=True)
class Verdict:
    status: Status
    summary: str
    """What the verdict rests on, or what went wrong and what to do."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """The figures behind it, as plain data."""

    def to_report(self) -> dict[str, Any]:
        empty: dict[str, Any] = {"outputs": [], "layers": []}
        return {"status": self.status, "summary": self.summary, **empty, **self.details}

    def overturned(self, summary: str) -> Verdict:
        """A failure, with the same figures."""
        return replace(self, status="failed", summary=summary)

    def error(self) -> QpassesError | None:
        kind = {"failed": MismatchError, "unverified": UnverifiedError}.get(self.status)
        return kind(self.summary) if kind else None
