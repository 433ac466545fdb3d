"""Give each packed value of the candidate a value of the original to be compared with.

The original gets the candidate's nodes that choose the rows, and a Gather of those rows for each
such value. A wrong choice cannot pass: whatever reads across rows is compared with the original's
result, which has seen them all.
"""

from __future__ import annotations

from collections.abc import Collection
from copy import deepcopy
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper, numpy_helper

from qpasses.runtime import tensors
from qpasses.runtime.program import Node, Program
from qpasses.validation.alignment.match import Match
from qpasses.validation.alignment.pairs import Alignment
from qpasses.validation.alignment.structure import MEASURES
from qpasses.validation.alignment.trace import Trace


def with_gathered_rows(alignment: Alignment) -> Alignment:
    """Turn every match of some rows of a value into a match of a whole one."""
    sides = alignment.sides
    found = [*alignment.matches.values(), *alignment.suspects.values()]
    if not (packed := dict.fromkeys(match for match in found if match.rows)):
        return alignment
    grafted = _Grafted(alignment)
    plain = {match: grafted.gathered(match) for match in packed}
    original = Program.of(grafted.model, sides.original.folder, sides.original.owner)
    executor = replace(sides.trace.executor, program=original.freezing(sides.original.frozen))
    alignment.sides = replace(sides, trace=Trace(executor, sides.trace.feeds))
    alignment.sources = {new.name: old.name for old, new in plain.items()}
    alignment.pieces = [replace(p, match=plain.get(p.match, p.match)) for p in alignment.pieces]
    for matches in (alignment.matches, alignment.suspects):
        matches |= {name: plain[match] for name, match in matches.items() if match.rows}
    # Noise goes in at matched values, and the sources are as good as those.
    alignment.matches |= {f"{name} (padded)": Match(name) for name in alignment.sources.values()}
    return alignment


def can_graft(alignment: Alignment) -> bool:
    """Tell whether the candidate's nodes would mean the same in the original."""
    original, candidate = alignment.sides.original, alignment.sides.candidate
    return original.outer is None and original.opsets.get("") == candidate.opsets.get("")


def row_indices(program: Program) -> dict[str, str]:
    """Give each value that follows a Gather of the rows that a NonZero lists, with that list."""
    found: dict[str, str] = {}
    for node in program.nodes if "NonZero" in program.operators else ():
        index = program.producers.get(node.input(1)) if node.op == "Gather" else None
        source = program.producers.get(index.input(0)) if index and index.op == "Squeeze" else None
        earlier = (found[name] for name in node.reads if name in found)
        if name := node.input(1) if source and source.op == "NonZero" else next(earlier, None):
            found |= dict.fromkeys(node.writes, name)
    return found


def choosing_rows(program: Program, indices: Collection[str]) -> set[Node]:
    """Collect the nodes that work out the indices. On a plain mask they resemble many others."""
    sizes = {name for node in program.nodes if node.op in MEASURES for name in node.writes}
    return {node for node in program.ancestry(indices, sizes.__contains__) if not node.proto.domain}


class _Grafted:
    """A copy of the original, to which nodes are added."""

    def __init__(self, alignment: Alignment) -> None:
        self._alignment, self.model = alignment, deepcopy(alignment.sides.original.model)
        self._added: set[str] = set()

    def gathered(self, match: Match) -> Match:
        assert match.rows
        index, shape = self._index(match.rows.index), match.rows.shape
        name = f"{match.name} (packed as {list(shape)} by {match.rows.index})"
        if name not in self._added:
            flat = self._reshaped(match.name, (-1, match.rows.width), f"{name} flat")
            self._add(helper.make_node("Gather", [flat, index], [f"{name} rows"]))
            self.model.graph.output.add(name=self._reshaped(f"{name} rows", shape, name))
        return replace(match, name=name, rows=None)

    def _reshaped(self, source: str, shape: tuple[int, ...], name: str) -> str:
        self._constant(f"{name} shape", numpy_helper.from_array(np.array(shape, np.int64)))
        self._add(helper.make_node("Reshape", [source, f"{name} shape"], [name]))
        return name

    def _index(self, name: str) -> str:
        """Copy the nodes that compute a value of the candidate from whole, matched ones."""
        candidate, matches = self._alignment.sides.candidate, self._alignment.matches
        known = {name: match.name for name, match in matches.items() if match.is_plain}

        def renamed(value: str) -> str:
            return known.get(value) or (value and f"{value} (candidate)")

        if renamed(name) in self._added or name in known:
            return renamed(name)
        for node in candidate.ancestry([name], known.__contains__):
            for constant in filter(candidate.constants.__contains__, node.reads):
                tensor = tensors.inline(candidate.constants[constant], candidate.folder)
                self._constant(renamed(constant), tensor)
            copy = helper.make_node(
                node.op,
                [*map(renamed, node.inputs)],
                [value and f"{value} (candidate)" for value in node.proto.output],
                domain=node.proto.domain,
            )
            copy.attribute.extend(node.proto.attribute)
            self._add(copy)
        return renamed(name)

    def _constant(self, name: str, tensor: onnx.TensorProto) -> None:
        self._add(helper.make_node("Constant", [], [name], value=tensor))

    def _add(self, node: onnx.NodeProto) -> None:
        if self._added.isdisjoint(node.output):
            self._added.update(filter(None, node.output))
            self.model.graph.node.append(node)
