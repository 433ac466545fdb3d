"""Describe a model, and what stands between it and a target. Nothing is written."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from qpasses.analysis import saturation, scheme
from qpasses.analysis.layers import Layer, layers
from qpasses.errors import IllegalNodesError
from qpasses.graph.operators import describe, operator
from qpasses.graph.structure import graphs, walk
from qpasses.model.normalize import to_ir
from qpasses.model.specialize import specialize
from qpasses.model.stored import ModelSource, read
from qpasses.options import Options
from qpasses.report import blockers
from qpasses.report.data import Report, census, layer_census
from qpasses.rewrite.library import Library
from qpasses.rewrite.manager import Blocker, rewrite
from qpasses.rewrite.observer import Change, Observer
from qpasses.rewrite.target import Target
from qpasses.runtime.client import Runtime

_NO_TARGET = Target("none", "", stages=[])


def inspect(model: ModelSource, target: str | None = None, **options: Any) -> Report:
    """The quantization scheme, bytes by type, layers left in float and saturation risk.

    With a target, raises `IllegalNodesError` if any node is illegal as the model stands. Its
    `report` lists them all, each with whether `optimize` would lower it under these options.
    """
    chosen = Options(**options) if target is None else Options(target=target, **options)
    chosen.refuse(["runtime", "benchmark", "min_snr", "external_data"], "inspect")
    goal = _NO_TARGET if target is None else Library.installed(chosen.rules).select(chosen)
    stored = specialize(read(model), chosen)
    report: Report = {"model": stored.label, "bytes": stored.size}
    with Runtime() as runtime:
        as_it_stands = replace(goal, stages=[]), replace(chosen, opset=None)
        _, illegal = rewrite(to_ir(stored), *as_it_stands, runtime, [_Describer(report)])
        if target is not None:
            report |= {"target": goal.name, "blockers": blockers.entries(illegal)}
        if not illegal:
            return report
        lineage = _Lineage(report["blockers"])
        _, remaining = rewrite(to_ir(stored), goal, chosen, runtime, [lineage])
    lineage.annotate(remaining)
    error = _refusal(goal, illegal, is_lowerable=not remaining)
    error.report = report | {"lowerable": not remaining}
    raise error


def _refusal(goal: Target, illegal: list[Blocker], is_lowerable: bool) -> IllegalNodesError:
    advice = f"Run `qpasses optimize --target {goal.name}` on it" if is_lowerable else goal.advice
    first = f"{describe(illegal[0].node)} {illegal[0].objection}"
    others = f" (and {len(illegal) - 1} more)" if illegal[1:] else ""
    return IllegalNodesError(f"target {goal.name}: {first}{others}. {advice}")


class _Describer(Observer):
    def __init__(self, report: Report) -> None:
        self._report = report

    def started(self, model: ir.Model) -> None:
        graph = model.graph
        found = layers(graph)
        tensors = [kind._asdict() | {"count": n} for kind, n in scheme.kinds(graph).most_common()]
        self._report |= census(model) | layer_census(model)
        self._report |= {
            "scheme": {"styles": scheme.styles(graph), "tensors": tensors},
            "bytes_by_type": _bytes_by_type(graph),
            "float_layers": [_float_layer(layer) for layer in found if not layer.integer],
            "saturation": _saturation(graph),
        }


def _bytes_by_type(main: ir.Graph) -> dict[str, int]:
    sizes: Counter[str] = Counter()
    for graph in graphs(main):
        for value in graph.initializers.values():
            if (tensor := value.const_value) is not None:
                sizes[tensor.dtype.name.lower()] += tensor.nbytes
    return dict(sizes.most_common())


def _saturation(graph: ir.Graph) -> list[Report]:
    """From the weights alone: the worst case, in multiples of the layer's own rounding noise."""
    exposed = (one for one in saturation.products(graph) if one.stored.dtype == ir.DataType.INT8)
    return [
        {"node": one.layer.name, "op": operator(one.layer.node), "worst_case": one.worst_case}
        for one in exposed
        if one.worst_case > saturation.TOLERANCE
    ]


def _float_layer(layer: Layer) -> Report:
    if layer.quantized:
        reason = "is quantized, but onnxruntime finds no integer kernel for it"
    else:
        reason = "has only its weight quantized" if layer.quantized_weight else "is not quantized"
    return {"node": layer.name, "op": operator(layer.node), "reason": reason}


class _Lineage(Observer):
    """Follows each illegal node through the rewrites, to the nodes that stand for it at the end."""

    def __init__(self, entries: list[Report]) -> None:
        self._entries = {entry["node"]: entry for entry in entries}
        self._origins: dict[ir.Node, set[str | None]] = {}

    def started(self, model: ir.Model) -> None:
        self._origins = {
            node: {node.name} for node in walk(model.graph) if node.name in self._entries
        }

    def rewriting(self, change: Change) -> None:
        inherited = set().union(*(self._origins.get(node, ()) for node in change.replaced))
        self._origins.update(dict.fromkeys(change.built, inherited))

    def annotate(self, remaining: list[Blocker]) -> None:
        stuck = {name: one for one in remaining for name in self._origins.get(one.node, ())}
        for name, entry in self._entries.items():
            entry["lowerable"] = name not in stuck
            if name in stuck:
                node, objection, refusal = stuck[name]
                unchanged = (operator(node), objection) == (entry["op"], entry["reason"])
                left = f"it would leave a {operator(node)} that {objection}"
                entry["refusal"] = refusal if unchanged else left
