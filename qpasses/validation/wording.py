"""Findings as sentences and as the plain data of the report."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qpasses.runtime.messages import RunFailure, Sample
from qpasses.validation import bounds
from qpasses.validation.drift import Drift
from qpasses.validation.pieces.findings import Layer, Uncheckable


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def mismatch(layer: Layer, region: Path | None) -> str:
    source = f" from {layer.node}" if layer.node else ""
    text = f"the models differ: value {layer.value!r}{source} {layer.difference}"
    if layer.rules:
        text += f"; it was made by {', '.join(layer.rules)}, so {_disable(layer.rules)}"
    return text + (f"; the region is saved in {region}" if region else "")


def uncheckable(problem: Uncheckable) -> str:
    text = f"cannot check {problem.subject}: {problem.reason}"
    return f"{text}; {_disable(problem.rules)}, or --no-verify" if problem.rules else text


def within(layers: Sequence[Layer]) -> str:
    count = len(layers)
    text = f"each of {count:,} changed pieces" if count > 1 else "the one changed piece"
    lossy = sum(layer.loss is not None for layer in layers)
    note = f" ({lossy:,} lossy, held to the rule's own definition)" if lossy else ""
    return f"{text} is within its bound{note}"


def broken(failure: RunFailure, layers: Sequence[Layer]) -> str:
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


def drifted(drift: Drift) -> str:
    off = f"output {drift.output!r} is {drift.error:.2%} off"
    return f"{off}, where rounding explains {drift.bound:.2%}"


def sample_entry(sample: Sample) -> dict[str, Any]:
    return {
        name: list(np.shape(one[0] if isinstance(one, list) and one else one))
        for name, one in sample.items()
    }


def output_entry(name: str, expected: list[Any], actual: list[Any]) -> dict[str, Any]:
    difference = bounds.compare(expected, actual, bounds.Bound())
    return {
        "name": name,
        "max_error": _number(difference.largest),
        "relative_error": _number(bounds.distance(expected, actual) if difference.share else 0.0),
        "differing": difference.share,
    }


def layer_entry(layer: Layer) -> dict[str, Any]:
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


def deployed_entry(drift: Drift, original: float) -> dict[str, Any]:
    return {
        "name": drift.output,
        "original": _number(original),
        "result": _number(drift.error),
        "bound": _number(drift.bound),
    }


def _disable(rules: Sequence[str]) -> str:
    return f"pass --disable {','.join(rules)}"


def _number(value: float) -> float | None:
    """JSON has no infinity."""
    return float(value) if math.isfinite(value) else None
