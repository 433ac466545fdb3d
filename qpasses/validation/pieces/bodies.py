"""Open up an If, Loop or Scan, so that each body is compared as a model of its own."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from qpasses.metrics import tolerances
from qpasses.metrics.elements import compare
from qpasses.runtime.executor import Values
from qpasses.runtime.messages import RunFailure
from qpasses.runtime.program import Node, Program
from qpasses.validation.alignment.match import Match
from qpasses.validation.alignment.numbering import operation
from qpasses.validation.alignment.pairs import Alignment, Piece, Sides
from qpasses.validation.alignment.trace import Trace
from qpasses.validation.pieces.visits import Visit, branch_visits, first_trips, later_trips

_OPENED = ("If", "Loop", "Scan")


@dataclass(frozen=True)
class Bodies:
    """A node of the candidate and its counterpart. If their bodies agree, so do their outputs."""

    alignment: Alignment
    trace: Trace
    node: Node
    other: Node
    ours: Values
    theirs: Values
    """What each of the two reads."""

    @classmethod
    def of(cls, alignment: Alignment, piece: Piece, trace: Trace) -> Bodies | None:
        original, candidate = trace.program, alignment.sides.candidate
        node, other = piece.nodes[-1], original.producers.get(piece.match.name)
        if other is None or node.op not in _OPENED or _scans_batches(other):
            return None
        if operation(node, candidate, bodies=False) != operation(other, original, bodies=False):
            return None
        if node.op != "If" and [*map(bool, node.inputs)] != [*map(bool, other.inputs)]:
            return None
        if not all(
            name in alignment.matches and alignment.matches[name].name in other.writes
            for name in node.writes
        ):
            return None
        names = _needed(node, candidate)
        nodes, inputs = alignment.cut(names)
        theirs = trace.get(
            [*_needed(other, original), *(alignment.matches[one].name for one in inputs)]
        )
        ours = {
            name: alignment.matches[name].transformed(theirs[alignment.matches[name].name])
            for name in inputs
        }
        if wanted := [name for name in names if name not in ours]:
            ours |= replace(alignment.sides.executor, count=trace.executor.count).run(
                nodes, ours, wanted
            )
        bodies = cls(alignment, trace, node, other, ours, theirs)
        return bodies if bodies._first_visits else None

    @property
    def operand_pieces(self) -> list[Piece]:
        """A loop's operands must agree too. The condition of an If may have been negated."""
        pairs = (
            zip(self.node.inputs, self.other.inputs, strict=True) if self.node.op != "If" else ()
        )
        changed = (pair for pair in pairs if pair[0] and not self.alignment.are_same(*pair))
        return [self.alignment.piece(ours, Match(theirs)) for ours, theirs in changed]

    @cached_property
    def drift_apart(self) -> bool:
        """Whether two loops, given the same inputs, end further apart than rounding."""
        if self.node.op == "If":
            return False
        executor = self.trace.executor
        try:
            candidate = replace(executor, program=self.alignment.sides.candidate)
            ours = candidate.run([self.node], self.ours, self.node.writes)
            theirs = executor.run([self.other], self.theirs, self.other.writes)
        except RunFailure:
            return False
        pairs = (
            (theirs[self.alignment.matches[name].name], ours[name]) for name in self.node.writes
        )
        return not all(compare(*pair, tolerances.FLOAT32).within for pair in pairs)

    def comparisons(self) -> Iterator[Sides]:
        yield from map(self._sides, self._first_visits)
        if self.drift_apart:
            yield from map(self._sides, later_trips(self.other, self.trace.executor, self.theirs))

    @cached_property
    def _first_visits(self) -> list[Visit]:
        if self.node.op != "If":
            return [first_trips(self.other, self.trace.executor, self.theirs)]
        condition, own = self.theirs[self.other.inputs[0]], self.ours[self.node.inputs[0]]
        flips = {a.item() != b.item() for a, b in zip(condition, own, strict=True)}
        is_constant = self.other.inputs[0] in self.trace.program.static
        return list(branch_visits(condition, flips.pop(), is_constant)) if len(flips) == 1 else []

    def _sides(self, visit: Visit) -> Sides:
        alignment, outer, count = self.alignment, self.alignment.sides, len(visit.samples)
        original = outer.original.body(self.other, visit.theirs)
        candidate = outer.candidate.body(self.node, visit.ours)
        feeds = _seen(self.theirs, outer.original, visit)
        inputs = {}
        for name, values in _seen(self.ours, outer.candidate, visit).items():
            same = next((other for other in feeds if alignment.are_same(name, other)), None)
            inputs[name] = Match(same or f"{name} (candidate)")
            feeds.setdefault(inputs[name].name, values)
        inputs |= {a: Match(b) for a, b in zip(candidate.inputs, original.inputs, strict=True)}
        feeds |= zip(original.inputs, visit.arguments, strict=True)

        outputs = dict(zip(candidate.outputs, original.outputs, strict=False))
        if self.node.op == "If":
            at = {name: position for position, name in enumerate(self.other.proto.output)}
            kept = (
                (name, own)
                for name, own in zip(self.node.proto.output, candidate.outputs, strict=True)
                if name
            )
            outputs = {
                own: original.outputs[at[alignment.matches[name].name]] for name, own in kept
            }
        trace = Trace(replace(self.trace.executor, program=original, count=count), feeds)
        executor = replace(outer.executor, program=candidate, count=count)
        return Sides(trace, executor, inputs, outputs, outer.numbering)


def _scans_batches(node: Node) -> bool:
    """Opset 8's Scan, which takes lengths first and a batch axis, is compared whole."""
    return node.op == "Scan" and len(node.inputs) > len(node.bodies["body"].input)


def _needed(node: Node, program: Program) -> list[str]:
    """List its inputs and what its bodies capture, less the weights, which they find themselves."""
    return [name for name in node.reads if name in node.inputs or name not in program.static]


def _seen(values: Values, outer: Program, visit: Visit) -> Values:
    """Give the outer values, for each run of a body."""
    return {
        name: [arrays[at] for at in visit.samples]
        for name, arrays in values.items()
        if name not in outer.static
    }
