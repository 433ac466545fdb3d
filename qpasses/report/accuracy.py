"""The words and tables for how far the outputs moved, which the terminal and the page share."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from qpasses.base.options import MAX_DB
from qpasses.base.text import printable
from qpasses.report.data import Report
from qpasses.report.summary import shortened


class Verdict(NamedTuple):
    title: str
    status: str
    grounds: str


def decibels(snr: float) -> str:
    return "equal" if snr >= MAX_DB else f"{snr:.1f} dB"


_CPUS = {"avx2": "with AVX2", "vnni": "with VNNI", "arm": "on ARM, by borrowed rates"}
_COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "kl": ("KL", "{:.3g}".format),
    "snr_db": ("SNR", decibels),
    "judged_db": ("judged", decibels),
    "cosine": ("cosine", "{:.5f}".format),
    "top1": ("top-1", "{:.1%}".format),
    "equal": ("equal", "{:.1%}".format),
}


def verdicts(report: Report) -> Iterator[Verdict]:
    if validation := report.get("validation"):
        yield Verdict("Validation", validation["status"], validation["summary"])
    if budget := report.get("budget"):
        limits = [f"an SNR of at least {budget['min_snr']:g} dB"] if "min_snr" in budget else []
        limits += [f"a KL of at most {budget['max_kl']:g}"] if "max_kl" in budget else []
        status = "missed" if "error" in report else "met"
        asked = f"it asks for {' and '.join(limits)} {measured_on(report)}".strip()
        yield Verdict("Budget", status, asked + (_binding(report) if "min_snr" in budget else ""))


def _binding(report: Report) -> str:
    """Name the part that is nearest to an SNR budget, where the table does not show it."""
    outputs = [output for output in report.get("outputs", ()) if "judged_db" in output]
    worst = min(outputs, key=lambda output: output["judged_db"], default=None)
    if worst is None or worst["judged_db"] >= MAX_DB or not ("part" in worst or outputs[1:]):
        return ""
    part = f" in {worst['part']}" if "part" in worst else ""
    return f", and '{printable(worst['name'])}' has {decibels(worst['judged_db'])}{part}"


def measured_on(report: Report) -> str:
    samples = report.get("samples")
    count, kind = (samples["held_out"], "held-out ") if isinstance(samples, dict) else (samples, "")
    return f"on {count:,} {kind}sample{'s' * (count != 1)}" if count else ""


def ranked_outputs(report: Report) -> list[Report]:
    """Put a language model's logits first, and then the worst."""

    def rank(output: Report) -> tuple[float, float]:
        snr = output.get("judged_db", output["snr_db"])
        return -output.get("kl", -1), MAX_DB + output.get("equal", 1) if snr is None else snr

    return sorted(report.get("outputs", ()), key=rank)


def output_table(outputs: Sequence[Report]) -> list[list[str]]:
    """Give a header, and a row for each output, with the columns that some output has."""
    keys = [key for key in _COLUMNS if any(output.get(key) is not None for output in outputs)]
    if not any("part" in output for output in outputs):
        keys = [key for key in keys if key != "judged_db"]

    def cell(output: Report, key: str) -> str:
        return "" if output.get(key) is None else _COLUMNS[key][1](output[key])

    rows = ([output["name"], *(cell(output, key) for key in keys)] for output in outputs)
    return [["output", *(_COLUMNS[key][0] for key in keys)], *rows]


def oddities(report: Report) -> Iterator[str]:
    """Say what the figures alone would hide, and what the plan gains and leaves."""
    for key, sentence in (
        ("non_finite", "Output '{}' has {:,} new NaNs or infinities."),
        ("shape_mismatches", "Output '{}' has another shape in {:,} of the samples."),
    ):
        if odd := next((output for output in report.get("outputs", ()) if key in output), None):
            yield sentence.format(printable(odd["name"]), odd[key])
    if plan := report.get("plan"):
        yield from _plan(plan, report.get("estimated_speedup", {}))


def _plan(plan: Report, speedups: Report) -> Iterator[str]:
    key, word = ("speedup", "faster") if "speedup" in plan else ("shrinkage", "smaller")
    each = [f"{gain:.2f}x {_CPUS.get(cpu, cpu)}" for cpu, gain in speedups.items()]
    if each or "safer" in plan:
        yield f"Estimated gain: {', '.join(each) or f'{plan[key]:.2f}x {word}'}."
    if "safer" in plan:
        more, cost = plan[key] / plan["safer"][key] - 1, "time" if key == "speedup" else "room"
        yield f"A plan with half the error would take {more:.0%} more {cost}."
        yield f"Output '{shortened(plan['bound_by'], 40)}' takes {plan['spent']:.0%} of the budget."
    for reason, nodes in plan["float"].items():
        yield f"Left in float: {len(nodes):,} ({reason})."


def harm(layer: Report) -> str:
    """Spell what a layer's error alone does to the outputs. A tilde marks an estimate."""
    about = "~" if layer.get("estimated") else ""
    if layer.get("kl") is not None:
        return f"KL {about}{layer['kl']:.2g}"
    snr: float = layer["judged_db" if "judged_db" in layer else "snr_db"]
    return about + decibels(snr) if snr < MAX_DB else "0"


def weighed_on(report: Report) -> str:
    """Name the outputs that the layers' harm was measured at."""
    is_one_of_many = "worst_sample" in report and report["samples"] > 1
    return "the worst sample's outputs" if is_one_of_many else "the outputs"


def place(layer: Report) -> str:
    """Name the reference's node, unless the candidate's name already holds it."""
    other = layer.get("reference_node") or ""
    return "" if other in layer["node"] else other


def explanation(layer: Report) -> str:
    parts = [f"{layer['cause']}: {layer['evidence']}"] if layer.get("cause") else []
    if span := layer.get("span"):
        parts.append(f"taken as one with {span - 1} more, since no value between them matches")
    return "; ".join(parts)
