"""Find a value's twin by what it holds, where names cannot be relied on.

Whatever is found is sound: the candidate goes on from numbers within rounding of its own.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from qpasses.numerics import Numerics
from qpasses.validation import bounds, operators, tensors
from qpasses.validation.execution import Values
from qpasses.validation.pieces.findings import Layer
from qpasses.validation.pieces.twins import Twin, possible_twins
from qpasses.validation.pieces.workbench import Workbench
from qpasses.validation.program import Node

_REACH = 48
"""How many of the original's nodes, after the last values that agreed, may hold a twin."""
_NEAREST_CODES = 8
_LIKELIEST = 3
_GROUP_BYTES = 4 << 20
_FEW = 4
_PATIENCE = 16
"""After this many values in a row without a twin, the models have parted for good."""


class Search:
    def __init__(self, bench: Workbench) -> None:
        self._alignment, self._examiner, self._layers = (
            bench.alignment,
            bench.examiner,
            bench.layers,
        )
        self._names_bind = bench.names_bind
        self._misses: dict[str, int] = {}
        self._suspects: dict[str, tuple[Layer, str]] = {}
        """Values that differ from what looks like their twin, with that value's name."""

    def worth_trying(self, node: Node) -> list[str]:
        """The node's outputs that have no twin and should have. Call it on each changed node."""
        alignment = self._alignment
        misses = max((self._missed(name) for name in node.reads), default=0)
        self._misses.update(dict.fromkeys(node.writes, misses))
        unpaired = [name for name in node.writes if not alignment.is_known(name)]
        if misses >= _PATIENCE:
            return []
        if not any(self._is_cut(node, name) or self._has_namesake(name) for name in unpaired):
            return []
        return [] if self._names_bind and self._is_safe_unpaired(node) else unpaired

    def pair(self, node: Node, values: Values) -> None:
        """Give each of the node's values the first twin that fits it."""
        alignment, waiting = self._alignment, dict(values)
        if not any(
            _may_be_rounded(one[0]) or self._has_namesake(name) for name, one in values.items()
        ):
            return
        origins = alignment.origins(alignment.piece(values))
        for group in self._groups(node, values, origins):
            theirs = alignment.fetch((), [*group, *origins])[1]
            for name, origin in itertools.product(list(waiting), group):
                if name in waiting and (
                    layer := self._try(name, origin, theirs[origin], values[name])
                ):
                    self._layers.append(layer)
                    del waiting[name]
            if not waiting:
                break
        for name in waiting:
            self._misses[name] += 1

    def nearest(self, name: str, actual: list[Any]) -> str | None:
        """The original's value that a lossy one stands for: the closest of those nearby."""
        alignment = self._alignment
        near = alignment.reference.after(alignment.origins(alignment.piece([name])))
        names = [one for node in itertools.islice(near, _REACH) for one in node.writes]
        errors: dict[str, float] = {}
        for group in _few_at_a_time(names, {name: actual}):
            theirs = alignment.fetch((), group)[1]
            errors |= {origin: bounds.distance(one, actual) for origin, one in theirs.items()}
        best = min(errors, key=errors.__getitem__, default=None)
        return best if best and errors[best] <= bounds.NEAR else None

    def first_suspect(self, piece: list[Node]) -> tuple[Layer, str] | None:
        """Where a piece whose result is wrong first parted from the original."""
        names = (name for node in piece for name in node.writes)
        return next((self._suspects[name] for name in names if name in self._suspects), None)

    def _is_safe_unpaired(self, node: Node) -> bool:
        """Whether exact rules alone made the node's piece, which is not yet a long one."""
        piece, candidate = self._alignment.piece(node.writes), self._alignment.candidate
        if self._examiner.classes(self._examiner.rules(piece)) - {Numerics.EXACT}:
            return False
        is_long = operators.quantizers_in_series(piece, candidate) > 1
        return not (is_long and operators.writes_codes(node, candidate))

    def _missed(self, name: str) -> int:
        return 0 if self._alignment.is_known(name) else self._misses.get(name, 0)

    def _has_namesake(self, name: str) -> bool:
        alignment = self._alignment
        if name not in alignment.reference or not alignment.executor.is_foreign:
            return name in alignment.reference
        # Another runtime is cut as seldom as may be: here, where the original shows no codes.
        original = alignment.original
        beside = (*original.readers.get(name, ()), original.producers.get(name))
        return any(operators.amplifies(node) for node in beside if node)

    def _is_cut(self, node: Node, name: str) -> bool:
        candidate = self._alignment.candidate
        readers = candidate.readers.get(name, ())
        if operators.writes_codes(node, candidate):
            # Spelled out, a quantizer ends in a Clip, or in the Cast after it.
            return node.op != "Clip" or not any(one.op == "Cast" for one in readers)
        if any(map(operators.amplifies, readers)):
            return True
        # Another runtime is to show how it fuses a layer with the quantizers around it.
        on_its_own = self._names_bind or self._alignment.executor.is_foreign
        return operators.is_layer(node) and not on_its_own

    def _groups(self, node: Node, values: Values, origins: list[str]) -> Iterator[list[str]]:
        """Names in the original to try, a few at a time and the likeliest first."""
        alignment = self._alignment
        if namesakes := [name for name in values if name in alignment.reference]:
            yield namesakes
        if not any(self._is_cut(node, name) for name in values):
            return
        near = list(itertools.islice(alignment.reference.after(origins), _REACH))
        if operators.writes_codes(node, alignment.candidate) and node.op != "QGemm":
            codes = [one for one in near if operators.writes_codes(one, alignment.original)]
            near = codes[:_NEAREST_CODES]
        alike = [one for one in near if one.op == node.op][:_LIKELIEST]
        ordered = [*alike, *(one for one in near if one not in alike)]
        yield from _few_at_a_time([name for one in ordered for name in one.writes], values)

    def _try(self, name: str, origin: str, theirs: list[Any], actual: list[Any]) -> Layer | None:
        alignment = self._alignment
        if not self._looks_like(name, origin) and not _is_distinctive(actual):
            return None
        for twin in possible_twins(origin, theirs, actual):
            layer = self._examiner.examine(name, twin, theirs, actual, vouched=False)
            if layer.difference.within:
                alignment.pair(name, twin)
                self._suspects.pop(name, None)
                return layer
            if twin == Twin(origin) and self._looks_like(name, origin):
                self._suspects.setdefault(name, (layer, origin))
        return None

    def _looks_like(self, name: str, origin: str) -> bool:
        theirs = self._alignment.original.producers.get(origin)
        same_operator = theirs and theirs.op == self._alignment.candidate.producers[name].op
        return name == origin or bool(same_operator)


def _may_be_rounded(value: Any) -> bool:
    """Sizes, indices and truth values cannot be."""
    if tensors.is_float(value) or tensors.is_code(value):
        return True
    return isinstance(value, np.ndarray) and value.dtype == np.int32 and value.ndim > 1


def _few_at_a_time(names: list[str], like: Values) -> Iterator[list[str]]:
    """The likeliest names, then as many at once as memory allows for values of this size."""
    size = sum(tensors.size_of(values) for values in like.values())
    count = max(2, _GROUP_BYTES // max(size, 1))
    first = min(_LIKELIEST, count // 2)
    starts = [0, *range(first, len(names), count), len(names)]
    return (names[start:stop] for start, stop in itertools.pairwise(starts) if start < stop)


def _is_distinctive(values: list[Any]) -> bool:
    """Whether another value could not well hold the same numbers by chance."""
    arrays = [one for one in values if isinstance(one, np.ndarray) and one.size]
    if sum(one.size for one in arrays) < _FEW * len(values):
        return any(tensors.is_float(one) and (one != np.rint(one)).any() for one in arrays)
    return any((one != one.flat[0]).any() and not tensors.is_all_nan(one) for one in arrays)
