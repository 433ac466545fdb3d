"""A target is data: which nodes are legal, and which steps run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import onnx_ir as ir

from qpasses.rewrite.observer import Change
from qpasses.rewrite.steps import Step
from qpasses.validation.numerics import Numerics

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
class Narrowing:
    """A step that narrows what a model computes, before it is optimized or validated."""

    step: Step
    """It runs under the options for which its `when` holds."""
    preparation: Sequence[Step] = ()
    """Respellings that it needs. They are undone if it finds nothing to do."""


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
    runtime: str | None = None
    """The runtime, as `verify --runtime` names it, on which the result must prove right."""
    fallbacks: Sequence[Step] = ()
    """Further lowerings, tried only on a node that the runtime itself gets wrong."""
    afterwards: Sequence[Step] = ()
    """Steps that run once the stages have settled, and that the stages would undo."""
    declare: Callable[[ir.Model], None] | None = None
    """Adjusts what the result declares about the sizes of its inputs and outputs."""

    @property
    def steps(self) -> list[Step]:
        stages = (*self.stages, self.afterwards, self.fallbacks)
        return list(dict.fromkeys(step for stage in stages for step in stage))

    @property
    def is_lossy(self) -> bool:
        """Tell whether it changes the quantization whatever the options."""
        return any(step.numerics == Numerics.LOSSY and step.when is None for step in self.steps)

    def keeping(self, is_wanted: Callable[[Step], bool]) -> Target:
        """Give the target with only these of its steps."""
        return replace(
            self,
            stages=[list(filter(is_wanted, stage)) for stage in self.stages],
            afterwards=list(filter(is_wanted, self.afterwards)),
            fallbacks=list(filter(is_wanted, self.fallbacks)),
        )

    def objection_to(self, node: ir.Node) -> str | None:
        for objection in self.objections:
            if reason := objection(node):
                return reason
        return None
