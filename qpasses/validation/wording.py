"""Findings as sentences and as the plain data of the report."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qpasses.runtime.messages import Sample
from qpasses.validation import bounds
from qpasses.validation.bounds import Difference
from qpasses.validation.deployed import Deployed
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


def degraded(worst: Deployed) -> str:
    return (
        f"with onnxruntime's optimizer on, output {worst.output!r} is {worst.result:.2%} from its "
        f"exact values, against {worst.original:.2%} for the original; use another target"
    )


def noisy(output: str, error: float | None, least: float) -> str:
    ratio = -math.inf if error is None else -20 * math.log10(error)
    return (
        f"output {output!r} has a signal-to-noise ratio of {ratio:.1f} dB, "
        f"below the {least:g} dB of --min-snr"
    )


def sample_entry(sample: Sample) -> dict[str, Any]:
    return {
        name: list(np.shape(one[0] if isinstance(one, list) and one else one))
        for name, one in sample.items()
    }


def output_entry(
    name: str, difference: Difference, expected: list[Any], actual: list[Any]
) -> dict[str, Any]:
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


def deployed_entry(one: Deployed) -> dict[str, Any]:
    errors = {"original": one.original, "result": one.result, "bound": one.bound}
    return {"name": one.output} | {key: _number(error) for key, error in errors.items()}


def _disable(rules: Sequence[str]) -> str:
    return f"pass --disable {','.join(rules)}"


def _number(value: float) -> float | None:
    """JSON has no infinity."""
    return float(value) if math.isfinite(value) else None
