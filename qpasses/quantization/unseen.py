"""Where the samples say too little about a range: detections that they lack, inputs held fixed."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qpasses.base.arrays import Array, is_float
from qpasses.graph.operators import RANDOM, definition, operand, operator, weight_position
from qpasses.graph.structure import graphs, is_read_once, subgraphs, walk
from qpasses.ops import Trait
from qpasses.quantization.problem import Statistics

_RARE_LOGIT, _SURE_LOGIT = -2, 3
"""Scores that average under 0.12 mark rare events, and one of 0.95 must be within reach."""
_OBJECT_GAIN = 3
"""On objects, a detector's last features reach about 2.4 times as far as on empty pictures."""
_FEW_DETECTIONS = 4
"""So many samples with a detection halve the room that is left for others."""
_MOST_HEADROOM = 8
"""Three of a code's eight bits."""
_SCALING = ("Add", "Cast", "Div", "Mul", "Neg", "Sub")


def detection_logits(graph: ir.Graph) -> dict[ir.Value, dict[str | None, float]]:
    """Find the inputs of the Sigmoids that no layer follows.

    Each comes with the names of the values that it is computed from, and how far along the way
    these are: 0 before the first layer, and 1 after the last.
    """
    nodes = list(walk(graph))
    layers = [x for node in nodes if weight_position(node) is not None for x in node.inputs]
    inner = _layers_until(nodes, layers)
    sigmoids = (node for node in nodes if operator(node) == "Sigmoid")
    found = {}
    for logits in (operand(node) for node in sigmoids if node.outputs[0] not in inner):
        if is_read_once(logits):  # Otherwise it gates its own input.
            counts = _layers_until(nodes, [logits])
            most = max(counts.values()) or 1
            found[logits] = {value.name: 1 - n / most for value, n in counts.items() if value}
    return found


def _layers_until(
    nodes: list[ir.Node], ends: Collection[ir.Value | None]
) -> dict[ir.Value | None, int]:
    """Count the layers on the longest way from each value to one of `ends`."""
    counts = dict.fromkeys(ends, 0)
    for node in reversed(nodes):
        after = [counts[value] for value in node.outputs if value in counts]
        if after and node.op_type != "Shape":
            count = max(after) + (weight_position(node) is not None)
            counts |= {value: max(count, counts.get(value, 0)) for value in node.inputs}
    return counts


def headroom(logits: Statistics, detections: int, progress: float) -> float:
    """Give how many times its observed range a value on the way to these logits may take.

    The logits must be able to reach a sure score, and a network of ReLUs is about homogeneous.
    Beyond that, features answer to objects the more the later they come.
    """
    mean, high = float(logits.mean.mean()), float(logits.high.max())
    if mean > _RARE_LOGIT or high <= mean:
        return 1
    gain = 1 + (_OBJECT_GAIN - 1) / (1 + detections / _FEW_DETECTIONS)
    return float(min(max((_SURE_LOGIT - mean) / (high - mean), gain**progress), _MOST_HEADROOM))


def widened(seen: Statistics, times: float) -> Statistics:
    """Move the extremes away from the mean. A tensor that was never negative stays so."""
    floor = 0 if seen.low.min() >= 0 else -np.inf

    def wide(extremes: Array) -> Array:
        return np.asarray(np.maximum(seen.mean + times * (extremes - seen.mean), floor))

    earlier = seen.earlier and widened(seen.earlier, times)
    return replace(
        seen, peaks=wide(seen.peaks), low=wide(seen.low), high=wide(seen.high), earlier=earlier
    )


def set_by_fixed_inputs(graph: ir.Graph, fixed: Mapping[str, Array]) -> set[str | None]:
    """Name the values whose range is set by inputs that are the same in every sample.

    Those are computed from nothing else, or hold such an input, at most scaled or shifted.
    A mask does not count for the second kind, since it has no other magnitude to take.
    """
    varying = {value for body in graphs(graph) for value in body.inputs if value.name not in fixed}
    sources = [value for value in graph.inputs if value.name in fixed]
    reached, holding = set(sources), {v for v in sources if not _is_mask(fixed[v.name or ""])}
    for node in walk(graph):
        if subgraphs(node) or node.op_type in RANDOM or not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
        if not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
        is_moved = definition(node).has(Trait.MOVES_DATA)
        data = node.inputs if operator(node) in (*_SCALING, "Concat") else node.inputs[:is_moved]
        if not holding.isdisjoint(data):
            holding.update(node.outputs)
    return {value.name for value in holding | (reached - varying)}


def _is_mask(array: Array) -> bool:
    return bool(np.isin(array, (0, 1)).all()) and (array.size > 1 or not is_float(array))
