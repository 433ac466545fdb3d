"""The top of the page: the verdict, then the outputs' distance, speed and size."""

from __future__ import annotations

from collections.abc import Iterator
from xml.etree.ElementTree import Element

from qpasses.base.options import MAX_DB
from qpasses.report import accuracy, application, summary
from qpasses.report.data import Report
from qpasses.report.page.markup import tag

_FAILURES = ("failed", "missed", "unverified")


def overview(report: Report) -> Iterator[Element]:
    verdicts = list(accuracy.verdicts(report))[::-1]
    for title, status, grounds in verdicts:
        words = tag("strong", f"{title}: {status}; "), tag("span", grounds)
        yield tag("p", *words, class_=f"verdict {status}")
    if "error" in report and not any(one.status in _FAILURES for one in verdicts):
        yield tag("p", report["error"], class_="verdict failed")
    yield from (tag("p", sentence) for sentence in application.sentences(report))
    if "bytes" in report.get("after", {}):
        yield tag("div", _distance(report), _speed(report), _size(report), class_="tiles")
    for sentence in (*accuracy.oddities(report), *summary.remarks(report), *summary.speed(report)):
        yield tag("p", sentence)


def _tile(title: str, figure: str, detail: str) -> Element:
    return tag("div", tag("div", title, class_="soft"), tag("b", figure), tag("div", detail))


def _distance(report: Report) -> Element:
    title = "Distance of the outputs"
    if outputs := accuracy.ranked_outputs(report):
        worst = outputs[0]
        where = f"of {summary.shortened(worst['name'], 30)} {accuracy.measured_on(report)}"
        if "kl" in worst:
            return _tile(title, f"KL {worst['kl']:.3g}", f"nats, {where}")
        if worst["snr_db"] is None:
            return _tile(title, f"{worst.get('equal', 1):.1%} equal", where)
        if worst["snr_db"] >= MAX_DB:
            return _tile(title, "0", f"equal {accuracy.measured_on(report)}")
        return _tile(title, accuracy.decibels(worst["snr_db"]), f"SNR {where}")
    validation = report.get("validation", {})
    for section, key, how in (
        ("deployed", "distance", "as deployed"),
        ("outputs", "relative_error", "optimizer off"),
    ):
        if distances := [entry[key] for entry in validation.get(section, ()) if key in entry]:
            if None in distances:
                return _tile(title, "infinite", f"shapes or NaNs differ, {how}")
            figure = f"{max(distances):.2g}"
            return _tile(title, figure, f"relative L2, {how}")
    return _tile(title, "not measured", "")


def _speed(report: Report) -> Element:
    timing = report.get("benchmark", {})
    if steps := [step for step in timing.get("steps", ()) if "speedup" in step]:
        figure = ", ".join(f"{step['speedup']:.2f}x" for step in steps)
        return _tile("Speed", figure, ", ".join(step["name"] for step in steps))
    if "speedup" in timing:
        return _tile("Speed", f"{timing['speedup']:.2f}x", summary.milliseconds(timing))
    for plan in report.get("frontier", ()):
        if plan["chosen"] and "speedup" in plan:
            return _tile("Speed", f"about {plan['speedup']:.1f}x", "an estimate")
    return _tile(
        "Speed", "not timed", "" if timing or "target" not in report else "pass --benchmark"
    )


def _size(report: Report) -> Element:
    before, after = report["before"]["bytes"], report["after"]["bytes"]
    return _tile("Size", _bytes(after), f"{after / before:.0%} of {_bytes(before)}")


def _bytes(count: int) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= 0.9995 * size:
            return f"{count / size:.3g} {unit}"
    return f"{count} bytes"
