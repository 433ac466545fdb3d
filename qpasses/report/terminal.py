"""The report on a terminal."""

from __future__ import annotations

from qpasses.report.data import Report


def render(report: Report) -> str:
    before, after = report["before"], report["after"]
    rows = [(name, before[name], after[name]) for name in ("nodes", "bytes")]
    for name in before["ops"] | after["ops"]:
        rows.append((name, before["ops"].get(name, 0), after["ops"].get(name, 0)))
    lines = [f"{name:40}{old:>12,}{new:>12,}" for name, old, new in rows if old != new]
    lines += [f"{name:40}{times:>12,}" for name, times in report["rules"].items()]
    return "\n".join([*lines, "{status}: {summary}".format(**report["validation"])])
