"""Run each piece of a alignment on the original's values, and hold it to its class.

An error therefore never outlives the piece that made it, and every bound can be tight.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from qpasses.base import progress
from qpasses.base.arrays import total_size
from qpasses.base.threads import one_ahead
from qpasses.metrics.elements import Difference
from qpasses.metrics.outputs import relative_error
from qpasses.runtime.executor import Values
from qpasses.runtime.messages import Cause, RunFailure
from qpasses.runtime.program import Node
from qpasses.validation.alignment.match import Match
from qpasses.validation.alignment.pairs import Aligner, Alignment, Piece
from qpasses.validation.alignment.trace import Trace
from qpasses.validation.numerics import Numerics
from qpasses.validation.pieces.bodies import Bodies
from qpasses.validation.pieces.findings import Finding, Mismatch, Uncheckable
from qpasses.validation.pieces.fuzzing import Fuzzer
from qpasses.validation.pieces.judge import Judge
from qpasses.validation.pieces.kinds import first_of_each_kind
from qpasses.validation.pieces.region import save_region

_BATCH_BYTES = 48 << 20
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
    alignment: Alignment
    align: Aligner
    """Plans the bodies of an If, Loop or Scan."""
    findings: list[Finding]
    """The pieces that agree are added to this."""
    fuzzes: bool = False
    _opened: set[Node] = field(default_factory=set)

    @cached_property
    def kinds(self) -> list[Piece]:
        return first_of_each_kind(self.alignment)

    def run(self, pieces: Sequence[Piece] | None = None, trace: Trace | None = None) -> None:
        """Raise Mismatch or Uncheckable at the first piece that is not shown to agree."""
        sides, pieces = self.alignment.sides, self.alignment.pieces if pieces is None else pieces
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
        self._run(
            computed,
            trace,
            Fuzzer(self.alignment, self.kinds) if self.fuzzes and computed else None,
        )

    def _run(self, pieces: Sequence[Piece], trace: Trace, fuzzer: Fuzzer | None) -> None:
        if not pieces:
            return
        fuzzed = {piece for piece in pieces if fuzzer and fuzzer.suits(piece)}
        needs = {
            piece: [
                *self._needs(piece),
                *(fuzzer.needs(piece) if fuzzer and piece in fuzzed else ()),
            ]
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
                if fuzzer:
                    self._fuzz([p for p in batch.pieces if p in fuzzed], fuzzer, batch.values)

    def _needs(self, piece: Piece) -> list[str]:
        """List the original's values that checking the piece takes."""
        sides = self.alignment.sides
        names = [self.alignment.matches[name].name for name in piece.inputs]
        if not piece.statement:
            return [*names, piece.match.name]
        theirs = [name for name in piece.statement.operands if not sides.candidate.has(name)]
        if lost := [name for name in theirs if not sides.original.has(name)]:
            reason = f"its operand {lost[0]!r} is in neither model"
            raise Uncheckable(repr(piece.value), reason, piece.rules)
        return [*names, *theirs, *([piece.match.name] if piece.match.name in sides.trace else [])]

    def _compute(self, pieces: Sequence[Piece], trace: Trace) -> list[Values]:
        """Run the pieces in one session. Give for each its result, and its statement's operands."""
        alignment, candidate = self.alignment, self.alignment.sides.candidate
        matches = {name: alignment.matches[name] for piece in pieces for name in piece.inputs}
        theirs = trace.held([match.name for match in matches.values()])
        feeds = {name: self._as_matched(theirs, match) for name, match in matches.items()}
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
        executor = replace(alignment.sides.executor, count=trace.executor.count, holds=self._holds)
        computed = (
            executor.run(nodes, feeds, wanted, partial(self._stuck, pieces, trace))
            if wanted
            else {}
        )
        return [
            {n: (feeds if n in piece.inputs else computed)[n] for n in own} for piece, own in pairs
        ]

    @property
    def _holds(self) -> bool:
        """Whether both sides run in one child, which can then compare them where they are."""
        return self.alignment.sides.executor.runtime is self.alignment.sides.trace.executor.runtime

    def _as_matched(self, theirs: Values, match: Match) -> list[Any]:
        values, runtime = theirs[match.name], self.alignment.sides.trace.executor.runtime
        return (
            values if match.is_plain and self._holds else match.transformed(runtime.fetch(values))
        )

    def _check(self, pieces: Sequence[Piece], trace: Trace, values: Values) -> None:
        if pieces:
            self._judge(pieces, self._compute(pieces, trace), trace, values)

    def _judge(
        self, pieces: Sequence[Piece], results: Sequence[Values], trace: Trace, values: Values
    ) -> None:
        judge = Judge(self.alignment, trace, self.alignment.sides.executor)
        fetch = trace.executor.runtime.fetch
        for piece, ours in zip(pieces, results, strict=True):
            actual, loss = ours[piece.value], None
            if piece.statement:
                known = values | ours
                operands = {name: fetch(known[name]) for name in piece.statement.operands}
                difference = judge.stated_difference(piece, operands, actual := fetch(actual))
                theirs = values.get(piece.match.name)
                loss = relative_error(fetch(theirs), actual) if theirs else 0.0
            else:
                difference = judge.difference(piece, self._as_matched(values, piece.match), actual)
            finding = replace(self._finding(piece, difference), loss=loss)
            if not difference.within:
                raise self._failure(piece, finding, judge, actual)
            self.findings.append(finding)

    def _fuzz(self, pieces: Sequence[Piece], fuzzer: Fuzzer, values: Values) -> None:
        for trial in fuzzer.trials(pieces, values):
            judge = Judge(self.alignment, trace := trial.trace, self.alignment.sides.executor)
            for piece, ours in zip(trial.pieces, self._compute(trial.pieces, trace), strict=True):
                expected, actual = self._as_matched(trial.results, piece.match), ours[piece.value]
                rounding = judge.rounding(piece, expected[0]) * (piece.numerics != Numerics.EXACT)
                for at, wanted, got in fuzzer.fair(piece, trial, rounding, expected, actual):
                    alone = replace(judge, trace=trace.restarted([at]))
                    if not (difference := alone.difference(piece, [wanted], [got])).within:
                        finding = self._finding(piece, difference)
                        raise self._mismatch(piece, finding, alone.trace, [wanted], [got])

    def _agrees_inside(self, piece: Piece, trace: Trace) -> bool:
        """Compare the bodies of an If, Loop or Scan as models of their own, where both have one."""
        node = piece.nodes[-1]
        if not self._holds:
            return False
        if node in self._opened:
            return True
        if (bodies := Bodies.of(self.alignment, piece, trace)) is None:
            return False
        start = len(self.findings)
        self._check(
            bodies.operand_pieces,
            trace,
            trace.held([n for p in bodies.operand_pieces for n in self._needs(p)]),
        )
        for sides in bodies.comparisons():
            Checker(self.align(sides), self.align, self.findings, self.fuzzes).run()
        # A drift that no trip accounts for leaves the loop to be held to its bound as a whole.
        if bodies.drift_apart and not any(finding.differs for finding in self.findings[start:]):
            return False
        self._opened.add(node)
        return True

    def _finding(self, piece: Piece, difference: Difference) -> Finding:
        node = self.alignment.sides.candidate.producers.get(piece.value)
        return Finding(piece.value, node, piece.rules, difference)

    def _failure(
        self, piece: Piece, finding: Finding, judge: Judge, actual: list[Any]
    ) -> Exception:
        """Say why the difference proves nothing, or else where it began."""
        alignment, trace = self.alignment, judge.trace
        if piece.statement:
            return Mismatch(finding)
        for node in alignment.region(piece):
            if reason := trace.made_up.get(node):
                return Uncheckable(
                    repr(piece.value), f"the original's {node} {reason}", piece.rules
                )
        if piece.numerics == Numerics.LOSSY:
            reason = "it differs, and no lossy rule has stated what it should hold"
            return Uncheckable(repr(piece.value), reason, piece.rules)
        for name in (
            name for node in piece.nodes for name in node.writes if name in alignment.suspects
        ):
            suspect = alignment.piece(name, alignment.suspects[name])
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
        expected, actual = trace.executor.runtime.fetch([expected, actual])
        errors = [
            relative_error([wanted], [got]) for wanted, got in zip(expected, actual, strict=True)
        ]
        return Mismatch(
            finding, partial(save_region, self.alignment, piece, trace, errors.index(max(errors)))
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
            partial(save_region, self.alignment, piece, trace, failure.sample),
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
        values = trace.held(names, {name for name, at in last_use.items() if at >= start})
        yield _Batch(batch, trace.copy(), values)
        size = max(total_size(values), 1)
        count = max(1, min(_BATCH_BYTES * len(batch) // size, 4 * count, _MAX_BATCH))
