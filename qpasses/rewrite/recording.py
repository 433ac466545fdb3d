"""Write down what the editor does, as the plan for validating it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import onnx_ir as ir

from qpasses.graph.structure import walk
from qpasses.model.stored import read
from qpasses.rewrite.provenance import provenance
from qpasses.rewrite.steps import Step
from qpasses.validation.history import History, Packed, Phase, Replacement
from qpasses.validation.numerics import Numerics


class Recording:
    def __init__(self, model: ir.Model, takes_snapshots: bool) -> None:
        self.history = History()
        self._model, self._takes_snapshots = model, takes_snapshots

    @property
    def phase(self) -> Phase:
        return self.history.phases[-1]

    def step_begins(self, step: Step) -> None:
        """End a lossy phase now, since a pass may edit the graph without a word."""
        if step.numerics != Numerics.LOSSY and self.phase.is_lossy:
            self._next_phase(is_lossy=False)

    def edit_begins(self, step: Step) -> None:
        if step.numerics != Numerics.LOSSY or self.phase.is_lossy:
            return
        if self.phase.rules:
            self._next_phase(is_lossy=True)
        elif self.history.phases[1:]:
            self.history.phases.pop()  # Nothing has happened since the last lossy phase.
        else:
            self.phase.is_lossy = True

    def packing_begins(self, packed: Mapping[str, Packed]) -> None:
        """Start a phase, so that each packed value finds its source in the model before it."""
        if self.phase.rules:
            self._next_phase(is_lossy=False)
        self.phase.packed |= packed

    def count(self, step: Step) -> None:
        self.history.applied[step.name] += 1
        self.history.numerics[step.name] = step.numerics
        self.phase.rules.add(step.name)

    def replace(self, old: str | None, new: str | None, rules: Iterable[str]) -> None:
        earlier = self.phase.rules_behind(old or "")
        self.phase.replaced[old or ""] = Replacement(
            new or "", (*dict.fromkeys([*earlier, *rules]),)
        )

    def finish(self) -> History:
        self._end_phase()
        if self.history.phases[1:] and not self.phase.rules:
            self.history.phases.pop()
        return self.history

    def _next_phase(self, is_lossy: bool) -> None:
        self._end_phase()
        snapshot = read(self._model) if self._takes_snapshots else None
        self.history.phases.append(Phase(snapshot, is_lossy))

    def _end_phase(self) -> None:
        self.phase.touched = {
            value.name: rules
            for node in walk(self._model.graph)
            if (rules := provenance(node).rules)
            for value in node.outputs
            if value.name
        }
