"""Findings as sentences and as the plain data of the report."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qpasses.execution.executor import Values
from qpasses.execution.program import Program
from qpasses.runtime.messages import RunFailure, Sample
from qpasses.validation.difference import compare, distance
from qpasses.validation.findings import Finding, Uncheckable
from qpasses.validation.structure import quantizes
from qpasses.validation.whole import Drift, Noise

_DEPLOYED = "As deployed, with onnxruntime's default options,"
_NOTICEABLE = 1e-3


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def mismatch(layer: Finding, region: Path | None) -> str:
    source = f" from {layer.node}" if layer.node else ""
    text = f"the models differ: value {layer.value!r}{source} {layer.difference}"
    if layer.rules:
        text += f"; it was made by {', '.join(layer.rules)}, so {_disable(layer.rules)}"
    return text + (f"; the region is saved in {region}" if region else "")


def uncheckable(problem: Uncheckable) -> str:
    text = f"cannot check {problem.subject}: {problem.reason}"
    return f"{text}; {_disable(problem.rules)}, or --no-verify" if problem.rules else text


def within(layers: Sequence[Finding]) -> str:
    if not (count := len(layers)):
        return "no piece has changed"
    text = f"each of {count:,} changed pieces" if count > 1 else "the one changed piece"
    lossy = sum(layer.loss is not None for layer in layers)
    note = f" ({lossy:,} lossy, held to the rule's own definition)" if lossy else ""
    return f"{text} is within its bound{note}"


def broken(failure: RunFailure, layers: Sequence[Finding]) -> str:
    """Blames the rules behind the nodes that the runtime names, or else all that were seen."""
    named = [one for one in layers if one.node and f"'{one.node.proto.name}'" in str(failure)]
    rules = list(dict.fromkeys(rule for layer in named or layers for rule in layer.rules))
    text = f"onnxruntime runs the original but not the candidate: {failure}"
    return f"{text}; {_disable(rules)}" if rules else text


def noisy(output: str, error: float | None, least: float) -> str:
    ratio = -math.inf if error is None else -20 * math.log10(error)
    return (
        f"output {output!r} has a signal-to-noise ratio of {ratio:.1f} dB, "
        f"below the {least:g} dB of --min-snr"
    )


def coarser(original: Program, candidate: Program) -> str:
    """Point to `compare`, if the candidate is the original quantized or in half precision."""

    def count(program: Program) -> int:
        nodes = (node for part in program.nested for node in part.nodes)
        return sum(quantizes(node) or bool(node.definition.quantized) for node in nodes)

    is_coarser = (count(candidate) and not count(original)) or candidate.halves - original.halves
    advice = "; the candidate has fewer bits, so measure it with `qpasses compare`"
    return advice if is_coarser else ""


def constant_outputs(samples: Sequence[Sample], outputs: Values) -> list[str]:
    """Say which outputs are the same whatever the input, since their agreeing shows nothing."""
    names = [name for name, values in outputs.items() if _is_same_throughout(values)]
    if not names or not any(samples) or len(samples) < 2:
        return []
    others = f" (and {len(names) - 1} more)" if names[1:] else ""
    return [f"Output {names[0]!r}{others} does not depend on the input, on these samples."]


def _is_same_throughout(values: Sequence[Any]) -> bool:
    """Samples differ in size, so what is compared is the first row of each."""
    if not all(isinstance(value, np.ndarray) and value.dtype.kind == "f" for value in values):
        return False
    rows = [
        value.reshape(-1, value.shape[-1] if value.ndim else 1) for value in values if value.size
    ]
    return bool(rows) and all(
        one.shape[1] == rows[0].shape[1] and (one == rows[0][0]).all() for one in rows
    )


def deployed_notes(entries: Sequence[dict[str, Any]], is_lossy: bool) -> list[str]:
    if not entries:
        return []
    worst = max(
        entries, key=lambda entry: math.inf if entry["distance"] is None else entry["distance"]
    )
    if not (apart := worst["distance"]):
        return [f"{_DEPLOYED} the outputs are equal."] if apart == 0 else []
    note = f"{_DEPLOYED} output {worst['name']!r} differs by {_percent(apart)}."
    if not is_lossy and apart > _NOTICEABLE and (noise := worst["noise"]) and 3 * noise >= apart:
        note += f" Rounding alone moves the original's by {_percent(noise)}."
    return [note]


def _percent(share: float) -> str:
    return f"{100 * share:.0f}%" if share >= 0.1 else f"{100 * share:.2g}%"


def sample_entry(sample: Sample) -> dict[str, Any]:
    return {
        name: list(np.shape(one[0] if isinstance(one, list) and one else one))
        for name, one in sample.items()
    }


def output_entry(name: str, expected: list[Any], actual: list[Any]) -> dict[str, Any]:
    difference = compare(expected, actual)
    return {
        "name": name,
        "max_error": _number(difference.largest),
        "relative_error": _number(distance(expected, actual) if difference.share else 0.0),
        "differing": difference.share,
    }


def layer_entry(layer: Finding) -> dict[str, Any]:
    difference = layer.difference
    entry = {
        "value": layer.value,
        "node": layer.node.proto.name if layer.node else None,
        "operator": layer.node.op if layer.node else None,
        "rules": list(layer.rules),
        "error": _number(difference.error),
        "bound": _number(difference.bound),
        "unit": difference.unit,
        "differing": difference.share,
    }
    return entry if layer.loss is None else entry | {"loss": _number(layer.loss)}


def deployed_entries(
    noise: Noise, outputs: Values, drifts: Sequence[Drift]
) -> list[dict[str, Any]]:
    before = noise.exact if isinstance(noise.deployed, RunFailure) else noise.deployed
    apart, original, result = (
        noise.errors(outputs, before),
        noise.errors(before),
        noise.errors(outputs),
    )
    return [
        {
            "name": drift.output,
            "distance": _number(apart[drift.output]),
            "original": _number(original[drift.output]),
            "result": _number(result[drift.output]),
            "noise": _number(noise.known(drift.output)),
            "bound": _number(drift.bound),
        }
        for drift in drifts
    ]


def _disable(rules: Sequence[str]) -> str:
    return f"pass --disable {','.join(rules)}"


def _number(value: float) -> float | None:
    """JSON has no infinity."""
    return float(value) if math.isfinite(value) else None
