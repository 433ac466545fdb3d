"""The page's plots: harm by layer, speed against error, and each piece against its bound."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from xml.etree.ElementTree import Element

from qpasses.base.options import MAX_DB
from qpasses.report import accuracy
from qpasses.report.data import Report
from qpasses.report.page.axis import Axis
from qpasses.report.page.markup import svg, tag
from qpasses.report.summary import shortened

_WIDTH, _RIGHT, _TOP, _FOOT = 940, 916.0, 22.0, 44
_NAMES_WIDTH, _NAME_LETTERS, _ROW_HEIGHT = 420.0, 60, 20
_FRONTIER_LEFT, _FRONTIER_BOTTOM = 70.0, 280.0
_UNITS = {
    "relative": "largest error, relative to the size of the values",
    "codes": "largest error, in quantization steps",
    "absolute": "largest absolute error",
}


def harm_plot(layers: Sequence[Report], budget: Report) -> Element:
    """Draw a bar for each layer, the longer the more harm it does."""
    axis, key, title = _error_axis(layers, budget, _NAMES_WIDTH, _RIGHT)
    bottom = _TOP + _ROW_HEIGHT * len(layers)
    marks = [*_grid(axis, bottom, f"{title}, with that layer's error alone")]
    for y, layer in _rows(layers):
        width, kind = axis(layer[key]) - axis.start, "estimated" if "estimated" in layer else "bar"
        marks.append(tag("rect", x=axis.start, y=y - 8, width=width, height=16, class_=kind))
    marks += _limit(axis, budget, key, bottom)
    for y, layer in _rows(layers):
        notes = filter(None, [accuracy.harm(layer), layer.get("cause"), layer.get("form")])
        name = f"{place} ({layer['op']})" if (place := accuracy.place(layer)) else layer["node"]
        marks += [_name(name, y), tag("text", ", ".join(notes), x=axis.start + 6, y=y + 4)]
    return svg(_WIDTH, bottom + _FOOT, "harm by layer", *marks)


def frontier_plot(plans: Sequence[Report], budget: Report) -> Element:
    """Draw a dot for each plan: solid if it was run, hollow if its error is an estimate."""
    gain = "speedup" if "speedup" in plans[0] else "shrinkage"
    across, key, title = _error_axis(plans, budget, _FRONTIER_LEFT, _RIGHT)
    up = Axis.linear([1, *(plan[gain] for plan in plans)], _FRONTIER_BOTTOM, _TOP, "x")
    marks = [
        *_grid(across, _FRONTIER_BOTTOM, title),
        *_limit(across, budget, key, _FRONTIER_BOTTOM),
    ]
    for y, label in up.marks():
        marks.append(tag("line", x1=across.start, x2=across.end, y1=y, y2=y, class_="grid"))
        marks.append(tag("text", label, x=across.start - 8, y=y + 4, text_anchor="end"))
    turned = f"translate(12 {(_TOP + _FRONTIER_BOTTOM) / 2:g}) rotate(-90)"
    marks.append(tag("text", f"estimated {gain}", transform=turned, text_anchor="middle"))
    for plan in sorted(plans, key=lambda plan: plan["chosen"]):
        x, y = across(plan[key]), up(plan[gain])
        note = f"{plan[gain]:.2f}x, {accuracy.harm({key: plan[key]})}"
        kind = "chosen" if plan["chosen"] else "dot" if plan.get("measured", True) else "hollow"
        radius = 6 if plan["chosen"] else 3.5
        marks.append(tag("circle", tag("title", note), cx=x, cy=y, r=radius, class_=kind))
        if plan["chosen"]:
            side = "end" if x > _WIDTH / 3 else "start"
            marks.append(tag("text", f"chosen: {note}", x=x - 6, y=y - 11, text_anchor=side))
    return svg(_WIDTH, _FRONTIER_BOTTOM + _FOOT, "speed against error", *marks)


def bound_plot(pieces: Sequence[Report], unit: str) -> Element:
    """Draw a dot for each piece's error, and over it a taller stroke for its bound."""
    figures = (piece.get(key) for piece in pieces for key in ("error", "bound"))
    axis = Axis.logarithmic(figures, _NAMES_WIDTH, _RIGHT)
    if any(piece.get("bound") == 0 for piece in pieces):
        axis.ticks[min(axis.ticks) - 1] = "0"
    bottom = _TOP + _ROW_HEIGHT * len(pieces)
    marks = [*_grid(axis, bottom, _UNITS.get(unit, unit))]
    for y, piece in _rows(pieces):
        error = math.inf if piece["error"] is None else piece["error"]
        dot = tag("circle", tag("title", f"{error:.3g}"), cx=axis(error), cy=y, r=3.5, class_="dot")
        marks += [_name(piece.get("node") or piece["value"], y), dot]
        if (bound := piece.get("bound")) is not None:
            x, title = axis(bound), tag("title", f"bound {bound:.3g}")
            marks.append(tag("line", title, x1=x, x2=x, y1=y - 8, y2=y + 8, class_="bound"))
    return svg(_WIDTH, bottom + _FOOT, "error by layer", *marks)


def _error_axis(
    entries: Sequence[Report], budget: Report, start: float, end: float
) -> tuple[Axis, str, str]:
    """Make an axis along which error grows. Also give the entries' key for it, and its title."""
    if all(entry.get("kl") is not None for entry in entries):
        divergences = [budget.get("max_kl"), *(entry["kl"] for entry in entries)]
        return Axis.logarithmic(divergences, start, end), "kl", "KL of the logits, in nats"
    ratios = [budget.get("min_snr", MAX_DB), *(entry["snr_db"] for entry in entries)]
    finite = [snr for snr in ratios if abs(snr) < MAX_DB]
    axis = replace(Axis.linear(finite, start, end), is_reversed=True)
    return axis, "snr_db", "SNR of the outputs, in dB"


def _grid(axis: Axis, bottom: float, title: str) -> Iterator[Element]:
    for x, label in axis.marks():
        yield tag("line", x1=x, x2=x, y1=_TOP, y2=bottom, class_="grid")
        yield tag("text", label, x=x, y=bottom + 15, text_anchor="middle")
    yield tag("text", title, x=(axis.start + axis.end) / 2, y=bottom + 35, text_anchor="middle")


def _limit(axis: Axis, budget: Report, key: str, bottom: float) -> Iterator[Element]:
    if (limit := budget.get("max_kl" if key == "kl" else "min_snr")) is not None:
        yield tag("line", x1=axis(limit), x2=axis(limit), y1=_TOP - 6, y2=bottom, class_="bound")
        yield tag("text", "budget", x=axis(limit), y=_TOP - 10, text_anchor="middle")


def _rows(entries: Sequence[Report]) -> Iterator[tuple[float, Report]]:
    return ((_TOP + _ROW_HEIGHT * (at + 0.5), entry) for at, entry in enumerate(entries))


def _name(name: str, y: float) -> Element:
    words = shortened(name, _NAME_LETTERS), tag("title", name)
    return tag("text", *words, x=_NAMES_WIDTH - 10, y=y + 4, text_anchor="end")
