"""Which values of the two models must agree, and how closely."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from qpasses.runtime.executor import Executor
from qpasses.runtime.program import Node, Program
from qpasses.validation.alignment.match import Match
from qpasses.validation.alignment.numbering import Numbering
from qpasses.validation.alignment.structure import is_opaque, lone_change, operand_pairs
from qpasses.validation.alignment.trace import Trace
from qpasses.validation.history import Statement
from qpasses.validation.numerics import Numerics


@dataclass(frozen=True, eq=False)
class Piece:
    """A value of the candidate, and the nodes that compute it from values that have a match."""

    value: str
    match: Match
    nodes: Sequence[Node]
    inputs: Sequence[str]
    numerics: Numerics
    rules: Sequence[str] = ()
    statement: Statement | None = None
    """What the value must equal after a lossy rule, in place of its match."""


@dataclass(frozen=True)
class Sides:
    """Two graphs to compare, be they whole models or the bodies of an If or a Loop."""

    trace: Trace
    """The original, and its values on some samples."""
    executor: Executor
    """The candidate, and the runtime that runs it."""
    inputs: Mapping[str, Match]
    outputs: Mapping[str, str]
    """For each of the candidate's, the original's."""
    numbering: Numbering

    @property
    def original(self) -> Program:
        return self.trace.program

    @property
    def candidate(self) -> Program:
        return self.executor.program


Blame: TypeAlias = Callable[[Sequence[str]], tuple[Numerics, Sequence[str]]]
"""From values of the candidate, to their class and the rules that made them."""


@dataclass
class Alignment:
    """An aligner fills this in, going through the candidate's nodes in order."""

    sides: Sides
    blame: Blame
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Values of the original, each with the value that the candidate reads in its place."""
    matches: dict[str, Match] = field(default_factory=dict)
    pieces: list[Piece] = field(default_factory=list)
    suspects: dict[str, Match] = field(default_factory=dict)
    """Values that looked like a match and differ. Where a piece fails, they show where it began."""
    sources: Mapping[str, str] = field(default_factory=dict)
    """Values that were added to the original, each with the one whose rows it holds."""

    def __post_init__(self) -> None:
        sides = self.sides
        self._ours = sides.numbering.constants(sides.candidate)
        aliases = {old: self._ours.get(new, new) for old, new in self.aliases.items()}
        self._theirs = sides.numbering.everything(sides.original, aliases)
        self._by_number = {number: name for name, number in reversed(self._theirs.items())}
        self._regions: dict[Piece, list[Node]] = {}
        self._matched: set[str] = set()
        for name, match in sides.inputs.items():
            self.assume(name, match)

    def unchanged(self, node: Node) -> dict[str, str]:
        """Find the original's values that are computed just as the node's are, from matches."""
        numbers = self.sides.numbering.results(node, self.sides.candidate, self._ours)
        self._ours |= numbers
        if not all(number in self._by_number for number in numbers.values()):
            return {}
        return {
            name: name if self._theirs.get(name) == number else self._by_number[number]
            for name, number in numbers.items()
        }

    def are_same(self, ours: str, theirs: str) -> bool:
        return ours in self._ours and self._ours[ours] == self._theirs.get(theirs)

    def assume(self, name: str, match: Match) -> None:
        """From here on, let the candidate read the original's value in place of its own."""
        if name not in self.sides.candidate.static:
            self.matches[name] = match
            self._matched.add(match.name)
        if match.is_plain and match.name in self._theirs:
            self._ours[name] = self._theirs[match.name]

    def require(self, name: str, match: Match, statement: Statement | None = None) -> None:
        """Add the check that a value agrees with its match, unless its structure shows that."""
        if match.is_plain and statement is None:
            if self.are_same(name, match.name):
                return
            if lone := lone_change(self, name, match.name):
                whole, inner = self.piece(name, match), self.piece(lone[0], Match(lone[1]))
                self.pieces.append(replace(inner, numerics=whole.numerics, rules=whole.rules))
            node = None if name in self.matches else self.sides.candidate.producers.get(name)
            if node and is_opaque(node) and (pairs := operand_pairs(self, name, match.name)):
                for ours, theirs in pairs:  # Nothing can run it, but equal inputs settle it.
                    self.require(ours, Match(theirs))
                return
        self.pieces.append(self.piece(name, match, statement))

    def require_alias(self, old: str, statement: Statement | None) -> None:
        """Add the check that an alias was right. Its readers then count as unchanged."""
        original, new = self.sides.original, self.aliases[old]
        own = self.sides.numbering.results(original.producers[old], original, self._theirs)
        if statement or own.get(old) != self._ours.get(new):
            self.pieces.append(self.piece(new, Match(old), statement))

    def require_outputs(self) -> None:
        for ours, theirs in self.sides.outputs.items():
            self.require(ours, Match(theirs))

    def piece(self, name: str, match: Match, statement: Statement | None = None) -> Piece:
        candidate, original = self.sides.candidate, self.sides.original
        operands = [one for one in (statement.operands if statement else ()) if candidate.has(one)]
        nodes, inputs = self.cut([name, *operands])
        # A rule that bypasses a value takes over the error of the rules that made that value.
        region = original.ancestry([match.name] if nodes else [], self._is_known)
        bypassed = set(original.leaves(region)).symmetric_difference(inputs if nodes else ())
        written = [value for node in nodes for value in node.all_writes()]
        numerics, rules = self.blame([name, match.name, *written, *sorted(bypassed)])
        return Piece(name, match, nodes, inputs, numerics, rules, statement)

    def cut(self, names: Iterable[str]) -> tuple[list[Node], list[str]]:
        """Give the nodes that compute these values from matched ones, and those matched ones."""
        candidate, names = self.sides.candidate, list(names)
        unknown = [name for name in names if name not in self.matches]
        nodes = candidate.ancestry(unknown, self.matches.__contains__)
        read = dict.fromkeys([*names, *(name for node in nodes for name in node.reads)])
        return nodes, [name for name in read if name in self.matches]

    def region(self, piece: Piece) -> list[Node]:
        """Give the original's side of a piece: the nodes from its inputs' matches to its own."""
        if piece not in self._regions:
            names = [*(self.matches[name].name for name in piece.inputs), piece.match.name]
            *origins, last = (self.sources.get(name, name) for name in names)
            original = self.sides.original
            # A dequantized input stands for its codes, which a fused operator reads instead.
            sources = filter(None, map(original.producers.get, origins))
            codes = [node.input(0) for node in sources if node.op == "DequantizeLinear"]
            region = self.sides.trace.between([*origins, *codes], last)
            if last != piece.match.name:  # The nodes that take its rows.
                region += original.ancestry(names[-1:], lambda name: not name.startswith(names[-1]))
            self._regions[piece] = region
        return self._regions[piece]

    def _is_known(self, theirs: str) -> bool:
        return (
            theirs in self._matched
            or theirs in self.aliases
            or theirs in self.sides.original.static
        )


Aligner: TypeAlias = Callable[[Sides], Alignment]
