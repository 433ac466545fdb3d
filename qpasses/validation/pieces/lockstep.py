"""Walk the candidate, and wherever a value agrees with the original's, go on from the original's.

An error therefore never outlives the piece that made it, and each piece can be held to a tight
bound. A node that does to the same values what a node of the original does is not run at all.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from qpasses.graph.operators import RANDOM
from qpasses.history import History
from qpasses.numerics import Numerics
from qpasses.runtime.messages import Cause, RunFailure
from qpasses.validation import bounds, tensors
from qpasses.validation.execution import Values
from qpasses.validation.pieces import control_flow
from qpasses.validation.pieces.alignment import Alignment
from qpasses.validation.pieces.examiner import Examiner
from qpasses.validation.pieces.findings import Layer, Mismatch, Uncheckable
from qpasses.validation.pieces.numbering import operation
from qpasses.validation.pieces.reference import Reference
from qpasses.validation.pieces.region import save_region
from qpasses.validation.pieces.search import Search
from qpasses.validation.pieces.twins import Twin
from qpasses.validation.program import Node

_BATCH_BYTES = 8 << 20
"""Pieces share a session until their results take about this much memory."""
_MAX_BATCH = 128


@dataclass
class Lockstep:
    alignment: Alignment
    history: History | None
    layers: list[Layer] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._examiner = Examiner(self.alignment, self.history)
        self._search = Search(self.alignment, self._examiner, self.history)
        # Names in a subgraph need not be unique, and may have been changed to make them so.
        self._names_bind = self.history is not None and self.alignment.candidate.outer is None
        self._claims: list[str] = []
        """Values that go by the original's names, and are taken on trust until the next batch."""
        self._batch = 2

    def run(self, outputs: Mapping[str, str]) -> list[Layer]:
        """Raises Mismatch or Uncheckable, unless each output agrees with the one it maps to."""
        alignment = self.alignment
        for node in alignment.candidate.nodes:
            if node.writes[0] not in alignment.candidate.static:
                self._step(node)
        self._settle_claims()
        open_pairs = {a: b for a, b in outputs.items() if not alignment.are_same(a, b)}
        self._require(open_pairs, twinned_too=False)
        return self.layers

    def _step(self, node: Node) -> None:
        alignment = self.alignment
        alignment.visit(node)
        if origins := self._unchanged(node) or self._through_bodies(node):
            for name, origin in origins.items():
                alignment.pair(name, Twin(origin))
            return
        stated = self.history.statements if self.history else {}
        for name in node.writes:
            if name in stated:
                self._settle_claims()
                self._hold_to_statement(name)
            elif self._names_bind and name in alignment.reference:
                alignment.pair(name, Twin(name))
                self._claims.append(name)
        if unpaired := self._search.worth_trying(node):
            self._settle_claims()
            self.layers += self._search.pair(node, self._compute(unpaired)[0])
        if len(self._claims) >= self._batch:
            self._settle_claims()

    def _unchanged(self, node: Node) -> dict[str, str]:
        alignment = self.alignment
        if alignment.executor.fixed_shapes and node.op not in RANDOM:
            return {}  # It is the other runtime that is on trial, so every node must run there.
        origins = alignment.same_in_structure(node)
        misnamed = (
            name != origin and name in alignment.reference for name, origin in origins.items()
        )
        return {} if self._names_bind and any(misnamed) else origins

    def _settle_claims(self) -> None:
        claims, self._claims = self._claims, []
        if claims:
            size = self._require({name: name for name in claims}, twinned_too=True)
            fitting = _BATCH_BYTES * len(claims) // max(size, 1)
            self._batch = max(1, min(fitting, 4 * self._batch, _MAX_BATCH))

    def _require(self, pairs: Mapping[str, str], twinned_too: bool) -> int:
        """Hold values of the candidate to values of the original; give the bytes compared."""
        actual, expected = self._compute(pairs, pairs.values(), twinned_too)
        for name, origin in pairs.items():
            layer = self._examiner.examine(name, Twin(origin), expected[origin], actual[name], True)
            if fault := _type_fault(expected[origin][0], actual[name][0]):
                layer = replace(
                    layer, difference=replace(layer.difference, within=False, fault=fault)
                )
            if not layer.difference.within:
                raise self._failure(layer, origin, actual[name])
            self.layers.append(layer)
        return sum(map(tensors.size_of, actual.values()))

    def _hold_to_statement(self, name: str) -> None:
        assert self.history is not None
        alignment, statement = self.alignment, self.history.statements[name]
        candidate = alignment.candidate
        ours = [
            one
            for one in statement.operands
            if one in candidate.producers or one in candidate.static or alignment.is_known(one)
        ]
        theirs = [one for one in (*statement.operands, name) if one not in ours]
        theirs = [
            one for one in theirs if one in alignment.reference or one in alignment.original.static
        ]
        if lost := set(statement.operands).difference(ours, theirs):
            rules = self._examiner.rules(alignment.piece([name]))
            raise Uncheckable(repr(name), f"its operand {min(lost)!r} is in neither model", rules)
        actual, expected = self._compute([name, *ours], theirs)
        origin = (
            name
            if self._names_bind and name in expected
            else self._search.nearest(name, actual[name])
        )
        exact = alignment.fetch((), [origin])[1][origin] if origin else None
        layer = self._examiner.examine_lossy(name, statement, expected | actual, exact)
        if not layer.difference.within:
            raise self._failure(layer, name, actual[name])
        self.layers.append(layer)
        if origin:
            alignment.pair(name, Twin(origin))

    def _compute(
        self, ours: Collection[str], theirs: Collection[str] = (), twinned_too: bool = False
    ) -> tuple[Values, Values]:
        """Values of the candidate, each from the nearest twinned ones, and some of the original."""
        alignment, static = self.alignment, self.alignment.candidate.static
        wanted = [
            name for name in dict.fromkeys(ours) if twinned_too or not alignment.is_known(name)
        ]
        nodes = [node for node in alignment.piece(wanted) if node.writes[0] not in static]
        read = (name for node in nodes for name in node.reads)
        known = [
            name for name in (*read, *set(ours).difference(wanted)) if alignment.is_known(name)
        ]
        feeds, expected = alignment.fetch(dict.fromkeys(known), theirs)
        computed = (
            alignment.executor.run(nodes, feeds, wanted, self._pass_through) if wanted else {}
        )
        return {name: computed.get(name) or feeds[name] for name in ours}, expected

    def _failure(self, layer: Layer, origin: str, actual: list[Any]) -> Exception:
        alignment, name = self.alignment, layer.value
        piece = alignment.piece([name])
        if origin in alignment.reference and alignment.reference.made_up:
            for node in alignment.reference.region(origin, alignment.origins(piece)):
                if reason := alignment.reference.made_up.get(node):
                    return Uncheckable(repr(name), f"the original's {node} {reason}", layer.rules)
        stated = self.history is None or name in self.history.statements
        if not stated and Numerics.LOSSY in self._examiner.classes(layer.rules):
            return Uncheckable(repr(name), "a lossy rule does not state what it holds", layer.rules)
        if suspect := self._search.first_suspect(piece):
            (layer, origin), actual = (
                suspect,
                self._compute([suspect[0].value])[0][suspect[0].value],
            )
        if origin not in alignment.reference and origin not in alignment.original.static:
            return Mismatch(layer)
        return Mismatch(layer, partial(save_region, alignment, layer.value, origin, actual))

    def _pass_through(self, node: Node, feeds: Values, failure: RunFailure) -> Values:
        """A node that nothing can run gives what the original's does, if it reads the same."""
        alignment, reference = self.alignment, self.alignment.reference
        for other in self._counterparts(node, bodies=True):
            if self._reads_agree(node, other, feeds):
                results = reference.get(other.writes)
                if other in reference.made_up:
                    return {a: results[b] for a, b in zip(node.writes, other.writes, strict=True)}
        name = node.writes[0]
        rules = self._examiner.rules(alignment.piece([name]))
        if failure.cause == Cause.UNSUPPORTED or reference.made_up:
            raise Uncheckable(str(node), f"it has changed and cannot be run: {failure}", rules)
        fault = f"cannot be computed: {failure}"
        layer = Layer(name, node, rules, bounds.incomparable(fault))
        saves = name in reference
        raise Mismatch(layer, partial(save_region, alignment, name, name, None) if saves else None)

    def _counterparts(self, node: Node, bodies: bool) -> Iterator[Node]:
        """The original's nodes that do what this one does, its namesakes first."""
        original = self.alignment.original
        namesakes = [original.producers[one] for one in node.writes if one in original.producers]
        others = () if namesakes and self._names_bind else original.nodes
        wanted = operation(node, self.alignment.candidate, bodies)
        for other in dict.fromkeys(itertools.chain(namesakes, others)):
            if other.op == node.op and operation(other, original, bodies) == wanted:
                yield other

    def _reads_agree(self, node: Node, other: Node, feeds: Values) -> bool:
        alignment = self.alignment
        if (len(node.inputs), len(node.writes)) != (len(other.inputs), len(other.writes)):
            return False
        for ours, theirs in zip(node.inputs, other.inputs, strict=True):
            if alignment.are_same(ours, theirs) or not (ours or theirs):
                continue
            if ours not in feeds or not theirs:
                return False
            expected = alignment.reference.get([theirs])[theirs]
            layer = self._examiner.examine(ours, Twin(theirs), expected, feeds[ours], False)
            if not layer.difference.within:
                return False
            self.layers.append(layer)
        return True

    def _through_bodies(self, node: Node) -> dict[str, str]:
        """Compare the node's bodies with those of its counterpart; give its outputs' twins."""
        alignment = self.alignment
        if node.op not in ("If", "Loop", "Scan") or alignment.executor.fixed_shapes:
            return {}
        self._settle_claims()
        dynamic = [name for name in node.reads if name not in alignment.candidate.static]
        for other in self._counterparts(node, bodies=False):
            if not (origins := _paired_outputs(node, other)):
                continue
            captured = [name for name in other.reads if name not in alignment.original.static]
            ours, theirs = self._compute(
                [*dynamic, *filter(None, node.inputs)], [*captured, *filter(None, other.inputs)]
            )
            if visits := self._visits(node, other, ours, theirs):
                for visit in visits:
                    self._compare_bodies(node, other, visit, ours, theirs, origins)
                return origins
        return {}

    def _visits(
        self, node: Node, other: Node, ours: Values, theirs: Values
    ) -> list[control_flow.Visit]:
        if node.op != "If":
            if not self._reads_agree(node, other, ours):
                return []
            return [control_flow.loop_visit(other, self.alignment.reference.executor, theirs)]
        condition = theirs[other.inputs[0]]
        flips = {a.item() != b.item() for a, b in zip(condition, ours[node.inputs[0]], strict=True)}
        is_constant = other.inputs[0] in self.alignment.original.static
        if len(flips) > 1 or (
            flips == {True} and self.alignment.are_same(node.inputs[0], other.inputs[0])
        ):
            return []
        return list(control_flow.branch_visits(condition, flips.pop(), is_constant))

    def _compare_bodies(
        self,
        node: Node,
        other: Node,
        visit: control_flow.Visit,
        ours: Values,
        theirs: Values,
        origins: Mapping[str, str],
    ) -> None:
        outer = self.alignment
        original, candidate = (
            outer.original.body(other, visit.theirs),
            outer.candidate.body(node, visit.ours),
        )

        def seen(values: Values, static: Collection[str]) -> Values:
            dynamic = {name: one for name, one in values.items() if name not in static}
            return {name: [one[at] for at in visit.samples] for name, one in dynamic.items()}

        count = len(visit.samples)
        feeds = seen(theirs, outer.original.static) | dict(
            zip(original.inputs, visit.arguments, strict=True)
        )
        twins = {a: Twin(b) for a, b in zip(candidate.inputs, original.inputs, strict=True)}
        given = seen(ours, outer.candidate.static)
        for name in given.keys() - twins.keys():
            if origin := next((one for one in feeds if outer.are_same(name, one)), None):
                twins[name] = Twin(origin)
        reference = Reference(
            replace(outer.reference.executor, program=original, count=count), feeds
        )
        executor = replace(outer.executor, program=candidate, count=count)
        alignment = Alignment(reference, executor, outer.numbering, twins, given)
        outputs = list(zip(candidate.outputs, original.outputs, strict=False))
        if node.op == "If":
            at = list(node.proto.output).index, list(other.proto.output).index
            outputs = [
                (candidate.outputs[at[0](a)], original.outputs[at[1](b)])
                for a, b in origins.items()
            ]
        Lockstep(alignment, self.history, self.layers).run(dict(outputs))


def _paired_outputs(node: Node, other: Node) -> dict[str, str]:
    if node.op == "If" and set(node.writes) <= set(other.writes):
        return {name: name for name in node.writes}
    if len(node.writes) != len(other.writes):
        return {}
    return dict(zip(node.writes, other.writes, strict=True))


def _type_fault(expected: Any, actual: Any) -> str:
    if isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray):
        theirs, ours = tensors.element_type(expected), tensors.element_type(actual)
        if theirs != ours:
            return f"has type {ours.name.lower()} instead of {theirs.name.lower()}"
    return ""
