"""The alignment for another tool's model, where names are only hints: matches are found by trial.

A guess is kept only if the numbers agree, and the checker then tests it on every sample. So a
wrong guess cannot let a wrong model pass, and a missed one only makes a piece longer.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qpasses.base.arrays import Array, is_all_nan, is_code, is_float, total_size
from qpasses.metrics import tolerances
from qpasses.metrics.elements import compare
from qpasses.metrics.outputs import relative_error
from qpasses.ops import Trait
from qpasses.runtime.executor import Values
from qpasses.runtime.messages import RunFailure
from qpasses.runtime.program import Node
from qpasses.validation.alignment.match import Match, Rows
from qpasses.validation.alignment.numbering import operation
from qpasses.validation.alignment.packed import (
    can_graft,
    choosing_rows,
    row_indices,
    with_gathered_rows,
)
from qpasses.validation.alignment.pairs import Alignment, Sides
from qpasses.validation.alignment.structure import (
    MEASURES,
    ends_quantizer,
    is_opaque,
    is_step,
)
from qpasses.validation.numerics import Numerics
from qpasses.validation.pieces.judge import Judge

_PATIENCE = 6
"""After this many layers or quantizers in a row without a match, the models have parted."""
_REACH, _FUSED_REACH = 12, 96
"""How many nodes of the original one node may stand for: a standard one, and any other."""
_GROUP_BYTES, _LARGE_BYTES = 16 << 20, 1 << 19
_MAX_VAIN_LOOKS = 2
_MAX_PERMUTED_RANK = 5
_FEW, _STRIDE = 4, 101


def guessed_alignment(sides: Sides) -> Alignment:
    alignment = Alignment(sides, lambda _: (Numerics.ONE_STEP, ()))
    guesser = Guesser(alignment)
    for node in sides.candidate.nodes:
        if same := alignment.unchanged(node):
            for name, origin in same.items():
                alignment.assume(name, Match(origin))
        elif node.writes[0] not in sides.candidate.static:
            guesser.visit(node)
    alignment.require_outputs()
    return with_gathered_rows(alignment)


class Guesser:
    """Looks for the matches of changed nodes, in order, on the first sample."""

    def __init__(self, alignment: Alignment) -> None:
        sides = alignment.sides
        self._alignment, self._original, self._candidate = (
            alignment,
            sides.original,
            sides.candidate,
        )
        self._trace = sides.trace.restarted([0])
        self._executor = replace(self._trace.executor, program=sides.candidate)
        self._judge = Judge(alignment, self._trace, self._executor)
        self._misses: dict[str, int] = {}
        self._vain_looks = 0
        """Large values that have disagreed in a row."""
        self._unmatched: Values = {}
        """What the latest values without a match hold, so that no node is run twice."""
        self._indices = row_indices(sides.candidate) if can_graft(alignment) else {}
        self._choosing = choosing_rows(sides.candidate, {*self._indices.values()})
        self._listed: dict[str, Array] = {}

    def visit(self, node: Node, only_codes: bool = False) -> None:
        alignment = self._alignment
        before = (self._misses.get(name, 0) for name in node.reads if name not in alignment.matches)
        misses = max(before, default=0)
        self._misses.update(dict.fromkeys(node.writes, misses))
        names = [name for name in node.writes if name not in alignment.matches]
        if not names or node.writes[0] in self._candidate.static or node in self._choosing:
            return
        by_row = bool(node.bodies) and node.writes[0] in self._indices  # The original has no such.
        if (node.bodies or is_opaque(node)) and not by_row and (other := self._counterpart(node)):
            for name, origin in zip(node.writes, other.writes, strict=True):
                self._accept(name, Match(origin))
            return
        is_cut = (
            by_row
            or ends_quantizer(node, self._candidate)
            or (not only_codes and self._is_landmark(node))
        )
        searches = is_cut or (misses > 0 and node.definition.has(Trait.MOVES_DATA))
        hints = [] if only_codes else self._hints(node)
        if misses < _PATIENCE and (searches or hints):
            for name in self._search(node, names, hints, searches):
                self._misses[name] += is_cut

    def _search(self, node: Node, names: list[str], hints: list[str], widely: bool) -> list[str]:
        """Match what can be matched, and give the rest."""
        alignment, trace = self._alignment, self._trace
        nodes, inputs = alignment.cut(names)
        origins = [alignment.matches[name].name for name in inputs]
        keep = _Needed(alignment, node.position, origins)
        try:
            actual = self._compute(node, names, keep)
        except RunFailure:
            return names
        size = max(total_size(actual), 1)
        widely &= size <= _LARGE_BYTES or self._vain_looks < _MAX_VAIN_LOOKS or not hints
        nearby = self._nearby(node, nodes, self._leading(node, origins)) if widely else []
        others = iter([name for name in nearby if name not in hints])
        groups = iter(lambda: list(itertools.islice(others, max(1, _GROUP_BYTES // size))), [])
        for group in filter(None, itertools.chain([hints], groups)):
            theirs = trace.get(group, keep)
            pairs = list(itertools.product(actual, group))
            if size > _LARGE_BYTES:  # The nearest first, since a second look is dear.
                pairs.sort(key=lambda pair: _apart(theirs[pair[1]][0], actual[pair[0]][0]))
            for name, origin in pairs:
                if name in actual and self._try(
                    name, origin, theirs[origin], actual[name], origin in hints
                ):
                    del actual[name]
            if not actual:
                break
        self._unmatched |= actual
        return list(actual)

    def _leading(self, node: Node, origins: list[str]) -> list[str]:
        """Of a packed value's origins, give those that its numbers come from, and not its rows."""
        if node.writes[0] not in self._indices:
            return origins
        matches, producers = self._alignment.matches, self._candidate.producers

        def is_aside(name: str) -> bool:
            source = producers.get(name)
            return source is not None and (source in self._choosing or source.op in MEASURES)

        nodes = self._candidate.ancestry(node.writes, lambda x: x in matches or is_aside(x))
        read = dict.fromkeys(name for one in nodes for name in one.reads)
        return [matches[name].name for name in read if name in matches and not is_aside(name)]

    def _compute(self, node: Node, names: list[str], keep: _Needed) -> Values:
        alignment, candidate = self._alignment, self._candidate
        self._unmatched = held = {
            name: value
            for name, value in self._unmatched.items()
            if any(reader.position >= node.position for reader in candidate.readers.get(name, ()))
        }
        nodes = candidate.ancestry(names, lambda name: name in alignment.matches or name in held)
        read = {name for one in nodes for name in one.reads}
        matches = {name: alignment.matches[name] for name in read if name in alignment.matches}
        theirs = self._trace.get([match.name for match in matches.values()], keep)
        feeds = {name: match.transformed(theirs[match.name]) for name, match in matches.items()}
        return self._executor.run(nodes, feeds | {n: held[n] for n in read & held.keys()}, names)

    def _try(
        self, name: str, origin: str, theirs: list[Any], actual: list[Any], hinted: bool
    ) -> bool:
        alignment = self._alignment
        looks_alike = (
            hinted or self._candidate.producers[name].op == self._original.producers[origin].op
        )
        if not looks_alike and not _is_distinctive(actual[0]):
            return False
        for match in self._matches(name, origin, theirs[0], actual[0]):
            expected = match.transformed(theirs)
            if relative_error(expected, actual) <= tolerances.NEAR:
                if self._agrees(name, match, expected, actual):
                    self._accept(name, match)
                    return True
                if looks_alike:
                    alignment.suspects.setdefault(name, match)
            elif hinted:
                alignment.suspects.setdefault(name, match)
        return False

    def _agrees(self, name: str, match: Match, expected: list[Any], actual: list[Any]) -> bool:
        """Judge a guess. Once the models seem to have parted, large values get no second look."""
        piece = self._alignment.piece(name, match)
        is_large = total_size({name: actual}) > _LARGE_BYTES
        if is_large and self._vain_looks >= _MAX_VAIN_LOOKS:
            difference = compare(expected, actual, self._judge.rounding(piece, expected[0]))
        else:
            difference = self._judge.difference(piece, expected, actual)
        if is_large:
            self._vain_looks = 0 if difference.within else self._vain_looks + 1
        return difference.within

    def _matches(self, name: str, origin: str, theirs: Any, ours: Any) -> Iterator[Match]:
        """A value that comes from gathered rows is tried as those rows of the original's."""
        if (index := self._indices.get(name)) is None:
            yield from _possible_matches(origin, theirs, ours)
            return
        if index not in self._listed:
            needed = _Needed(self._alignment, 0, ())
            self._listed[index] = self._compute(self._candidate.nodes[0], [index], needed)[index][0]
        listed = self._listed[index]
        axis = int(np.shape(ours)[:2] == (1, len(listed)))
        if (
            isinstance(theirs, np.ndarray)
            and listed.size
            and np.shape(ours)[axis:][:1] == listed.shape
        ):
            rows = Rows(index, (*ours.shape[:axis], -1, *ours.shape[axis + 1 :]), listed)
            if (
                rows.width
                and not theirs.size % rows.width
                and theirs.size > listed.max() * rows.width
            ):
                found = _possible_matches(origin, rows.of(theirs), ours)
                yield from (replace(match, rows=rows) for match in found if not match.order)
                return
        yield from _possible_matches(origin, theirs, ours)

    def _accept(self, name: str, match: Match) -> None:
        self._alignment.suspects.pop(name, None)
        self._alignment.require(name, match)
        self._alignment.assume(name, match)

    def _is_landmark(self, node: Node) -> bool:
        """Other tools tend to keep a layer's result, and rounding may grow after a step."""
        readers = (one for name in node.writes for one in self._candidate.readers.get(name, ()))
        amplified = any(
            one.bodies or (is_step(one) and one.op not in ("Cast", "Equal")) for one in readers
        )
        return amplified or node.is_layer or bool(node.proto.domain) or "Norm" in node.op

    def _hints(self, node: Node) -> list[str]:
        """List the values of the same name, and those of the same operator on the same inputs."""
        alignment, original = self._alignment, self._original
        data = self._candidate.leaves([node])
        origins = [alignment.matches[name].name for name in data if name in alignment.matches]
        readers = original.readers.get(origins[0], ()) if len(origins) == len(data) > 0 else ()
        alike = [
            name
            for other in readers
            if other.op == node.op and original.leaves([other]) == origins
            for name in other.writes
        ]
        named = [name for name in node.writes if name in original.producers]
        # A name that is in use far from here is in use for something else.
        nearby = self._nearby(node, *self._cut_at(node)) if set(named) - set(alike) else alike
        return list(dict.fromkeys([*(name for name in named if name in nearby), *alike[:_FEW]]))

    def _cut_at(self, node: Node) -> tuple[list[Node], list[str]]:
        nodes, inputs = self._alignment.cut(node.writes)
        return nodes, [self._alignment.matches[name].name for name in inputs]

    def _nearby(self, node: Node, nodes: Sequence[Node], origins: Sequence[str]) -> list[str]:
        """List the original's values that follow the latest of these, the likeliest first."""
        original = self._original
        computed = [one for one in nodes if one.writes[0] not in self._candidate.static]
        is_fused = any(
            one.proto.domain or one.bodies or "Norm" in one.op or "Attention" in one.op
            for one in computed
        )
        reach = (_FUSED_REACH if is_fused else _REACH) + 2 * min(len(computed), _FUSED_REACH)
        queue = [
            (0, reader.position, reader)
            for name in self._latest(origins)
            for reader in original.readers.get(name, ())
        ]
        found: dict[Node, None] = {}
        queue = sorted({entry[1]: entry for entry in queue}.values(), key=lambda entry: entry[1])
        while queue and len(found) < reach:
            steps, _, other = heapq.heappop(queue)
            if other not in found:
                found[other] = None
                names = () if other.op in MEASURES and node.op not in MEASURES else other.writes
                queued = {entry[2] for entry in queue}
                for reader in {
                    one for name in names for one in original.readers.get(name, ())
                } - queued:
                    heapq.heappush(queue, (steps + 1, reader.position, reader))
        ordered = sorted(found, key=lambda other: other.position)
        if ends_quantizer(node, self._candidate):
            moves = Trait.MOVES_DATA | Trait.WRITES_CODES
            ordered = [
                one for one in ordered if one.definition.has(moves) or one.op in ("Cast", "Clip")
            ]
        return [name for other in ordered for name in other.writes]

    def _latest(self, origins: Sequence[str]) -> list[str]:
        """Pick the two latest. One may be only a shape, which leads nowhere near."""
        producers = self._original.producers
        return sorted(
            origins, key=lambda name: producers[name].position if name in producers else -1
        )[-2:]

    def _counterpart(self, node: Node) -> Node | None:
        """Find the original's node that has this one's operator and attributes, bodies apart."""
        original, wanted = self._original, operation(node, self._candidate, bodies=False)
        taken = {match.name for match in self._alignment.matches.values()}
        alike = [
            other
            for other in original.nodes
            if other.op == node.op and len(other.writes) == len(node.writes)
            if operation(other, original, bodies=False) == wanted and other.writes[0] not in taken
        ]
        named = [other for other in alike if other.writes == node.writes]
        return (named or alike)[0] if len(named or alike) == 1 else None


