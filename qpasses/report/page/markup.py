"""Build the page as a tree, so that whatever a model calls things stays text."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element

from qpasses.base.text import printable

_MAX_LISTED = 4
_FIGURE = re.compile(r"(KL )?[-~<\d.,e+%x ]*(dB|of [\d,]+|equal)?")


def tag(name: str, /, *content: Element | str, **attributes: object) -> Element:
    """Text comes before any child. `class_` and `text_anchor` give `class` and `text-anchor`."""
    element = Element(
        name,
        {key.rstrip("_").replace("_", "-"): _attribute(one) for key, one in attributes.items()},
    )
    element.text = "".join(printable(part) for part in content if isinstance(part, str))
    element.extend([part for part in content if not isinstance(part, str)])
    return element


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Element:
    """Make a table, with its columns of figures set to the right."""
    cells = [[_cell(cell) for cell in row] for row in rows]
    kinds = [
        "figure" if at and all(_FIGURE.fullmatch(row[at]) for row in cells) else "words"
        for at in range(len(header))
    ]
    return tag(
        "table",
        tag("tr", *(tag("th", title, class_=kinds[at]) for at, title in enumerate(header))),
        *(
            tag("tr", *(tag("td", cell, class_=kinds[at]) for at, cell in enumerate(row)))
            for row in cells
        ),
    )


def svg(width: float, height: float, label: str, *content: Element) -> Element:
    box = f"0 0 {width:g} {height:g}"
    return tag("svg", *content, viewBox=box, width=f"{width:g}", role="img", aria_label=label)


def _attribute(value: object) -> str:
    return f"{round(value, 1):g}" if isinstance(value, float) else printable(value)


def _cell(cell: object) -> str:
    if isinstance(cell, list):
        rest = f" and {len(cell) - _MAX_LISTED:,} more" if cell[_MAX_LISTED:] else ""
        return ", ".join(map(_cell, cell[:_MAX_LISTED])) + rest
    return f"{cell:.3g}" if isinstance(cell, float) else "" if cell is None else str(cell)
