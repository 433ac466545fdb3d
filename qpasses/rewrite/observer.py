"""Watching a rewrite as it happens, for reports, traces and tests."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from qpasses.rewrite.steps import Step

_MAX_DEPTH = 6


@dataclass(frozen=True)
class Change:
    """One rewrite, just before it is made."""

    step: Step
    root: ir.Node | None
    """None where only a constant is merged or removed."""
    matched: Sequence[ir.Node] = ()
    built: Sequence[ir.Node] = ()
    results: Mapping[ir.Value, ir.Value] = field(default_factory=dict)
    """Each value that is replaced, and what replaces it."""
    removed: ir.Value | None = None
    """A value that goes with nothing in its place."""

    @property
    def old_values(self) -> list[ir.Value]:
        return [self.removed] if self.removed else list(self.results)

    @property
    def replaced(self) -> list[ir.Node]:
        """Give the matched nodes and those the rule looked through, producers first."""
        still_read = {
            *self.results.values(),
            *(value for node in self.built for value in node.inputs),
        }
        found: dict[ir.Node, None] = {}

        def visit(node: ir.Node, depth: int) -> bool:
            bypassed = node in (self.root, *self.matched) or not still_read.isdisjoint(node.inputs)
            for value in node.inputs if depth and node not in found else ():
                if value and value not in still_read and (source := value.producer()):
                    bypassed |= visit(source, depth - 1)
            if bypassed:
                found[node] = None
            return bypassed

        if self.root:
            visit(self.root, _MAX_DEPTH)
        return list(found)


class Observer:
    """Override what you want to hear of. Values carry their inferred facts in every call."""

    def started(self, model: ir.Model) -> None: ...

    def declined(self, step: Step, root: ir.Node, reason: str) -> None: ...

    def rewriting(self, change: Change) -> None: ...

    def finished(self, model: ir.Model) -> None: ...
