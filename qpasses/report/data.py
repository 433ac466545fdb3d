"""The report as plain data: what `--report` writes and every other form is drawn from."""

from __future__ import annotations

from collections import Counter
from typing import Any, TypeAlias

import onnx_ir as ir

from qpasses.graph.operators import operator
from qpasses.graph.structure import walk

Report: TypeAlias = dict[str, Any]


def census(model: ir.Model) -> Report:
    """Node counts leave out Constant nodes."""
    counts = Counter(operator(node) for node in walk(model.graph))
    del counts["Constant"]
    return {
        "nodes": counts.total(),
        "opset": model.opset_imports.get(""),
        "ops": dict(counts.most_common()),
    }
