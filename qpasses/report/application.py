"""The verdicts on an application as a whole: on its replay, its own score, and all its graphs."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator

from qpasses.report.data import Report

_WIDTH = 80


def verdicts(report: Report) -> Iterator[str]:
    """Yield the lines that end a summary."""
    for sentence in sentences(report):
        yield from textwrap.wrap(sentence, _WIDTH, subsequent_indent="  ")


def sentences(report: Report) -> Iterator[str]:
    if replay := report.get("replay"):
        spent = f" spend {replay['spent']:.0%} of the budget" if "spent" in replay else " ran"
        yield f"Replay: {replay['calls']:,} calls, each fed by the new results before it,{spent}."
    if score := report.get("evaluation"):
        yield (
            f"Score: {score['result']:g} against the original's {score['original']:g}, "
            f"in {len(score['trials']) + 1} evaluations."
        )
    graphs = report.get("graphs", {})
    is_joint = len(graphs) > 1 and any("budget" in own for own in graphs.values())
    if "budget" not in report and (score or is_joint or (replay and graphs)):
        grounds = (
            f"it asks for a score that drops by at most {score['max_drop']:g}"
            if score
            else "this is for the folder as a whole"
        )
        yield f"Budget: {'missed' if 'error' in report else 'met'}; {grounds}."
