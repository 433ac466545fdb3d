"""Run each piece of a plan on the original's values, and hold it to its class.

An error therefore never outlives the piece that made it, and every bound can be tight.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from qpasses import progress
from qpasses.execution import tensors
from qpasses.execution.executor import Values
from qpasses.execution.program import Node
from qpasses.numerics import Numerics
from qpasses.runtime.messages import Cause, RunFailure
from qpasses.validation.background import one_ahead
from qpasses.validation.bodies import Bodies
from qpasses.validation.difference import Difference, distance
from qpasses.validation.findings import Finding, Mismatch, Uncheckable
from qpasses.validation.judging import Judge
from qpasses.validation.live import Live
from qpasses.validation.plan import Piece, Plan, Planner
from qpasses.validation.region import save_region
from qpasses.validation.trace import Trace

_BATCH_BYTES = 16 << 20
"""Pieces share a session until the values that they handle take about this much memory."""
_FIRST_BATCH, _MAX_BATCH = 4, 64


@dataclass(frozen=True)
class _Batch:
    pieces: Sequence[Piece]
    trace: Trace
    """A copy, as it stood when it had run this far."""
    values: Values
    """Those of the original that the pieces need."""

    @property
    def nested(self) -> list[Piece]:
        """The pieces that end in an If, a Loop or a Scan, which are opened up before they run."""
        return [piece for piece in self.pieces if piece.nodes and piece.nodes[-1].bodies]

    @property
    def plain(self) -> list[Piece]:
        nested = self.nested
        return [piece for piece in self.pieces if piece not in nested]


@dataclass
class Checker:
    plan: Plan
    planner: Planner
    """Plans the bodies of an If, Loop or Scan."""
    findings: list[Finding]
    """The pieces that agree are added to this."""
    goes_live: bool = True
    _opened: set[Node] = field(default_factory=set)

    def run(self, pieces: Sequence[Piece] | None = None, trace: Trace | None = None) -> None:
        """Raise Mismatch or Uncheckable at the first piece that is not shown to agree."""
        sides, pieces = self.plan.sides, self.plan.pieces if pieces is None else pieces
        trace = trace or sides.trace
        pieces = sorted(pieces, key=lambda piece: trace.position(piece.match.name))
        is_static = [
            piece.value in sides.candidate.static and piece.match.name in sides.original.static
            for piece in pieces
        ]
        self._run(
            [p for p, static in zip(pieces, is_static, strict=True) if static],
            trace.restarted([0]),
            None,
        )
        computed = [piece for piece, static in zip(pieces, is_static, strict=True) if not static]
        self._run(computed, trace, Live(self.plan) if self.goes_live and computed else None)

    def _run(self, pieces: Sequence[Piece], trace: Trace, live: Live | None) -> None:
        if not pieces:
            return
        lively = {piece for piece in pieces if live and live.suits(piece)}
        needs = {
            piece: [*self._needs(piece), *(live.needs([piece]) if live and piece in lively else ())]
            for piece in pieces
        }
        # Three batches are under way: one is traced, one computed and one judged.
        with (
            one_ahead(_batches(needs, trace)) as traced,
            one_ahead(
                (batch, self._compute(batch.plain, batch.trace)) for batch in traced
            ) as ready,
        ):
            done = 0
            for batch, results in ready:
                progress.doing(f"validating: piece {done + 1:,} of {len(pieces):,}")
                done += len(batch.pieces)
                closed = [p for p in batch.nested if not self._agrees_inside(p, batch.trace)]
                self._check(closed, batch.trace, batch.values)
                self._judge(batch.plain, results, batch.trace, batch.values)
                if live:
                    self._check_live([p for p in batch.pieces if p in lively], live, batch.values)

    def _needs(self, piece: Piece) -> list[str]:
        """List the original's values that checking the piece takes."""
        sides = self.plan.sides
        names = [self.plan.matches[name].name for name in piece.inputs]
        if not piece.statement:
            return [*names, piece.match.name]
        theirs = [name for name in piece.statement.operands if not sides.candidate.has(name)]
        if lost := [name for name in theirs if not sides.original.has(name)]:
            reason = f"its operand {lost[0]!r} is in neither model"
            raise Uncheckable(repr(piece.value), reason, piece.rules)
        return [*names, *theirs, *([piece.match.name] if piece.match.name in sides.trace else [])]

    def _compute(self, pieces: Sequence[Piece], trace: Trace) -> list[Values]:
        """Run the pieces in one session. Give for each its result, and its statement's operands."""
        plan, candidate = self.plan, self.plan.sides.candidate
        matches = {name: plan.matches[name] for piece in pieces for name in piece.inputs}
        theirs = trace.get([match.name for match in matches.values()])
        feeds = {name: match.transformed(theirs[match.name]) for name, match in matches.items()}
        names = [
            [
                piece.value,
                *filter(candidate.has, piece.statement.operands if piece.statement else ()),
            ]
            for piece in pieces
        ]
        pairs = list(zip(pieces, names, strict=True))
        wanted = dict.fromkeys(
            name for piece, own in pairs for name in own if name not in piece.inputs
        )
        nodes = sorted({node for piece in pieces for node in piece.nodes}, key=lambda n: n.position)
        executor = replace(plan.sides.executor, count=trace.executor.count)
        computed = (
            executor.run(nodes, feeds, wanted, partial(self._stuck, pieces, trace))
            if wanted
            else {}
        )
        return [
            {n: (feeds if n in piece.inputs else computed)[n] for n in own} for piece, own in pairs
        ]

    def _check(self, pieces: Sequence[Piece], trace: Trace, values: Values) -> None:
        if pieces:
            self._judge(pieces, self._compute(pieces, trace), trace, values)

    def _judge(
        self, pieces: Sequence[Piece], results: Sequence[Values], trace: Trace, values: Values
    ) -> None:
        judge = Judge(self.plan, trace, self.plan.sides.executor)
        for piece, ours in zip(pieces, results, strict=True):
            actual, theirs = ours[piece.value], values.get(piece.match.name)
            if piece.statement:
                difference = judge.stated_difference(piece, values | ours, actual)
                loss = distance(theirs, actual) if theirs else 0.0
            else:
                difference, loss = (
                    judge.difference(piece, piece.match.transformed(theirs or ()), actual),
                    None,
                )
            finding = replace(self._finding(piece, difference), loss=loss)
            if not difference.within:
                raise self._failure(piece, finding, judge, actual)
            self.findings.append(finding)

    def _check_live(self, pieces: Sequence[Piece], live: Live, values: Values) -> None:
        if (drawn := live.trace(pieces, values)) is None:
            return
        pieces, trace, results = drawn
        judge = Judge(self.plan, trace, self.plan.sides.executor)
        for piece, ours in zip(pieces, self._compute(pieces, trace), strict=True):
            expected, actual = piece.match.transformed(results[piece.match.name]), ours[piece.value]
            if not judge.difference(piece, expected, actual).within and (
                fair := live.fair_samples(piece, trace)
            ):
                narrowed = replace(judge, trace=trace.restarted(fair))
                expected, actual = ([side[at] for at in fair] for side in (expected, actual))
                if not (difference := narrowed.difference(piece, expected, actual)).within:
                    raise self._mismatch(
                        piece, self._finding(piece, difference), narrowed.trace, expected, actual
                    )

    def _agrees_inside(self, piece: Piece, trace: Trace) -> bool:
        """Compare the bodies of an If, Loop or Scan as models of their own, where both have one."""
        node = piece.nodes[-1]
        if self.plan.sides.executor.is_foreign:
            return False
        if node in self._opened:
            return True
        if (bodies := Bodies.of(self.plan, piece, trace)) is None:
            return False
        start = len(self.findings)
        self._check(
            bodies.operand_pieces,
            trace,
            trace.get([n for p in bodies.operand_pieces for n in self._needs(p)]),
        )
        for sides in bodies.comparisons():
            Checker(self.planner(sides), self.planner, self.findings, self.goes_live).run()
        # A drift that no trip accounts for leaves the loop to be held to its bound as a whole.
        if bodies.drift_apart and not any(finding.differs for finding in self.findings[start:]):
            return False
        self._opened.add(node)
        return True

    def _finding(self, piece: Piece, difference: Difference) -> Finding:
        node = self.plan.sides.candidate.producers.get(piece.value)
        return Finding(piece.value, node, piece.rules, difference)

    def _failure(
        self, piece: Piece, finding: Finding, judge: Judge, actual: list[Any]
    ) -> Exception:
        """Say why the difference proves nothing, or else where it began."""
        plan, trace = self.plan, judge.trace
        if piece.statement:
            return Mismatch(finding)
        for node in plan.region(piece):
            if reason := trace.made_up.get(node):
                return Uncheckable(
                    repr(piece.value), f"the original's {node} {reason}", piece.rules
                )
        if piece.numerics == Numerics.LOSSY:
            reason = "it differs, and no lossy rule has stated what it should hold"
            return Uncheckable(repr(piece.value), reason, piece.rules)
        for name in (name for node in piece.nodes for name in node.writes if name in plan.suspects):
            suspect = plan.piece(name, plan.suspects[name])
            expected = suspect.match.transformed(
                trace.get([suspect.match.name])[suspect.match.name]
            )
            found = self._compute([suspect], trace)[0][name]
            if not (difference := judge.difference(suspect, expected, found)).within:
                return self._mismatch(
                    suspect, self._finding(suspect, difference), trace, expected, found
                )
        expected = piece.match.transformed(trace.get([piece.match.name])[piece.match.name])
        return self._mismatch(piece, finding, trace, expected, actual)

    def _mismatch(
        self, piece: Piece, finding: Finding, trace: Trace, expected: list[Any], actual: list[Any]
    ) -> Mismatch:
        errors = [distance([wanted], [got]) for wanted, got in zip(expected, actual, strict=True)]
        return Mismatch(
            finding, partial(save_region, self.plan, piece, trace, errors.index(max(errors)))
        )

    def _stuck(
        self, pieces: Sequence[Piece], trace: Trace, node: Node, _: Values, failure: RunFailure
    ) -> Values:
        piece = next((one for one in pieces if node in one.nodes), pieces[0])
        if failure.cause == Cause.UNSUPPORTED or trace.made_up:
            raise Uncheckable(
                str(node), f"it has changed, and cannot be run: {failure}", piece.rules
            )
        fault = Difference.incomparable(f"cannot be computed: {failure}")
        raise Mismatch(
            Finding(node.writes[0], node, piece.rules, fault),
            partial(save_region, self.plan, piece, trace, 0),
        )


def _batches(needs: Mapping[Piece, Sequence[str]], trace: Trace) -> Iterator[_Batch]:
    """Run the original on, as far as each batch of pieces needs.

    A piece waits for the last value that it needs. To run ahead would hold all those on the way.
    """
    pieces = sorted(needs, key=lambda piece: max(map(trace.position, needs[piece]), default=-1))
    last_use = {name: at for at, piece in enumerate(pieces) for name in needs[piece]}
    start, count = 0, _FIRST_BATCH
    while batch := pieces[start : start + count]:
        names = [name for piece in batch for name in needs[piece]]
        start += len(batch)
        values = trace.get(names, {name for name, at in last_use.items() if at >= start})
        yield _Batch(batch, trace.copy(), values)
        size = max(tensors.total_size(values), 1)
        count = max(1, min(_BATCH_BYTES * len(batch) // size, 2 * count, _MAX_BATCH))
