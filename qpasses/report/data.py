"""The report as plain data: what `--report` writes and every other form is drawn from."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeAlias

import onnx_ir as ir

from qpasses.analysis.layers import layers
from qpasses.graph.operators import operator
from qpasses.graph.structure import walk
from qpasses.graph.text import operand_text
from qpasses.rewrite.observer import Change, Observer

Report: TypeAlias = dict[str, Any]

_MAX_SKETCHED_NODES = 14


def census(model: ir.Model) -> Report:
    """Node counts leave out Constant nodes."""
    counts = Counter(operator(node) for node in walk(model.graph))
    del counts["Constant"]
    return {
        "nodes": counts.total(),
        "opset": model.opset_imports.get(""),
        "ops": dict(counts.most_common()),
    }


def layer_census(model: ir.Model) -> Report:
    """Matmuls and convolutions, as onnxruntime would run them. Needs inferred facts."""
    found = layers(model.graph)
    return {
        "layers": len(found),
        "integer_layers": sum(layer.integer for layer in found),
        "quantized_layers_in_float": sum(one.quantized and not one.integer for one in found),
    }


class Surveyor(Observer):
    """Fills in a report's `before`, `after` and `examples`: the first rewrite by each rule."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._examples: Report = {}

    def started(self, model: ir.Model) -> None:
        self._report.setdefault("before", {}).update(census(model) | layer_census(model))

    def rewriting(self, change: Change) -> None:
        if change.step.name not in self._examples:
            self._examples[change.step.name] = {
                "summary": change.step.summary,
                "node": change.root.name if change.root else None,
                "before": _sketch(change.replaced, change.old_values),
                "after": _sketch(change.built, list(change.results.values())),
            }

    def finished(self, model: ir.Model) -> None:
        self._report.setdefault("after", {}).update(census(model) | layer_census(model))
        self._report["examples"] = self._examples


def _sketch(nodes: Sequence[ir.Node], results: Sequence[ir.Value]) -> Report:
    return {
        "nodes": [
            {
                "op": node.op_type,
                "inputs": [operand_text(value) for value in node.inputs if value is not None],
                "outputs": [value.name for value in node.outputs],
            }
            for node in nodes[-_MAX_SKETCHED_NODES:]
        ],
        "results": [operand_text(value) for value in results],
    }
