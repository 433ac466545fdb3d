"""The report on one screen."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence

from tabulate import tabulate

from qpasses.base.text import printable
from qpasses.report import accuracy, summary
from qpasses.report.data import Report

_WIDTH, _NAME_WIDTH, _HARM_WIDTH = 80, 42, 11
_MAX_OPERATORS, _MAX_OUTPUTS, _MAX_LAYERS, _MAX_QUANTIZED_LAYERS = 6, 3, 5, 3
_MAX_RULE_LINES = 4
_BOLD, _GREEN, _RED, _YELLOW = "1", "1;32", "1;31", "1;33"
_VERDICT_STYLES = {"exact": _GREEN, "close": _GREEN, "met": _GREEN, "failed": _RED, "missed": _RED}


def render(report: Report, color: bool = False) -> str:
    def styled(text: str, style: str) -> str:
        return f"\x1b[{style}m{text}\x1b[0m" if color else text

    lines = []
    if rows := _rows(report):
        title, *entries = _table(summary.heading(report), rows)
        lines += [styled(title, _BOLD), *entries]
    if "rules" in report:
        most = _MAX_RULE_LINES // 2 if "outputs" in report else _MAX_RULE_LINES
        lines += _wrapped(f"Rules: {_counted(report['rules']) or 'none applied'}", max_lines=most)
    if report.get("forms"):
        lines += _wrapped(f"Layers: {_counted(report['forms'])}")
    for title, *entries in filter(None, (_outputs(report), _layers(report))):
        lines += [styled(title, _BOLD), *entries]
    for sentence in (*summary.blockers(report), *summary.remarks(report), *summary.speed(report)):
        lines += _wrapped(sentence)
    for title, status, grounds in accuracy.verdicts(report):
        # A failure's cause goes to stderr, and is not said twice.
        is_told = "error" in report and title == "Validation" and status not in ("exact", "close")
        text = "\n".join(_wrapped(f"{title}: {status}{'' if is_told else f'; {grounds}'}."))
        lines.append(text.replace(status, styled(status, _VERDICT_STYLES.get(status, _YELLOW)), 1))
    return "\n".join(lines)


def _outputs(report: Report) -> list[str]:
    if not (outputs := accuracy.ranked_outputs(report)):
        return []
    header, *rows = accuracy.output_table(outputs[:_MAX_OUTPUTS])
    lines = _table(header, rows)
    hidden = len(outputs) - len(rows)
    return [*lines, *([f"  and {hidden} more"] if hidden else []), *accuracy.oddities(report)]


def _layers(report: Report) -> list[str]:
    if not (layers := report.get("layers")):
        return []
    shown = layers[: _MAX_QUANTIZED_LAYERS if "forms" in report else _MAX_LAYERS]
    count = f" ({len(shown)} of {len(layers):,})" if len(shown) < len(layers) else ""
    lines = [f"{accuracy.weighed_on(report).capitalize()} with one layer's error alone{count}"]
    indent = " " * (_HARM_WIDTH + 4)
    for layer in shown:
        harm = accuracy.harm(layer)
        form = f" ({layer['form']})" if "form" in layer else ""
        name = summary.shortened(layer["node"], _WIDTH - _HARM_WIDTH - 2 - len(form))
        lines.append(f"{harm:>{_HARM_WIDTH}}  {name}{printable(form)}")
        if place := accuracy.place(layer):
            lines.append(f"{indent}at {summary.shortened(place, _WIDTH - len(indent) - 3)}")
        why = printable(accuracy.explanation(layer))
        lines += (indent + line for line in textwrap.wrap(why, _WIDTH - len(indent)))
    return lines


def _rows(report: Report) -> list[summary.Row]:
    changed = [] if "outputs" in report else summary.changed_operators(report)
    rows = [row._replace(label=f"  {row.label}") for row in changed[:_MAX_OPERATORS]]
    if hidden := len(changed) - len(rows):
        rows.append(summary.Row(f"  and {hidden} more", "", ""))
    totals = summary.totals(report)
    return [*totals[:1], *rows, *totals[1:]]


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Lay out names on the left, and figures to the right."""
    cells = [[summary.shortened(name, _NAME_WIDTH), *rest] for name, *rest in (header, *rows)]
    sides = ["left", *["right"] * len(header[1:])]
    table = tabulate(
        cells, tablefmt="plain", colalign=sides, disable_numparse=True, preserve_whitespace=True
    )
    return table.splitlines()


def _counted(counts: Mapping[str, int]) -> str:
    separator = "; " if any("," in name for name in counts) else ", "
    return separator.join(f"{name} {times:,}" for name, times in counts.items())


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
