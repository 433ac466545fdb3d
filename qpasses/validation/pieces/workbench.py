"""Run pieces of the candidate on the original's values, and say what went wrong with one."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from functools import cached_property, partial
from typing import Any

from qpasses.execution.executor import Values
from qpasses.execution.operators import quantizers_in_series
from qpasses.execution.program import Node
from qpasses.history import History
from qpasses.runtime.messages import Cause, RunFailure
from qpasses.validation import bounds
from qpasses.validation.pieces.alignment import Alignment
from qpasses.validation.pieces.examiner import Claim, Examiner
from qpasses.validation.pieces.findings import Layer, Mismatch, Uncheckable
from qpasses.validation.pieces.lone_change import Pair, lone_change
from qpasses.validation.pieces.numbering import operation
from qpasses.validation.pieces.region import save_region
from qpasses.validation.pieces.twins import Twin


class Workbench:
    def __init__(self, alignment: Alignment, history: History | None, layers: list[Layer]) -> None:
        self.alignment, self.history = alignment, history
        self.layers = layers
        """The pieces that have been found to agree."""
        self.examiner = Examiner(alignment, history)
        self.names_bind = history is not None
        """A value that has kept its name has kept its meaning. Not so in another tool's model."""

    def namesake(self, name: str) -> str | None:
        """The original's value that this one must equal, to judge by its name."""
        if self.history is None:
            return None
        former = self.history.former_names.get(name, name)
        if former != name and former in self._nested_names:
            return None  # It may have come out of a subgraph that was inlined.
        return former if former in self.alignment.reference else None

    @cached_property
    def _nested_names(self) -> set[str]:
        owners = (node for node in self.alignment.original.nodes if node.bodies)
        return {name for node in owners for name in node.all_writes()[len(node.writes) :]}

    @cached_property
    def _may_hide_changes(self) -> bool:
        """No rule vouches for a change, and what is left of it can grow through quantizers."""
        original = self.alignment.original
        is_unvouched = self.history is None and not self.alignment.executor.is_foreign
        return is_unvouched and quantizers_in_series(original.nodes, original) > 0

    def compute(
        self, ours: Collection[str], theirs: Collection[str] = (), afresh: bool = False
    ) -> tuple[Values, Values]:
        """Values of the candidate, each from the nearest twinned ones, and some of the original.

        A value that has a twin is taken from that, unless it is wanted `afresh`.
        """
        alignment, static = self.alignment, self.alignment.candidate.static
        wanted = [name for name in dict.fromkeys(ours) if afresh or not alignment.is_known(name)]
        nodes = [node for node in alignment.piece(wanted) if node.writes[0] not in static]
        read = [*(name for node in nodes for name in node.reads), *set(ours).difference(wanted)]
        feeds, expected = alignment.fetch(dict.fromkeys(filter(alignment.is_known, read)), theirs)
        if wanted:
            feeds |= alignment.executor.run(nodes, feeds, wanted, self._pass_through)
        return {name: feeds[name] for name in ours}, expected

    def accept(self, layer: Layer, twin: Twin) -> None:
        """Record a piece that is within its bound, unless that bound hides a lone change."""
        if layer.difference.share and twin.is_plain and self._may_hide_changes:
            self._hold_lone_change(layer.value, twin.origin)
        self.layers.append(layer)

    def counterparts(self, node: Node, bodies: bool) -> Iterator[Node]:
        """The original's nodes with this one's operator and attributes, its namesakes first."""
        original = self.alignment.original
        namesakes = [original.producers[one] for one in node.writes if one in original.producers]
        others = [] if namesakes and self.names_bind else original.nodes
        wanted = operation(node, self.alignment.candidate, bodies)
        for other in dict.fromkeys([*namesakes, *others]):
            if other.op == node.op and operation(other, original, bodies) == wanted:
                yield other

    def inputs_agree(self, node: Node, other: Node, feeds: Values) -> bool:
        layers = self._changed_inputs(node, other, feeds)
        if layers is None or not all(one.difference.within for one in layers.values()):
            return False
        self.layers += layers.values()
        return True

    def doubt(self, layer: Layer, origin: str) -> Uncheckable | None:
        """Why a difference from the original's value proves nothing, if it does not."""
        alignment, reference = self.alignment, self.alignment.reference
        if reference.made_up and origin in reference:
            origins = alignment.origins(alignment.piece([layer.value]))
            for node in reference.region(origin, origins):
                if reason := reference.made_up.get(node):
                    reason = f"the original's {node} {reason}"
                    return Uncheckable(repr(layer.value), reason, layer.rules)
        return None

    def mismatch(self, layer: Layer, origin: str, actual: list[Any] | None) -> Mismatch:
        alignment = self.alignment
        if origin not in alignment.reference and origin not in alignment.original.static:
            return Mismatch(layer)
        return Mismatch(layer, partial(save_region, alignment, layer.value, origin, actual))

    def _hold_lone_change(self, end: str, origin: str) -> None:
        if (pair := lone_change(self.alignment, (end, origin))) is None:
            return
        name, origin = pair
        actual, expected = self.compute([name], [origin])
        layer = self.examiner.examine(
            name, Twin(origin), expected[origin], actual[name], Claim.LONE
        )
        if not layer.difference.within and not layer.difference.fault:
            raise self.doubt(layer, origin) or self.mismatch(layer, origin, actual[name])

    def _changed_inputs(self, node: Node, other: Node, feeds: Values) -> dict[Pair, Layer] | None:
        """Each that is not got as the other node's is, against that. None if they do not pair."""
        alignment, layers = self.alignment, {}
        if (len(node.inputs), len(node.writes)) != (len(other.inputs), len(other.writes)):
            return None
        for ours, theirs in zip(node.inputs, other.inputs, strict=True):
            if alignment.are_same(ours, theirs) or not (ours or theirs):
                continue
            if ours not in feeds or not theirs:
                return None
            expected = alignment.reference.get([theirs])[theirs]
            layers[ours, theirs] = self.examiner.examine(ours, Twin(theirs), expected, feeds[ours])
        return layers

    def _hold_inputs(self, node: Node, other: Node, feeds: Values) -> None:
        """Nothing can make up for another input to an operator of which nothing is known."""
        for (name, origin), layer in (self._changed_inputs(node, other, feeds) or {}).items():
            if not layer.difference.within:
                raise self.doubt(layer, origin) or self.mismatch(layer, origin, feeds[name])

    def _pass_through(self, node: Node, feeds: Values, failure: RunFailure) -> Values:
        """A node that nothing can run gives what the original's does, if it reads the same."""
        reference = self.alignment.reference
        others = list(self.counterparts(node, bodies=True))
        for other in others:
            if self.inputs_agree(node, other, feeds):
                results = reference.get(other.writes)
                if other in reference.made_up:
                    return {a: results[b] for a, b in zip(node.writes, other.writes, strict=True)}
        if len(others) == 1 and failure.cause == Cause.UNSUPPORTED:
            self._hold_inputs(node, others[0], feeds)
        name = node.writes[0]
        rules = self.examiner.rules(self.alignment.piece([name]))
        if failure.cause == Cause.UNSUPPORTED or reference.made_up:
            raise Uncheckable(str(node), f"it has changed, and cannot be run: {failure}", rules)
        fault = bounds.incomparable(f"cannot be computed: {failure}")
        raise self.mismatch(Layer(name, node, rules, fault), name, None)
