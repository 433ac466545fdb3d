"""A few nodes drawn top to bottom."""

from __future__ import annotations

from xml.etree.ElementTree import Element

import networkx as nx

from qpasses.report.data import Report
from qpasses.report.page.markup import svg, tag

_BOX_HEIGHT, _ROW_HEIGHT, _GAP, _LETTER_WIDTH = 22, 44, 10, 6.8
_MAX_LETTERS = 16


def drawing(sketch: Report, label: str) -> Element:
    graph = _dataflow(sketch)
    if not graph:
        return tag("p", "nothing", class_="soft")
    # Counting from the results down puts each operand just above its first reader.
    rows = [list(row) for row in nx.topological_generations(graph.reverse())][::-1]
    widths = {key: len(_shortened(**graph.nodes[key])) * _LETTER_WIDTH + 14 for key in graph}
    spans = [sum(widths[key] + _GAP for key in row) for row in rows]
    width = max(spans, default=0)
    places = {}
    for depth, (row, span) in enumerate(zip(rows, spans, strict=True)):
        left = (width - span + _GAP) / 2
        for key in sorted(row):
            places[key] = left + widths[key] / 2, depth * _ROW_HEIGHT + 1
            left += widths[key] + _GAP
    edges = [_edge(places[source], places[reader]) for source, reader in graph.edges()]
    boxes = [_box(*places[key], widths[key], **facts) for key, facts in graph.nodes(data=True)]
    return svg(width, (len(rows) - 1) * _ROW_HEIGHT + _BOX_HEIGHT + 2, label, *edges, *boxes)


def _dataflow(sketch: Report) -> nx.DiGraph[int]:
    graph: nx.DiGraph[int] = nx.DiGraph()
    sources: dict[str, int] = {}

    def source_of(name: str) -> int:
        if name not in sources:
            sources[name] = len(graph)
            graph.add_node(len(graph), text=name, kind="value")
        return sources[name]

    for node in sketch["nodes"]:
        operands = [source_of(name) for name in node["inputs"]]
        key = len(graph)
        graph.add_node(key, text=node["op"], kind="operator")
        graph.add_edges_from((operand, key) for operand in operands)
        sources.update(dict.fromkeys(node["outputs"], key))
    for name in sketch["results"]:
        source_of(name)
    return graph


def _edge(source: tuple[float, float], reader: tuple[float, float]) -> Element:
    (x1, y1), (x2, y2) = source, reader
    return tag("line", x1=f"{x1:g}", y1=y1 + _BOX_HEIGHT, x2=f"{x2:g}", y2=y2)


def _box(x: float, y: float, width: float, text: str, kind: str) -> Element:
    return tag(
        "g",
        tag("title", text),
        tag("rect", x=f"{x - width / 2:g}", y=y, width=f"{width:g}", height=_BOX_HEIGHT, rx=5),
        tag("text", _shortened(text, kind), x=f"{x:g}", y=y + 15, text_anchor="middle"),
        class_=kind,
    )


def _shortened(text: str, kind: str) -> str:
    """Exporters put what tells names apart at the end; a constant's type is at its start."""
    if kind == "operator" or len(text) <= _MAX_LETTERS:
        return text
    return f"{text[: _MAX_LETTERS - 1]}…" if text.endswith("}") else f"…{text[1 - _MAX_LETTERS :]}"
