"""The nodes that a target cannot run, as report entries and as an error."""

from __future__ import annotations

from collections.abc import Sequence

from qpasses.base.errors import IllegalNodesError
from qpasses.graph.operators import describe, operator
from qpasses.report.data import Report
from qpasses.rewrite.manager import Blocker
from qpasses.rewrite.target import Target


def entries(blockers: Sequence[Blocker]) -> list[Report]:
    return [
        {"node": node.name, "op": operator(node), "reason": objection, "refusal": refusal}
        for node, objection, refusal in blockers
    ]


def error(blockers: Sequence[Blocker], target: Target) -> IllegalNodesError:
    node, objection, refusal = blockers[0]
    others = f" (and {len(blockers) - 1} more)" if blockers[1:] else ""
    why = f"it cannot be lowered: {refusal}" if refusal else "no enabled rule lowers it"
    return IllegalNodesError(
        f"target {target.name}: {describe(node)} {objection}{others}; {why}. {target.advice}"
    )
