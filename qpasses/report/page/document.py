"""The page's sections."""

from __future__ import annotations

from collections.abc import Iterator
from importlib.resources import files
from pathlib import PurePath
from xml.etree.ElementTree import Element, tostring

from qpasses.report import inspection, summary
from qpasses.report.data import Report
from qpasses.report.page.drawing import drawing
from qpasses.report.page.markup import table, tag
from qpasses.report.page.plot import error_plot

_SIDES = ("before", "after")
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def render(report: Report) -> str:
    title = f"qpasses: {PurePath(report['model']).name}"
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
    overview = _inspection if "scheme" in report else _overview
    sections = (*overview(report), *_errors(report), *_rules(report), *_listings(report))
    page = tag("html", head, tag("body", tag("h1", title), *sections), lang="en")
    return "<!doctype html>\n" + tostring(page, encoding="unicode", method="html")


def _inspection(report: Report) -> Iterator[Element]:
    yield tag("pre", *(tag("div", line or " ") for line in inspection.render(report).splitlines()))


def _overview(report: Report) -> Iterator[Element]:
    if verdict := report.get("validation"):
        status = verdict["status"]
        words = tag("strong", f"Validation: {status}; "), tag("span", verdict["summary"])
        yield tag("p", *words, class_=f"verdict {status}")
    elif "error" in report:
        yield tag("p", report["error"], class_="verdict failed")
    yield from (tag("p", remark) for remark in summary.remarks(report))
    if totals := summary.totals(report):
        yield tag(
            "div",
            table((f"target {report['target']}" if "target" in report else "", *_SIDES), totals),
            table(("operator", *_SIDES), summary.changed_operators(report)),
            class_="pair",
        )


def _errors(report: Report) -> Iterator[Element]:
    if layers := report.get("validation", {}).get("layers"):
        yield tag("h2", "Error by layer")
        yield tag("p", "Dots are errors; dashes are the bounds they were held to.", class_="soft")
        yield error_plot(layers)


def _rules(report: Report) -> Iterator[Element]:
    if report.get("rules"):
        yield tag("h2", "Rules applied")
    for name, times in report.get("rules", {}).items():
        example = report["examples"].get(name, {})
        place = f", first at {example['node']}" if example.get("node") else ""
        yield tag("h3", name)
        yield tag("p", f"{example.get('summary', '')} Applied {times:,}x{place}.", class_="soft")
        figures = [
            tag("figure", tag("figcaption", side), drawing(example[side], f"{name}, {side}"))
            for side in _SIDES
            if side in example
        ]
        yield tag("div", *figures, class_="pair")


def _listings(report: Report) -> Iterator[Element]:
    """Every list of entries in the report, such as the blockers and what rules noted."""
    for section, entries in report.items():
        if isinstance(entries, list) and entries and isinstance(entries[0], dict):
            columns = list(dict.fromkeys(key for entry in entries for key in entry))
            yield tag("h2", section.replace("_", " ").capitalize())
            yield table(columns, ([entry.get(key) for key in columns] for entry in entries))
