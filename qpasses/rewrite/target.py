"""A target is data: which nodes are legal, and which steps run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import onnx_ir as ir

from qpasses.rewrite.observer import Change
from qpasses.rewrite.steps import Step

Objection: TypeAlias = Callable[[ir.Node], str | None]
"""Why a runtime cannot take the node, or None if it can."""

Veto: TypeAlias = Callable[[Change], str | None]
"""Why a rewrite, though right, would do harm on the target; or None."""


@dataclass(frozen=True, eq=False)
class Analysis:
    """Figures that a rules package adds to reports. Each function sees a graph with its facts."""

    summary: Callable[[ir.Graph], dict[str, Any]]
    """For `before` and `after`, and for `inspect`."""
    details: Callable[[ir.Graph], dict[str, Any]]
    """For `inspect` alone."""


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    summary: str
    stages: Sequence[Sequence[Step]]
    """Each stage runs to a fixed point before the next. Earlier rules are tried first."""
    objections: Sequence[Objection] = ()
    vetoes: Sequence[Veto] = ()
    check_deployed: bool = False
    """Validation also runs the result with onnxruntime's optimizer on."""
    advice: str = "Choose another target, or export the model without it"
    """What to do about a node that cannot be lowered."""

    @property
    def steps(self) -> list[Step]:
        return list(dict.fromkeys(step for stage in self.stages for step in stage))

    def objection_to(self, node: ir.Node) -> str | None:
        for objection in self.objections:
            if reason := objection(node):
                return reason
        return None
