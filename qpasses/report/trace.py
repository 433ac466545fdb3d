"""`--trace` and `--why`: each rewrite, and each refusal of the named rules, as it happens."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import TextIO

import onnx_ir as ir

from qpasses.base.text import printable
from qpasses.graph.operators import describe
from qpasses.graph.text import node_lines, operand_text
from qpasses.rewrite.observer import Change, Observer
from qpasses.rewrite.steps import Step


class Trace(Observer):
    def __init__(self, stream: TextIO, every_rewrite: bool, explained: Collection[str]) -> None:
        self._stream, self._every_rewrite = stream, every_rewrite
        self._explained = set(explained)
        self._matched: set[str] = set()
        self._said: set[str] = set()

    def rewriting(self, change: Change) -> None:
        self._matched.add(change.step.name)
        if not self._every_rewrite and change.step.name not in self._explained:
            return
        outputs = {value for node in change.built for value in node.outputs}
        heirs = {new: old for old, new in change.results.items() if new in outputs}
        after = node_lines(change.built, lambda value: heirs.get(value, value).name or "")
        after += [
            f"{old.name} is {operand_text(new)}"
            for old, new in change.results.items()
            if new not in heirs
        ]
        place = describe(change.root) if change.root else repr(change.old_values[0].name)
        self._print([f"{change.step.name} at {place}"])
        self._print(f"  - {line}" for line in node_lines(change.replaced))
        self._print(f"  + {line}" for line in after)

    def declined(self, step: Step, root: ir.Node, reason: str) -> None:
        if step.name not in self._explained:
            return
        self._matched.add(step.name)
        line = f"{step.name} declined at {describe(root)}: {reason}"
        if line not in self._said:
            self._said.add(line)
            self._print([line])

    def finished(self, model: ir.Model) -> None:
        self._print(
            f"{name} matched no node, or does not run under these options"
            for name in sorted(self._explained - self._matched)
        )

    def _print(self, lines: Iterable[str]) -> None:
        for line in lines:
            print(printable(line), file=self._stream)
