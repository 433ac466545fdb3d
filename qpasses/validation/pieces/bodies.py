"""Open up an If, Loop or Scan, so that each body is compared as a model of its own."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from qpasses.execution.executor import Values
from qpasses.execution.program import Node, Program
from qpasses.runtime.messages import RunFailure
from qpasses.validation import bounds
from qpasses.validation.pieces.alignment import Alignment
from qpasses.validation.pieces.reference import Reference
from qpasses.validation.pieces.twins import Twin
from qpasses.validation.pieces.visits import Visit, branch_visits, first_trips, later_trips
from qpasses.validation.pieces.workbench import Workbench

OPENED = frozenset({"If", "Loop", "Scan"})


@dataclass(frozen=True)
class Bodies:
    """A node of the candidate and its counterpart. If their bodies agree, so do their outputs."""

    outer: Alignment
    node: Node
    other: Node
    origins: dict[str, str]
    """For each output of the node, that of its counterpart."""
    visits: list[Visit]
    ours: Values
    theirs: Values

    @classmethod
    def of(cls, node: Node, bench: Workbench) -> Bodies | None:
        outer = bench.alignment
        for other in bench.counterparts(node, bodies=False):
            if origins := _paired_outputs(node, other):
                ours, theirs = bench.compute(
                    _needed(node, outer.candidate), _needed(other, outer.original)
                )
                if node.op == "If":
                    visits = _if_visits(node, other, ours, theirs, outer.original)
                elif not _scans_batches(other) and bench.inputs_agree(node, other, ours):
                    visits = [first_trips(other, outer.reference.executor, theirs)]
                else:
                    continue
                if visits:
                    return cls(outer, node, other, origins, visits, ours, theirs)
        return None

    @cached_property
    def drift_apart(self) -> bool:
        """Whether two loops, given the same inputs, end further apart than rounding."""
        if self.node.op == "If":
            return False
        try:
            ours = self.outer.executor.run([self.node], self.ours, self.node.writes)
            theirs = self.outer.reference.executor.run([self.other], self.theirs, self.other.writes)
        except RunFailure:
            return False
        return not all(bounds.agree(theirs[b], ours[a]) for a, b in self.origins.items())

    def comparisons(self) -> Iterator[tuple[Alignment, dict[str, str]]]:
        """For each visit, its two bodies and the outputs that must agree."""
        for visit in self._all_visits():
            alignment = self._alignment(visit)
            ours, theirs = alignment.candidate.outputs, alignment.original.outputs
            if self.node.op == "If":
                ours = [ours[[*self.node.proto.output].index(one)] for one in self.origins]
                kept = self.origins.values()
                theirs = [theirs[[*self.other.proto.output].index(one)] for one in kept]
            yield alignment, dict(zip(ours, theirs, strict=True))

    def _all_visits(self) -> Iterator[Visit]:
        yield from self.visits
        if self.drift_apart:
            yield from later_trips(self.other, self.outer.reference.executor, self.theirs)

    def _alignment(self, visit: Visit) -> Alignment:
        outer, count = self.outer, len(visit.samples)
        original = outer.original.body(self.other, visit.theirs)
        candidate = outer.candidate.body(self.node, visit.ours)
        captured = _seen(self.theirs, outer.original, visit)
        given = _seen(self.ours, outer.candidate, visit)
        twins = {a: Twin(b) for a in given for b in captured if outer.are_same(a, b)}
        twins |= {a: Twin(b) for a, b in zip(candidate.inputs, original.inputs, strict=True)}
        feeds = captured | dict(zip(original.inputs, visit.arguments, strict=True))
        runner = replace(outer.reference.executor, program=original, count=count)
        executor = replace(outer.executor, program=candidate, count=count)
        return Alignment(Reference(runner, feeds), executor, outer.numbering, twins, given)


def _scans_batches(node: Node) -> bool:
    """Opset 8's Scan, which takes lengths first and a batch axis, is compared whole."""
    return node.op == "Scan" and len(node.inputs) > len(node.bodies["body"].input)


def _paired_outputs(node: Node, other: Node) -> dict[str, str]:
    if node.op == "If" and set(node.writes) <= set(other.writes):
        return {name: name for name in node.writes}
    if len(node.writes) != len(other.writes):
        return {}
    return dict(zip(node.writes, other.writes, strict=True))


def _needed(node: Node, program: Program) -> list[str]:
    """Its inputs and what its bodies capture, less the weights, which they find for themselves."""
    return [name for name in node.reads if name in node.inputs or name not in program.static]


def _if_visits(
    node: Node, other: Node, ours: Values, theirs: Values, original: Program
) -> list[Visit]:
    condition = theirs[other.inputs[0]]
    flips = {a.item() != b.item() for a, b in zip(condition, ours[node.inputs[0]], strict=True)}
    if len(flips) > 1:
        return []
    return list(branch_visits(condition, flips.pop(), other.inputs[0] in original.static))


def _seen(values: Values, outer: Program, visit: Visit) -> Values:
    """The outer values, for each run of a body."""
    return {
        name: [one[at] for at in visit.samples]
        for name, one in values.items()
        if name not in outer.static
    }
