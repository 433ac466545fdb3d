"""What validation concludes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from qpasses.errors import MismatchError, QpassesError, UnverifiedError


@dataclass(frozen=True)
class Verdict:
    status: Literal["exact", "close", "failed", "unverified", "skipped"]
    summary: str
    """What the verdict rests on, or what went wrong and what to do."""

    def to_report(self) -> dict[str, Any]:
        return {"status": self.status, "summary": self.summary}

    def error(self) -> QpassesError | None:
        kind = {"failed": MismatchError, "unverified": UnverifiedError}.get(self.status)
        return kind(self.summary) if kind else None