class _Needed:
    """The original's values that the candidate's nodes from some position on may be fed."""

    def __init__(self, alignment: Alignment, position: int, origins: Sequence[str]) -> None:
        readers = alignment.sides.candidate.readers
        self._names = set(origins) | {
            match.name
            for name, match in alignment.matches.items()
            if name in readers and readers[name][-1].position >= position
        }

    def __contains__(self, name: object) -> bool:
        return name in self._names


def _possible_matches(origin: str, theirs: Any, ours: Any) -> Iterator[Match]:
    """Give each way in which one value could be the other, the plainest first."""
    if not isinstance(theirs, np.ndarray) or not isinstance(ours, np.ndarray):
        yield Match(origin)
        return
    if theirs.size != ours.size or theirs.ndim != ours.ndim:
        return
    dtype, offset = None, 0
    if theirs.dtype != ours.dtype:
        if not is_code(theirs) or is_float(theirs) or ours.dtype.kind not in "iuf":
            return
        shift = 1 << (8 * theirs.itemsize - 1)
        apart = (ours.sum(dtype=np.float64) - theirs.sum(dtype=np.float64)) / max(ours.size, 1)
        dtype, offset = ours.dtype, min((0, shift, -shift), key=lambda one: abs(apart - one))
    orders = itertools.permutations(range(ours.ndim if ours.ndim <= _MAX_PERMUTED_RANK else 0))
    if theirs.shape == ours.shape:
        yield Match(origin, offset=offset, dtype=dtype)
    for order in itertools.islice(orders, 1, None):
        if theirs.transpose(order).shape == ours.shape:
            yield Match(origin, order=order, offset=offset, dtype=dtype)


def _apart(theirs: Any, ours: Any) -> float:
    """Estimate how far two values are from each other, as they stand."""
    if not is_float(theirs) or not is_float(ours) or theirs.shape != ours.shape:
        return 0.0
    return relative_error([theirs.flat[::_STRIDE]], [ours.flat[::_STRIDE]])


def _is_distinctive(value: Any) -> bool:
    """Tell whether another value could not well hold the same numbers by chance."""
    if not isinstance(value, np.ndarray) or not value.size or is_all_nan(value):
        return False
    if value.size < _FEW:
        return is_float(value) and bool((value != np.rint(value)).any())
    return (
        value.dtype.kind != "b" and value.dtype != np.int64 and bool((value != value.flat[0]).any())
    )
