"""A few nodes drawn top to bottom, each with its constants and attributes inside its box."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Hashable
from dataclasses import dataclass, field
from statistics import fmean
from xml.etree.ElementTree import Element

import networkx as nx

from qpasses.base.text import printable
from qpasses.report.data import Report
from qpasses.report.page.markup import svg, tag
from qpasses.report.summary import shortened

_LINE_HEIGHT, _PADDING, _LETTER_WIDTH = 14, 8, 6.7
_GAP, _ROW_GAP = 12, 24
_NAME_LETTERS, _LINE_LETTERS = 26, 34


@dataclass(eq=False)
class _Box:
    """A node or a value. Without lines it is a lane, in which an edge passes a row."""

    lines: list[str] = field(default_factory=list)
    kind: str = "lane"
    title: str = ""
    x: float = 0.0
    top: float = 0.0
    row_bottom: float = 0.0

    @property
    def width(self) -> float:
        return max((len(line) * _LETTER_WIDTH + 2 * _PADDING for line in self.lines), default=0)

    @property
    def height(self) -> float:
        return len(self.lines) * _LINE_HEIGHT + _PADDING if self.lines else 0


def look(sketch: Report) -> Hashable:
    """Give what a reader would see, so that two drawings can be compared."""
    graph = _dataflow(sketch)
    return frozenset(
        (*box.lines, *(source.lines[0] for source in graph.pred[box])) for box in graph
    )


def drawing(sketch: Report, label: str) -> Element:
    if not (graph := _dataflow(sketch)):
        return tag("p", "nothing", class_="soft")
    rows = _rows_with_lanes(graph)
    width = max(sum(box.width + _GAP for box in row) for row in rows)
    top = 1.0
    for row in rows:
        _place(row, graph, width, top)
        top = row[0].row_bottom + _ROW_GAP
    edges = [_edge(source, reader, graph) for source, reader in graph.edges()]
    boxes = [_box(box) for box in graph if box.lines]
    return svg(width, top - _ROW_GAP + 1, label, *edges, *boxes)


def _dataflow(sketch: Report) -> nx.DiGraph[_Box]:
    graph: nx.DiGraph[_Box] = nx.DiGraph()
    sources: dict[str, _Box] = {}

    def source_of(name: str) -> _Box:
        is_constant = name.endswith("}")
        lines = _wrapped(name) if is_constant else [shortened(name, _NAME_LETTERS)]
        graph.add_node(sources.setdefault(name, _Box(lines, "value", name)))
        return sources[name]

    for node in sketch["nodes"]:
        operands = [source_of(name) for name in node["inputs"]]
        details = [f"{at}: {text}" for at, text in node["constants"].items()]
        details += (f"{name}={text}" for name, text in node["attributes"].items())
        box = _Box([printable(node["op"]), *itertools.chain(*map(_wrapped, details))], "operator")
        graph.add_node(box)
        graph.add_edges_from((operand, box) for operand in operands)
        sources.update(dict.fromkeys(node["outputs"], box))
    for name in sketch["results"]:
        source_of(name)
    return graph


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(printable(text), _LINE_LETTERS, subsequent_indent="   ")


def _rows_with_lanes(graph: nx.DiGraph[_Box]) -> list[list[_Box]]:
    """Put each operand just above its first reader. An edge gets a lane in each row it passes."""
    rows = [list(row) for row in nx.topological_generations(graph.reverse())][::-1]
    depths = {box: depth for depth, row in enumerate(rows) for box in row}
    for source, reader in list(graph.edges()):
        if passed := rows[depths[source] + 1 : depths[reader]]:
            lanes = [_Box() for _ in passed]
            for row, lane in zip(passed, lanes, strict=True):
                row.append(lane)
            graph.remove_edge(source, reader)
            graph.add_edges_from(itertools.pairwise([source, *lanes, reader]))
    return rows


def _place(row: list[_Box], graph: nx.DiGraph[_Box], width: float, top: float) -> None:
    """Center a row, with each box near what it reads, so that few edges cross."""
    row.sort(key=lambda box: fmean([source.x for source in graph.pred[box]] or [width]))
    left = (width - sum(box.width + _GAP for box in row) + _GAP) / 2
    for box in row:
        box.x, box.top = left + box.width / 2, top
        box.row_bottom = top + max(other.height for other in row)
        left += box.width + _GAP


def _edge(source: _Box, reader: _Box, graph: nx.DiGraph[_Box]) -> Element:
    """Go straight down to the end of the row, and turn only in the gap, where no box is."""
    siblings = sorted(graph.pred[reader], key=lambda box: box.x)
    offset = (siblings.index(source) + 0.5) / len(siblings) - 0.5
    end, middle = reader.x + offset * reader.width / 2, source.row_bottom + _ROW_GAP / 2
    path = f"M{source.x:.1f} {source.top + source.height:.1f}V{source.row_bottom:.1f}"
    path += f"C{source.x:.1f} {middle:.1f} {end:.1f} {middle:.1f} {end:.1f} {reader.top:.1f}"
    return tag("path", d=path)


def _box(box: _Box) -> Element:
    left = box.x - box.width / 2
    frame = tag("rect", x=left, y=box.top, width=box.width, height=box.height, rx=5)
    lines = [
        tag("text", line, x=left + _PADDING, y=box.top + _LINE_HEIGHT * number + 1)
        for number, line in enumerate(box.lines, 1)
    ]
    return tag("g", tag("title", box.title or box.lines[0]), frame, *lines, class_=box.kind)
