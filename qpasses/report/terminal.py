"""The report on one screen."""

from __future__ import annotations

import textwrap

from qpasses.plain import printable
from qpasses.report import summary
from qpasses.report.data import Report

_WIDTH = 80
_MAX_OPERATORS = 6
_MAX_RULE_LINES = 4
_BOLD, _GREEN, _RED, _YELLOW = "1", "1;32", "1;31", "1;33"
_VERDICT_STYLES = {"exact": _GREEN, "close": _GREEN, "failed": _RED}


def render(report: Report, color: bool = False) -> str:
    def styled(text: str, style: str) -> str:
        return f"\x1b[{style}m{text}\x1b[0m" if color else text

    lines = []
    if rows := _rows(report):
        title = f"target {report['target']}" if "target" in report else ""
        heading = summary.Row(title, "before", "after")
        lines += [styled(_aligned(heading), _BOLD), *map(_aligned, rows)]
    if "rules" in report:
        lines += _wrapped(f"Rules: {_applied(report)}", max_lines=_MAX_RULE_LINES)
    for sentence in (*summary.blockers(report), *summary.remarks(report)):
        lines += _wrapped(sentence)
    if verdict := report.get("validation"):
        status = verdict["status"]
        # A failure's cause goes to stderr, and is not said twice.
        grounds = "" if "error" in report else f"; {verdict['summary']}"
        text = "\n".join(_wrapped(f"Validation: {status}{grounds}."))
        lines.append(text.replace(status, styled(status, _VERDICT_STYLES.get(status, _YELLOW)), 1))
    return "\n".join(lines)


def _rows(report: Report) -> list[summary.Row]:
    changed = summary.changed_operators(report)
    rows = [row._replace(label=f"  {row.label}") for row in changed[:_MAX_OPERATORS]]
    if hidden := len(changed) - len(rows):
        rows.append(summary.Row(f"  and {hidden} more", "", ""))
    totals = summary.totals(report)
    return [*totals[:1], *rows, *totals[1:]]


def _aligned(row: summary.Row) -> str:
    return f"{printable(row.label):<42.42}{row.before:>15}{row.after:>15}".rstrip()


def _applied(report: Report) -> str:
    return (
        ", ".join(f"{name} {times:,}" for name, times in report["rules"].items()) or "none applied"
    )


def _wrapped(text: str, max_lines: int | None = None) -> list[str]:
    return textwrap.wrap(
        printable(text),
        _WIDTH,
        subsequent_indent="  ",
        max_lines=max_lines,
        placeholder=" ...",
        break_long_words=False,
        break_on_hyphens=False,
    )
