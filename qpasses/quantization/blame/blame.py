"""The report's `layers`: what adds error on one sample, most harmful first."""

from __future__ import annotations

from contextlib import closing
from typing import Any

import numpy as np

from qpasses.metrics.measure import Measure
from qpasses.metrics.outputs import decibels
from qpasses.quantization.blame.branches import along_taken_branches
from qpasses.quantization.blame.harm import Harm, harms, measuring
from qpasses.quantization.blame.pair import Pair
from qpasses.quantization.blame.walk import Layer, Walk
from qpasses.runtime.client import Runtime
from qpasses.runtime.messages import Sample
from qpasses.runtime.program import Node, Program
from qpasses.validation.alignment.layers import layer_behind
from qpasses.validation.alignment.nearest import Matcher
from qpasses.validation.alignment.values import Shelf

_MIN_RUNS = 42
_ELEMENTS_IN_ALL_RUNS = 3e9
"""Sets the number of runs from the size of the model's values. A clock would not repeat."""


def blame(pair: Pair, sample: Sample, judge: Measure, runtime: Runtime) -> list[dict[str, Any]]:
    with closing(Shelf()) as shelf, np.errstate(all="ignore"):
        reference = along_taken_branches(pair.reference, sample, runtime, shelf)
        candidate = along_taken_branches(pair.candidate, pair.for_candidate(sample), runtime, shelf)
        matcher = Matcher(reference, candidate, pair.inputs, pair.outputs)
        if not (layers := Walk(matcher, shelf).layers()):
            return []
        runs = max(_MIN_RUNS, int(_ELEMENTS_IN_ALL_RUNS / max(matcher.elements, 1)))
        with measuring(layers, reference, judge.logits or pair.outputs, judge, runtime) as measure:
            weighed = harms(layers, measure, runs)
    ranked = sorted(layers, key=lambda layer: (weighed[layer].size, layer.noise), reverse=True)
    return [_entry(layer, weighed[layer], reference.program) for layer in ranked]


def _entry(layer: Layer, harm: Harm, reference: Program) -> dict[str, Any]:
    value = next(iter(layer.errors))
    behind = layer_behind(value, reference) or reference.producers.get(value)
    entry = {
        "node": _name(layer.node),
        "op": layer.node.op,
        "reference_node": behind and _name(behind),
        "value": value,
        "snr_db": decibels(1, harm.noise),
        "local_snr_db": decibels(1, layer.noise),
        "cause": layer.cause and layer.cause.name,
    }
    optional = {
        "evidence": layer.cause and layer.cause.evidence,
        "kl": harm.kl,
        "judged_db": decibels(1, harm.noise * harm.hidden) if harm.hidden > 1 else None,
        "span": layer.span if layer.span > 1 else None,
        "estimated": harm.is_estimated or None,
    }
    return entry | {key: value for key, value in optional.items() if value is not None}


def _name(node: Node) -> str:
    return node.proto.name or node.writes[0]
