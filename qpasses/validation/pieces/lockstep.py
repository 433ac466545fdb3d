"""Walk the candidate, and wherever a value agrees with the original's, go on from the original's.

An error therefore never outlives the piece that made it, and each piece can be held to a tight
bound. A node that does to the same values what a node of the original does is not run at all.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from qpasses.execution import tensors
from qpasses.execution.program import Node
from qpasses.graph.operators import RANDOM
from qpasses.numerics import Numerics
from qpasses.validation import bounds
from qpasses.validation.pieces.bodies import OPENED, Bodies
from qpasses.validation.pieces.examiner import Claim
from qpasses.validation.pieces.findings import Layer, Uncheckable, any_differs
from qpasses.validation.pieces.lossy import hold_to_statement, swallowed
from qpasses.validation.pieces.search import Search
from qpasses.validation.pieces.twins import Twin
from qpasses.validation.pieces.workbench import Workbench

_BATCH_BYTES = 4 << 20
"""Pieces share a session until their results take about this much memory."""
_MAX_BATCH = 24


class Lockstep:
    def __init__(self, bench: Workbench) -> None:
        self._bench, self._alignment = bench, bench.alignment
        self._search = Search(bench)
        self._statements = bench.history.statements if bench.history else {}
        self._claims: dict[str, str] = {}
        """Values with their namesakes in the original, taken on trust until the next batch."""
        self._batch = 2

    def run(self, outputs: Mapping[str, str]) -> None:
        """Raises Mismatch or Uncheckable, unless each output agrees with the one it maps to."""
        alignment = self._alignment
        for node in alignment.candidate.nodes:
            if node.writes[0] not in alignment.candidate.static:
                self._step(node)
        self._settle_claims()
        self._require({a: b for a, b in outputs.items() if not alignment.are_same(a, b)}, False)

    def _step(self, node: Node) -> None:
        alignment, bench = self._alignment, self._bench
        alignment.visit(node)
        if origins := self._unchanged(node) or self._through_bodies(node):
            for name, origin in origins.items():
                alignment.pair(name, Twin(origin))
            return
        for name in node.writes:
            if name in self._statements:
                self._settle_claims()
                hold_to_statement(name, self._statements[name], bench, self._search)
            elif namesake := bench.namesake(name):
                alignment.pair(name, Twin(namesake))
                self._claims[name] = namesake
        if unpaired := self._search.worth_trying(node):
            self._settle_claims()
            self._search.pair(node, bench.compute(unpaired)[0])
        if len(self._claims) >= self._batch:
            self._settle_claims()

    def _unchanged(self, node: Node) -> dict[str, str]:
        alignment = self._alignment
        if alignment.executor.is_foreign and node.op not in RANDOM:
            return {}  # It is the other runtime that is on trial, so every node must run there.
        origins = alignment.same_in_structure(node)
        misnamed = any(self._bench.namesake(a) not in (b, None) for a, b in origins.items())
        return {} if misnamed else origins

    def _through_bodies(self, node: Node) -> dict[str, str]:
        if node.op not in OPENED or self._alignment.executor.is_foreign:
            return {}
        self._settle_claims()
        if (bodies := Bodies.of(node, self._bench)) is None:
            return {}
        layers = self._bench.layers
        start = len(layers)
        for alignment, outputs in bodies.comparisons():
            Lockstep(Workbench(alignment, self._bench.history, layers)).run(outputs)
        # A drift that no trip accounts for leaves the loop to be held to its bound as a whole.
        return {} if bodies.drift_apart and not any_differs(layers[start:]) else bodies.origins

    def _settle_claims(self) -> None:
        claims, self._claims = self._claims, {}
        if claims:
            size = self._require(claims, afresh=True)
            fitting = _BATCH_BYTES * len(claims) // max(size, 1)
            self._batch = max(1, min(fitting, 2 * self._batch, _MAX_BATCH))

    def _require(self, pairs: Mapping[str, str], afresh: bool) -> int:
        """Hold values of the candidate to values of the original; give the bytes compared."""
        bench = self._bench
        actual, expected = bench.compute(pairs, pairs.values(), afresh)
        for name, origin in pairs.items():
            twin = Twin(origin)
            layer = bench.examiner.examine(name, twin, expected[origin], actual[name], Claim.MEANT)
            if fault := _type_fault(expected[origin][0], actual[name][0]):
                layer = replace(layer, difference=bounds.incomparable(fault))
            if not layer.difference.within:
                raise self._failure(layer, origin, actual[name])
            bench.accept(layer, twin)
        return sum(map(tensors.size_of, actual.values()))

    def _all_stated(self) -> bool:
        """Whether lossy rules made statements, and each could be applied to one of the models."""
        original, candidate = self._alignment.original, self._alignment.candidate
        applied = {*swallowed(self._statements, original, candidate), *candidate.producers}
        return bool(self._statements) and applied.issuperset(self._statements)

    def _failure(self, layer: Layer, origin: str, actual: list[Any]) -> Exception:
        bench = self._bench
        if doubt := bench.doubt(layer, origin):
            return doubt
        if Numerics.LOSSY in bench.examiner.classes(layer.rules) and not self._all_stated():
            reason = "it differs, and no lossy rule has stated what it should hold"
            return Uncheckable(repr(layer.value), reason, layer.rules)
        if suspect := self._search.first_suspect(self._alignment.piece([layer.value])):
            layer, origin = suspect
            actual = bench.compute([layer.value])[0][layer.value]
        return bench.mismatch(layer, origin, actual)


def _type_fault(expected: Any, actual: Any) -> str:
    if isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray):
        theirs, ours = tensors.element_type(expected), tensors.element_type(actual)
        if theirs != ours:
            return f"has type {ours.name.lower()} instead of {theirs.name.lower()}"
    return ""
