"""Lengths past the windows, tables and thresholds that changed pieces mention."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

from qpasses.execution.program import Node, Program
from qpasses.graph.elementwise import COMPARISONS
from qpasses.samples.roles import static_shape
from qpasses.validation.plan import Piece, Plan

_WINDOWS = frozenset({"Trilu", "Mod", "Clip", "Max", "Min", *COMPARISONS})
_POSITION_ARITHMETIC = frozenset({"Add", "Sub", "Slice", "Pad", "Range"})
_SHORTEST, _MARGIN = 4, 3
_LONGEST = 4200
_MAX_WORK = 2**34
"""Of weights times length, on the way to a piece: about a second."""
_MAX_SCORES = 2**22
"""Of the length squared, in a model too large for its tensors to be capped."""
_FEW_WEIGHTS = 2**18


def lengths_to_try(plan: Plan) -> dict[int, list[Piece]]:
    """Give by length the pieces to run: the first of each kind, so that later layers need not."""
    sides, seen = plan.sides, set[Hashable]()
    affordable = _affordable(sides.original)
    found: dict[int, list[Piece]] = defaultdict(list)
    for piece in (piece for piece in plan.pieces if piece.inputs):
        region = plan.region(piece)
        both = (piece.nodes, sides.candidate), (region, sides.original)
        ours, theirs = (set(_mentions(*side, _POSITION_ARITHMETIC)) for side in both)
        windows = {length for side in both for length in _mentions(*side, _WINDOWS)}
        lengths = frozenset(
            n for n in windows | (ours ^ theirs) if _SHORTEST + _MARGIN <= n <= _LONGEST
        )
        kind = lengths, tuple(node.op for node in (*piece.nodes, *region))
        if lengths and kind not in seen:
            seen.add(kind)
            most = affordable.get(sides.original.producers.get(piece.match.name), _LONGEST)
            for length in sorted(n for n in lengths if n <= most)[-2:]:
                found[length].append(piece)
    return found


def _mentions(nodes: Iterable[Node], program: Program, operators: frozenset[str]) -> Iterator[int]:
    for node in nodes:
        if operators is _WINDOWS:
            yield from (one.i + _MARGIN for one in node.proto.attribute if "window" in one.name)
        elif node.op == "Slice" and node.input(0) in program.static:  # A table of positions.
            yield from (static_shape(node.input(0), program) or ())[:2]
        for name in node.inputs if node.op in operators else ():
            tensor = program.constants.get(name)
            array = program.array(name) if tensor and math.prod(tensor.dims) <= 2 else None
            if array is not None and array.dtype.kind == "i" and array.itemsize >= 4:
                yield from (abs(number) + _MARGIN for number in array.ravel().tolist())


def _affordable(program: Program) -> dict[Node | None, float]:
    """Give for each node the greatest length at which the model may be run that far."""
    longest = math.inf if program.weights < _FEW_WEIGHTS else math.sqrt(_MAX_SCORES)
    weights, found = 1, dict[Node | None, float]()
    for node in program.nodes:
        stored = (program.constants[name] for name in node.reads if name in program.constants)
        weights += 0 if node.definition.tables else sum(math.prod(one.dims) for one in stored)
        found[node] = min(longest, _MAX_WORK / weights)
    return found
