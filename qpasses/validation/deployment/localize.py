"""Shrink a runtime's fault to the smallest region that shows it."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from typing import TypeAlias

from qpasses.base import progress
from qpasses.base.errors import UnverifiedError
from qpasses.model.stored import StoredModel
from qpasses.runtime.messages import RunFailure, Sample
from qpasses.runtime.program import Node
from qpasses.validation.deployment.probe import Fault, Kind, Probe
from qpasses.validation.deployment.regions import Cutter, Region

Check: TypeAlias = Callable[[StoredModel, Sample], Fault | None]

_WINDOW = 24
"""Nodes in a row that hold any one fusion, but too few quantizers for flipped codes to grow."""
_ALIKE = 0.6


@dataclass(frozen=True)
class Culprit:
    region: Region
    fault: Fault
    check: Check
    """Gives the fault of the region, or of another form of it."""

    @property
    def node(self) -> Node:
        """The one that completes the fault."""
        return self.region.nodes[-1]

    def __str__(self) -> str:
        before = ", ".join(node.op for node in self.region.nodes[-6:-1])
        return f"{self.node}{f', after {before},' if before else ''} {self.fault.reason}"


def localize(cutter: Cutter, model: StoredModel, fault: Fault, probe: Probe) -> Culprit | None:
    """Find a small region with a fault of this kind. None if no part shows one."""
    progress.doing(f"finding where {probe.runtime.name} fails")
    if fault.kind == Kind.MISPLACED:
        return _misplaced(cutter, model, fault, probe)
    gross = _Search(cutter, probe.gross_fault, fault.kind)
    if fault.kind == Kind.REFUSED:
        return gross.shrunk(gross.shortest_start(cutter.nodes))
    near = [node for node in cutter.program.ancestry(fault.values) if node in gross.cuttable]
    subtle = _Search(cutter, probe.piece_fault, fault.kind)
    for search in (gross, subtle) if near else ():
        # The nearest nodes go first: one further up may be ill-conditioned, and only look wrong.
        if search.culprit(nodes := search.shortest_end(near[-_WINDOW:])):
            return search.shrunk(search.shortest_start(nodes))
    for nodes in [*_windows(cutter.nodes), cutter.nodes]:
        if gross.culprit(nodes):
            return gross.shrunk(gross.shortest_start(nodes))
    return None


def _misplaced(cutter: Cutter, model: StoredModel, fault: Fault, probe: Probe) -> Culprit:
    """Placement depends on a node's surroundings, so the region is the whole model."""

    def check(changed: StoredModel, sample: Sample) -> Fault | None:
        found = probe.placement_fault(changed, sample)
        is_better = found is None or 0 < len(found.values) < len(fault.values)
        return None if is_better else found

    node = cutter.program.producers[fault.values[0]]
    return Culprit(Region(model, fault.sample, [node]), fault, check)


def _windows(nodes: Sequence[Node]) -> Iterator[Sequence[Node]]:
    for start in range(0, len(nodes) - _WINDOW // 2, _WINDOW // 2):
        yield nodes[start : start + _WINDOW]


class _Search:
    def __init__(self, cutter: Cutter, check: Check, kind: Kind) -> None:
        self._cutter, self._check, self._kind = cutter, check, kind
        self.cuttable = set(cutter.nodes)
        self._culprits: dict[tuple[Node, ...], Culprit | None] = {}

    def culprit(self, nodes: Sequence[Node]) -> Culprit | None:
        if (key := tuple(nodes)) not in self._culprits:
            self._culprits[key] = self._run(nodes) if nodes else None
        return self._culprits[key]

    def shortest_start(self, nodes: Sequence[Node]) -> Sequence[Node]:
        return nodes[: _least(len(nodes), lambda count: bool(self.culprit(nodes[:count])))]

    def shortest_end(self, nodes: Sequence[Node]) -> Sequence[Node]:
        return nodes[-_least(len(nodes), lambda count: bool(self.culprit(nodes[-count:]))) :]

    def shrunk(self, nodes: Sequence[Node]) -> Culprit | None:
        """Keep the last node, and drop as many of those before it as the fault allows."""
        if (first := self.culprit(nodes)) is None:
            return None

        def fails(part: Sequence[Node]) -> bool:
            found = self.culprit(part)
            return found is not None and _is_alike(found.fault, first.fault)

        needed = set(self._cutter.program.ancestry(nodes[-1].writes))
        if fails(ancestors := [node for node in nodes if node in needed]):
            nodes = ancestors
        nodes = nodes[-_least(len(nodes), lambda count: fails(nodes[-count:])) :]
        for dropped in nodes[:-1] if len(nodes) <= _WINDOW else ():
            if fails(rest := [node for node in nodes if node is not dropped]):
                nodes = rest
        return self.culprit(nodes)

    def _run(self, nodes: Sequence[Node]) -> Culprit | None:
        try:
            region = self._cutter.cut(nodes)
            fault = self._check(region.model, region.sample)
        except (RunFailure, UnverifiedError):
            return None  # onnxruntime gives nothing to compare with.
        if fault is None or fault.kind != self._kind:
            return None
        return Culprit(region, replace(fault, values=(), mismatch=None), self._check)


def _least(most: int, holds: Callable[[int], bool]) -> int:
    """Give the least count for which it holds, or `most`. Small counts, being cheap, go first."""
    high = 1
    while high < most and not holds(high):
        high *= 2
    low, high = high // 2 + 1, min(high, most)
    return low + bisect_left(range(low, high), True, key=holds)


def _is_alike(fault: Fault, other: Fault) -> bool:
    """Tell a refusal from another that only the cut has caused."""
    words, others = [re.findall(r"[A-Za-z]+", found.reason) for found in (fault, other)]
    return fault.kind != Kind.REFUSED or SequenceMatcher(None, words, others).ratio() >= _ALIKE
