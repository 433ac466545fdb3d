"""Error by layer, on a logarithmic scale with a row of its own for zero."""

from __future__ import annotations

import math
from collections.abc import Sequence
from xml.etree.ElementTree import Element

from qpasses.report.data import Report
from qpasses.report.page.markup import svg, tag

_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 860, 240, 56, 12, 204
_MAX_GRID_LINES = 8


def error_plot(layers: Sequence[Report]) -> Element:
    """A dot for each layer's error, and a dash for the bound it was held to."""
    figures = [layer.get(key) for layer in layers for key in ("error", "bound")]
    powers = [math.log10(one) for one in figures if one and math.isfinite(one)] or [-6]
    lowest, highest = math.floor(min(powers)) - 1, math.floor(max(powers)) + 1

    def height_of(figure: float | None) -> float:
        power = highest if figure is None else math.log10(figure) if figure else lowest
        return round(
            _BOTTOM - (_BOTTOM - _TOP) * (min(highest, power) - lowest) / (highest - lowest)
        )

    marks = []
    for power in range(lowest, highest + 1, math.ceil((highest - lowest) / _MAX_GRID_LINES)):
        y, label = height_of(10.0**power), "0" if power == lowest else f"1e{power}"
        marks.append(tag("line", x1=_LEFT, x2=_WIDTH, y1=y, y2=y, class_="grid"))
        marks.append(tag("text", label, x=_LEFT - 8, y=y + 4, text_anchor="end"))
    for position, layer in enumerate(layers):
        x = round(_LEFT + (_WIDTH - _LEFT) * (position + 0.5) / len(layers), 1)
        if bound := layer.get("bound"):
            y = height_of(bound)
            marks.append(tag("line", x1=x - 4, x2=x + 4, y1=y, y2=y, class_="bound"))
        title = tag("title", f"{layer['value']}: {layer['error']}")
        marks.append(tag("circle", title, cx=x, cy=height_of(layer["error"]), r=3))
    caption = "compared values, in the order they are computed"
    marks.append(tag("text", caption, x=(_LEFT + _WIDTH) / 2, y=_HEIGHT - 8, text_anchor="middle"))
    return svg(_WIDTH, _HEIGHT, "error by layer", *marks)
