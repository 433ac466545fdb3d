"""The report as plain data: what `--report` writes and every other form is drawn from."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeAlias

import onnx_ir as ir

from qpasses.graph.constants import is_constant
from qpasses.graph.operators import operator
from qpasses.graph.structure import walk
from qpasses.graph.text import attribute_text, operand_text
from qpasses.rewrite.observer import Change, Observer
from qpasses.rewrite.target import Analysis

Report: TypeAlias = dict[str, Any]

_MAX_SKETCHED_NODES = 14


def census(model: ir.Model, analyses: Sequence[Analysis] = ()) -> Report:
    """Count the nodes, Constant apart. The analyses need inferred facts."""
    counts = Counter(operator(node) for node in walk(model.graph))
    del counts["Constant"]
    return {
        "nodes": counts.total(),
        "opset": model.opset_imports.get(""),
        "ops": dict(counts.most_common()),
        **{key: figure for one in analyses for key, figure in one.summary(model.graph).items()},
    }


class Recorder(Observer):
    """Counts the nodes before and after, and sketches the first rewrite by each rule."""

    def __init__(self, analyses: Sequence[Analysis]) -> None:
        self._analyses = analyses
        self.before: Report = {}
        self.after: Report = {}
        self.examples: Report = {}

    def started(self, model: ir.Model) -> None:
        self.before = census(model, self._analyses)

    def rewriting(self, change: Change) -> None:
        if change.step.name not in self.examples:
            self.examples[change.step.name] = {
                "summary": change.step.summary,
                "node": change.root.name if change.root else None,
                "before": _sketch(change.replaced, change.old_values),
                "after": _sketch(change.built, list(change.results.values())),
            }

    def finished(self, model: ir.Model) -> None:
        self.after = census(model, self._analyses)


def _sketch(nodes: Sequence[ir.Node], results: Sequence[ir.Value]) -> Report:
    return {
        "nodes": [_sketched(node) for node in nodes[-_MAX_SKETCHED_NODES:]],
        "results": [operand_text(value) for value in results],
    }


def _sketched(node: ir.Node) -> Report:
    operands = [(at, value) for at, value in enumerate(node.inputs) if value is not None]
    stated = (one for one in node.attributes.values() if one.type != ir.AttributeType.GRAPH)
    return {
        "op": node.op_type,
        "inputs": [value.name for _, value in operands if not is_constant(value)],
        "constants": {str(at): operand_text(value) for at, value in operands if is_constant(value)},
        "attributes": {attribute.name: attribute_text(attribute) for attribute in stated},
        "outputs": [value.name for value in node.outputs],
    }
