"""The figures and sentences that the terminal and the page both show."""

from __future__ import annotations

import re
from collections import Counter
from typing import NamedTuple

from qpasses.base.text import printable
from qpasses.report.data import Report

_BOILERPLATE = re.compile(r"^/|_output_0")


class Row(NamedTuple):
    label: str
    before: str
    after: str


def heading(report: Report) -> Row:
    if "target" in report:
        return Row(f"target {report['target']}", "before", "after")
    return Row("", "reference" if "outputs" in report else "original", "candidate")


def totals(report: Report) -> list[Row]:
    if "before" not in report or "after" not in report:
        return []
    before, after = report["before"], report["after"]
    rows = [
        Row(key, f"{before[key]:,}", f"{after[key]:,}")
        for key in ("nodes", "bytes", "opset")
        if key in before and key in after and (key != "opset" or before[key] != after[key])
    ]
    if before.get("layers") or after.get("layers"):
        shares = (f"{one['integer_layers']} of {one['layers']}" for one in (before, after))
        rows.append(Row("layers in onnxruntime's integer kernels", *shares))
    return rows


def changed_operators(report: Report) -> list[Row]:
    """The largest change first."""
    if not totals(report):
        return []
    before, after = Counter(report["before"]["ops"]), Counter(report["after"]["ops"])
    changed = (before - after) + (after - before)
    return [Row(name, f"{before[name]:,}", f"{after[name]:,}") for name, _ in changed.most_common()]


def blockers(report: Report) -> list[str]:
    """A sentence for each group of nodes that are illegal for the same reason."""
    groups: dict[tuple[str, str, str | None], list[str]] = {}
    for entry in report.get("blockers", ()):
        groups.setdefault((entry["op"], entry["reason"], entry["refusal"]), []).append(
            entry["node"]
        )
    return [
        f"{op} {reason}{f' ({refusal})' if refusal else ''}: {len(nodes)}, such as {nodes[0]!r}"
        for (op, reason, refusal), nodes in groups.items()
    ]


def remarks(report: Report) -> list[str]:
    """Whatever else a reader should know, a sentence each."""
    found = [
        "The opset rose from {from} to {to}: {reason}.".format(**rise)
        for rise in report.get("opset", ())
    ]
    stranded = report.get("after", {}).get("quantized_layers_in_float")
    if stranded and report.get("target") == "generic":
        found.append(
            f"onnxruntime runs {stranded} quantized layers in float: try --target onnxruntime."
        )
    return [*found, *report.get("remarks", ()), *report.get("validation", {}).get("notes", ())]


def speed(report: Report) -> list[str]:
    """Give a sentence for the timing, or one for each step of a decoder."""
    if not (timing := report.get("benchmark")):
        return []
    steps = timing.get("steps", ())
    return [_speed(f"Speed, {step['name']}", step) for step in steps] or [_speed("Speed", timing)]


def _speed(title: str, timing: Report) -> str:
    if "error" in timing:
        return f"The models could not be timed: {timing['error']}"
    shapes = ", ".join(f"{name} {shape}" for name, shape in list(timing["shapes"].items())[:2])
    spread = "{low:.2f} to {high:.2f} in the middle half of {rounds} rounds".format(**timing)
    return (
        f"{title}: {timing['speedup']:.2f}x ({spread}), {milliseconds(timing)}, "
        f"on {shapes or 'no inputs'}."
    )


def milliseconds(timing: Report) -> str:
    times = (timing["before_ms"], timing["after_ms"])
    return " to ".join(f"{time:,.0f} ms" if time >= 100 else f"{time:.3g} ms" for time in times)


def shortened(name: str, most: int) -> str:
    """Cut a name down to its end, where exporters put what tells layers apart."""
    name = printable(name)
    if len(name) > most:
        name = _BOILERPLATE.sub("", name) or name
    return name if len(name) <= most else f"...{name[3 - most :]}"
