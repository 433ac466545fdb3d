"""The page's sections."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator
from importlib.resources import files
from pathlib import PurePath
from xml.etree.ElementTree import Element, tostring

from qpasses.report import accuracy, inspection, summary
from qpasses.report.data import Report
from qpasses.report.page.drawing import drawing, look
from qpasses.report.page.markup import table, tag
from qpasses.report.page.overview import overview
from qpasses.report.page.plot import bound_plot, frontier_plot, harm_plot

_MAX_OUTPUTS, _MAX_PLOTTED = 4, 20
_SHOWN_ABOVE = ("outputs", "layers", "frontier")
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def render(report: Report) -> str:
    title = f"qpasses: {PurePath(report.get('candidate') or report['model']).name}"
    style = tag("style")
    style.text = files(__package__).joinpath("style.css").read_text(encoding="utf-8")
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("title", title),
        style,
    )
    page = tag("html", head, tag("body", tag("h1", title), *_body(report)), lang="en")
    return "<!doctype html>\n" + tostring(page, encoding="unicode", method="html")


def _body(report: Report) -> Iterator[Element]:
    if "candidate" in report:
        yield tag("p", f"{report['candidate']}, against {report['model']}", class_="soft")
    lead = _inspection if "scheme" in report else overview
    for section in (lead, _outputs, _harm, _frontier, _pieces, _graph, _rules, _listings):
        yield from section(report)
    for path, own in report.get("graphs", {}).items():
        yield tag("section", tag("h1", path), *_body(own))


def _inspection(report: Report) -> Iterator[Element]:
    yield tag("pre", *(tag("div", line or " ") for line in inspection.render(report).splitlines()))


def _outputs(report: Report) -> Iterator[Element]:
    if outputs := accuracy.ranked_outputs(report):
        header, *rows = accuracy.output_table(outputs)
        yield tag("h2", "Outputs")
        yield table(header, rows[:_MAX_OUTPUTS])
        if rest := rows[_MAX_OUTPUTS:]:
            yield _folded(f"{len(rest):,} more", table(header, rest))


def _harm(report: Report) -> Iterator[Element]:
    if not (layers := report.get("layers")):
        return
    shown = layers[:_MAX_PLOTTED]
    yield tag("h2", "Harm by layer")
    note = f"The worst {len(shown)} of {len(layers):,}. " if layers[_MAX_PLOTTED:] else ""
    note += f"A bar shows {accuracy.weighed_on(report)} with only the error that one layer adds."
    if any(layer.get("estimated") for layer in shown):
        note += " A pale bar is estimated from a group that was measured together."
    yield tag("p", note, class_="soft")
    yield harm_plot(shown, report.get("budget", {}))
    last = "form" if "form" in layers[0] else "cause"
    rows = (
        [layer["node"], accuracy.harm(layer), layer.get("form") or accuracy.explanation(layer)]
        for layer in layers
    )
    yield _folded(f"Every layer, with its {last}", table(["node", "harm", last], rows))


def _frontier(report: Report) -> Iterator[Element]:
    if plans := report.get("frontier"):
        yield tag("h2", "Speed against error" if "speedup" in plans[0] else "Size against error")
        note = "Each dot is a plan that was weighed. The error of a hollow one is an estimate."
        yield tag("p", note, class_="soft")
        yield frontier_plot(plans, report.get("budget", {}))
    if forms := report.get("forms"):
        yield table(["form", "layers"], forms.items())


def _pieces(report: Report) -> Iterator[Element]:
    if not (pieces := report.get("validation", {}).get("layers")):
        return
    differing = [piece for piece in pieces if piece["error"] != 0]
    yield tag("h2", "Validation by layer")
    note = f"Of {len(pieces):,} pieces that were run, {len(pieces) - len(differing):,} are exact."
    if differing:
        note += " These come nearest to their bounds: a dot is the error, and a stroke the bound."
    yield tag("p", note, class_="soft")
    for unit in dict.fromkeys(piece["unit"] for piece in differing):
        alike = (piece for piece in differing if piece["unit"] == unit)
        yield bound_plot(heapq.nlargest(_MAX_PLOTTED // 2, alike, key=_share_of_bound), unit)


def _share_of_bound(piece: Report) -> float:
    error, bound = piece["error"], piece.get("bound")
    return math.inf if error is None or bound == 0 else error / (bound or math.inf)


def _graph(report: Report) -> Iterator[Element]:
    if totals := summary.totals(report):
        heading, operators = summary.heading(report), summary.changed_operators(report)
        tables = [table(heading, totals), table(heading._replace(label="operator"), operators)]
        yield tag("h2", "Graph")
        yield tag("div", *tables[: 2 if operators else 1], class_="pair")


def _rules(report: Report) -> Iterator[Element]:
    if not (rules := report.get("rules")):
        return
    examples = {name: report.get("examples", {}).get(name, {}) for name in rules}
    rows = ([name, f"{times:,}", examples[name].get("summary")] for name, times in rules.items())
    yield tag("h2", "Rules applied")
    yield table(["rule", "times", "what it does"], rows)
    for name, example in examples.items():
        if example and look(example["before"]) != look(example["after"]):
            figures = (
                tag("figure", tag("figcaption", side), drawing(example[side], f"{name}, {side}"))
                for side in ("before", "after")
            )
            yield tag("h3", name)
            yield tag("p", f"First at {example['node']}" if example["node"] else "", class_="soft")
            yield tag("div", *figures, class_="pair")


def _listings(report: Report) -> Iterator[Element]:
    """Show every other list of entries in the report, such as the blockers and what rules noted."""
    for section, entries in report.items():
        is_list = isinstance(entries, list) and entries and isinstance(entries[0], dict)
        if is_list and section not in _SHOWN_ABOVE:
            columns = list(dict.fromkeys(key for entry in entries for key in entry))
            yield tag("h2", section.replace("_", " ").capitalize())
            yield table(columns, ([entry.get(key) for key in columns] for entry in entries))


def _folded(title: str, content: Element) -> Element:
    return tag("details", tag("summary", title), content)
