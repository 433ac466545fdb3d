"""Find a value's twin by what it holds, where names cannot be relied on.

Whatever is found is sound: the candidate goes on from numbers within rounding of its own.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from qpasses.execution import operators, tensors
from qpasses.execution.executor import Values
from qpasses.execution.program import Node
from qpasses.numerics import Numerics
from qpasses.validation import bounds
from qpasses.validation.pieces.findings import Layer
from qpasses.validation.pieces.twins import possible_twins
from qpasses.validation.pieces.workbench import Workbench

_REACH = 32
"""How many of the original's nodes may hold a twin, plus two for each node of the piece."""
_MAX_REACH = 256
_LIKELIEST = 3
_GROUP_BYTES = 4 << 20
_FEW = 4
_PATIENCE = 12
"""After this many cuts in a row without a twin, the models have parted for good."""


class Search:
    def __init__(self, bench: Workbench) -> None:
        self._bench, self._alignment = bench, bench.alignment
        self._misses: dict[str, int] = {}
        self._suspects: dict[str, tuple[Layer, str]] = {}
        """Values that differ from what looks like their twin, with that value's name."""

    def worth_trying(self, node: Node) -> list[str]:
        """The node's outputs that have no twin and should have. Call it on each changed node."""
        known = self._alignment.is_known
        misses = max((self._misses.get(one, 0) for one in node.reads if not known(one)), default=0)
        self._misses.update(dict.fromkeys(node.writes, misses))
        unpaired = [name for name in node.writes if not known(name)]
        if not unpaired or misses >= _PATIENCE:
            return []
        if self._bench.names_bind:
            return unpaired if self._is_cut(node) and not self._is_safe_unpaired(node) else []
        return unpaired if self._is_cut(node) or self._namesakes(node) else []

    def pair(self, node: Node, values: Values) -> None:
        """Give each of the node's values the first twin that fits it."""
        alignment, waiting = self._alignment, dict(values)
        origins = alignment.origins(alignment.piece(values))
        searches = self._is_cut(node) and any(_may_be_rounded(one[0]) for one in values.values())
        further = _few_at_a_time(self._likely_names(node), values) if searches else ()
        for group in filter(None, itertools.chain([self._namesakes(node)], further)):
            theirs = alignment.fetch((), [*group, *origins])[1]
            for name, origin in itertools.product(values, group):
                if name in waiting and self._try(name, origin, theirs[origin], values[name]):
                    del waiting[name]
            if not waiting:
                return
        for name in waiting:
            self._misses[name] += searches

    def nearest(self, name: str, actual: list[Any]) -> str | None:
        """The original's value that a lossy one stands for: the closest of those nearby."""
        nearby = self._nearby(self._alignment.candidate.producers[name])
        errors: dict[str, float] = {}
        for group in _few_at_a_time(
            [one for node in nearby for one in node.writes], {name: actual}
        ):
            theirs = self._alignment.fetch((), group)[1]
            errors |= {origin: bounds.distance(one, actual) for origin, one in theirs.items()}
        best = min(errors, key=errors.__getitem__, default=None)
        return best if best and errors[best] <= bounds.NEAR else None

    def first_suspect(self, piece: list[Node]) -> tuple[Layer, str] | None:
        """Where a piece whose result is wrong first parted from the original."""
        names = (name for node in piece for name in node.writes)
        return next((self._suspects[name] for name in names if name in self._suspects), None)

    def _is_cut(self, node: Node) -> bool:
        """Whether rounding that gets past this node may grow."""
        candidate = self._alignment.candidate
        readers = [reader for name in node.writes for reader in candidate.readers.get(name, ())]
        if operators.writes_codes(node, candidate):
            # Spelled out, a quantizer ends in a Clip, or in the Cast after it.
            return node.op != "Clip" or not any(one.op == "Cast" for one in readers)
        if any(map(operators.amplifies, readers)):
            return True
        # Another runtime is to show how it fuses a layer with the quantizers around it.
        is_bare = not self._bench.names_bind and not self._alignment.executor.is_foreign
        return is_bare and operators.is_layer(node)

    def _is_safe_unpaired(self, node: Node) -> bool:
        """Whether exact rules alone made the node's piece, which is not yet a long one."""
        examiner, candidate = self._bench.examiner, self._alignment.candidate
        piece = self._alignment.piece(node.writes)
        if examiner.classes(examiner.rules(piece)) - {Numerics.EXACT}:
            return False
        is_long = operators.quantizers_in_series(piece, candidate) > 1
        return not (is_long and operators.writes_codes(node, candidate))

    def _nearby(self, node: Node) -> list[Node]:
        """The original's nodes that follow the values from which this one is computed."""
        piece = self._alignment.piece(node.writes)
        reach = min(_REACH + 2 * len(piece), _MAX_REACH)
        return self._alignment.reference.after(self._alignment.origins(piece), reach)

    def _namesakes(self, node: Node) -> list[str]:
        """A name that is in use far from here is in use for something else."""
        producers = self._alignment.original.producers
        names = [name for name in node.writes if name in producers]
        if self._alignment.executor.is_foreign:
            # Another runtime is cut as seldom as may be: here, where the original shows no codes.
            return [name for name in names if self._borders_hidden_codes(name)]
        nearby = self._nearby(node) if names else []
        return [name for name in names if not nearby or producers[name] in nearby]

    def _borders_hidden_codes(self, name: str) -> bool:
        original = self._alignment.original
        beside = (*original.readers.get(name, ()), original.producers[name])
        return any(map(operators.amplifies, beside))

    def _likely_names(self, node: Node) -> list[str]:
        alignment, nearby = self._alignment, self._nearby(node)
        if operators.writes_codes(node, alignment.candidate) and node.op != "QGemm":
            nearby = [one for one in nearby if operators.writes_codes(one, alignment.original)]
        alike = [one for one in nearby if one.op == node.op][:_LIKELIEST]
        return [name for one in dict.fromkeys([*alike, *nearby]) for name in one.writes]

    def _try(self, name: str, origin: str, theirs: list[Any], actual: list[Any]) -> bool:
        alignment = self._alignment
        ours, other = alignment.candidate.producers[name], alignment.original.producers[origin]
        looks_alike = name == origin or ours.op == other.op
        if not looks_alike and not _is_distinctive(actual):
            return False
        for twin in possible_twins(origin, theirs, actual):
            layer = self._bench.examiner.examine(name, twin, theirs, actual)
            if layer.difference.within:
                self._bench.accept(layer, twin)
                alignment.pair(name, twin)
                self._suspects.pop(name, None)
                return True
            if looks_alike and twin.is_plain:
                suspects = [(layer, origin), self._suspects.get(name, (layer, origin))]
                self._suspects[name] = min(suspects, key=lambda one: one[0].difference.error)
        return False


def _may_be_rounded(value: Any) -> bool:
    """Sizes, indices and truth values cannot be."""
    if tensors.is_float(value) or tensors.is_code(value):
        return True
    return isinstance(value, np.ndarray) and value.dtype == np.int32 and value.ndim > 1


def _few_at_a_time(names: list[str], like: Values) -> Iterator[list[str]]:
    """The likeliest names, then as many at once as memory allows for values of this size."""
    size = sum(tensors.size_of(values) for values in like.values())
    count = max(2, _GROUP_BYTES // max(size, 1))
    starts = [0, *range(min(_LIKELIEST, count // 2), len(names), count), len(names)]
    return (names[start:stop] for start, stop in itertools.pairwise(starts))


def _is_distinctive(values: list[Any]) -> bool:
    """Whether another value could not well hold the same numbers by chance."""
    arrays = [one for one in values if isinstance(one, np.ndarray) and one.size]
    if sum(one.size for one in arrays) < _FEW * len(values):
        return any(tensors.is_float(one) and (one != np.rint(one)).any() for one in arrays)
    return any((one != one.flat[0]).any() and not tensors.is_all_nan(one) for one in arrays)
