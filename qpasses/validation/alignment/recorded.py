"""The alignment for our own rewrites. A value that keeps its name keeps its meaning."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np

from qpasses.validation.alignment.guessed import Guesser
from qpasses.validation.alignment.match import Match, Rows
from qpasses.validation.alignment.packed import with_gathered_rows
from qpasses.validation.alignment.pairs import Alignment, Sides
from qpasses.validation.alignment.structure import mixes_after_rounding
from qpasses.validation.history import History, Phase
from qpasses.validation.numerics import Numerics


@dataclass(frozen=True)
class RecordedAligner:
    history: History
    phase: Phase

    def __call__(self, sides: Sides) -> Alignment:
        alignment = self._alignment(sides, guessed=())
        # Codes that were renamed, for another signedness or layout, are found by their numbers.
        inexact = (piece for piece in alignment.pieces if piece.numerics != Numerics.EXACT)
        long = {
            node.writes[0]
            for piece in inexact
            if not piece.statement and mixes_after_rounding(piece.nodes, sides.candidate)
            for node in piece.nodes
        }
        return with_gathered_rows(self._alignment(sides, guessed=long) if long else alignment)

    def _alignment(self, sides: Sides, guessed: Collection[str]) -> Alignment:
        candidate, statements, origin_of = (
            sides.candidate,
            self.phase.statements,
            self._names(sides),
        )
        aliases = {
            origin: new
            for old in self.phase.replaced
            if (origin := origin_of(old)) in sides.original.producers and origin
            if candidate.has(new := self.phase.final_name(old))
            if new in candidate.constants or (new != old and origin_of(new) == new)
        }
        # A new value that took the place of an old one stands for that, though its name is new.
        inherited = {
            self.phase.final_name(old): origin
            for old in self.phase.replaced
            if (origin := origin_of(old)) and origin in sides.original.producers
            if origin not in aliases and not candidate.has(old)
        }
        derived = {
            self.phase.final_name(name): Match(
                origin, rows=Rows(self.phase.final_name(index), shape)
            )
            for name, (source, index, shape) in self.phase.packed.items()
            if (origin := origin_of(source)) and not sides.original.outer
        }
        derived |= {
            self.phase.final_name(name): Match(origin, dtype=np.dtype(np.float32))
            for name, source in self.phase.widened.items()
            if (origin := origin_of(source))
        }
        alignment = Alignment(sides, self._blame, aliases)
        guesser = Guesser(alignment) if guessed else None

        def pair(name: str, same: str | None = None) -> None:
            if name in derived and not origin_of(name):
                alignment.require(name, derived[name])
                alignment.assume(name, derived[name])
            elif origin := origin_of(name) or same or inherited.get(name):
                if origin not in aliases:
                    stated = statements.get(name) or statements.get(inherited.get(name, ""))
                    alignment.require(name, Match(origin), stated)
                alignment.assume(name, Match(origin))
            elif name in statements:
                alignment.require(name, Match(name), statements[name])

        for name in filter(candidate.readers.__contains__, candidate.constants):
            pair(name)
        for node in candidate.nodes:
            same = alignment.unchanged(node)
            for name in node.writes:
                pair(name, same.get(name))
            if guesser and node.writes[0] in guessed:
                guesser.visit(node, only_codes=True)
        for old in aliases:
            alignment.require_alias(old, statements.get(old))
        alignment.require_outputs()
        return alignment

    def _names(self, sides: Sides) -> Callable[[str], str | None]:
        """Give the function from a name in the record to the original's value of that name."""
        original = sides.original
        owners = (node for node in original.nodes if node.bodies)
        nested = {name for node in owners for name in node.all_writes()[len(node.writes) :]}

        def origin_of(name: str) -> str | None:
            former = name if self.phase.before else self.history.former_names.get(name, name)
            if former != name and former in nested:
                return None  # It may have come out of a subgraph that was inlined.
            return former if former in sides.trace or former in original.readers else None

        return origin_of

    def _blame(self, values: Sequence[str]) -> tuple[Numerics, Sequence[str]]:
        marks = (rule for name in values for rule in self.phase.rules_behind(name))
        rules = list(dict.fromkeys(marks)) or self.phase.unmarked
        return max((self.history.numerics[rule] for rule in rules), default=Numerics.EXACT), rules
