"""Which values of the candidate have a twin in the original, and so where its pieces begin."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from qpasses.execution.executor import Executor, Values
from qpasses.execution.program import Node
from qpasses.validation.pieces.numbering import Numbering
from qpasses.validation.pieces.reference import Reference
from qpasses.validation.pieces.twins import Twin


class Alignment:
    def __init__(
        self,
        reference: Reference,
        executor: Executor,
        numbering: Numbering,
        twins: dict[str, Twin],
        given: Values,
    ) -> None:
        """`twins` pairs the inputs; `given` holds the inputs that only the candidate has."""
        self.reference, self.executor, self.numbering = reference, executor, numbering
        self.original, self.candidate = reference.program, executor.program
        self.twins: dict[str, Twin] = {}
        self.types: dict[str, np.dtype[Any]] = {}
        """Of the values that have been fed to a piece."""
        self._given = given
        self._theirs = self._number_original()
        self._by_number = {number: name for name, number in reversed(self._theirs.items())}
        self._ours = numbering.constants(self.candidate)
        for node in self.candidate.static_nodes:
            self._ours |= numbering.results(node, self.candidate, self._ours)
        self._live: dict[str, frozenset[str]] = {}
        """By value that a later node reads: the original's values that it is got from."""
        for name, twin in twins.items():
            self.pair(name, twin)

    def pair(self, name: str, twin: Twin) -> None:
        self.twins[name] = twin
        self._live[name] = frozenset([twin.origin])
        if twin.is_plain and twin.origin in self._theirs:
            self._ours[name] = self._theirs[twin.origin]

    def visit(self, node: Node) -> None:
        """Note that the walk has reached this node, so that spent values can be let go."""
        origins = frozenset().union(*(self._live.get(name, ()) for name in node.reads))
        self._live.update(dict.fromkeys(node.writes, origins))
        for name in node.reads:
            if self.candidate.readers[name][-1] is node:
                self._live.pop(name, None)

    def same_in_structure(self, node: Node) -> dict[str, str]:
        """By output: the original's value that is computed the same way, if all have one."""
        numbers = self.numbering.results(node, self.candidate, self._ours)
        if not all(number in self._by_number for number in numbers.values()):
            return {}
        return {
            name: name if self._theirs.get(name) == number else self._by_number[number]
            for name, number in numbers.items()
        }

    def are_same(self, ours: str, theirs: str) -> bool:
        return ours in self._ours and self._ours[ours] == self._theirs.get(theirs)

    def is_known(self, name: str) -> bool:
        return name in self.twins or name in self._given

    def piece(self, names: Iterable[str]) -> list[Node]:
        """The nodes that compute these values from twinned ones and constants."""
        return self.candidate.ancestry(names, self.is_known)

    def origins(self, piece: list[Node]) -> list[str]:
        """The twins of what the piece reads."""
        leaves = self.candidate.leaves(piece)
        return [self.twins[name].origin for name in leaves if name in self.twins]

    def fetch(self, ours: Collection[str], theirs: Collection[str] = ()) -> tuple[Values, Values]:
        """Known values of the candidate and any of the original, from one run of the original."""
        origins = [self.twins[name].origin for name in ours if name in self.twins]
        keep = frozenset().union(*self._live.values())
        values = self.reference.get(dict.fromkeys([*origins, *theirs]), keep)
        fed = {
            name: twin.fed(values[twin.origin])
            if (twin := self.twins.get(name))
            else self._given[name]
            for name in ours
        }
        self.types.update(
            (name, one[0].dtype) for name, one in fed.items() if isinstance(one[0], np.ndarray)
        )
        return fed, {name: values[name] for name in theirs}

    def _number_original(self) -> dict[str, int]:
        original, numbering = self.original, self.numbering
        numbers = numbering.constants(original)
        for name in (*original.leaves(original.nodes), *original.outputs):
            if name not in original.producers and name not in original.static:
                numbers[name] = numbering.of(object())
        for node in original.nodes:
            numbers |= numbering.results(node, original, numbers)
        return numbers
