"""Findings as sentences."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qpasses.runtime.messages import RunFailure, Sample
from qpasses.runtime.program import Program
from qpasses.validation.alignment.structure import quantizes
from qpasses.validation.pieces.findings import Finding, Uncheckable, worst_of_each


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
    if not (count := len(layers := worst_of_each(layers))):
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


def noisy(output: str, ratio: float, least: float) -> str:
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


def constant_outputs(samples: Sequence[Sample], outputs: Sequence[Sample]) -> list[str]:
    """Say which outputs are the same whatever the input, since their agreeing shows nothing."""
    names = [name for name in outputs[0] if _is_same_throughout([own[name] for own in outputs])]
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


def _disable(rules: Sequence[str]) -> str:
    return f"pass --disable {','.join(rules)}"
