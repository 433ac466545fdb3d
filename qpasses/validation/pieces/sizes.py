"""The sizes at which a piece changes its behaviour: past its windows, and about its strides."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from qpasses.graph.elementwise import COMPARISONS
from qpasses.runtime.messages import Sample
from qpasses.runtime.program import Node, Program, once_per_node
from qpasses.runtime.session import FEW_WEIGHTS
from qpasses.samples.generator import Generator
from qpasses.samples.roles import marks_of, static_shape
from qpasses.samples.stream import Baseline
from qpasses.samples.work import Work
from qpasses.validation.alignment.pairs import Alignment, Piece
from qpasses.validation.alignment.structure import MEASURES
from qpasses.validation.pieces.kinds import both_sides, integers_of, surroundings, within

LONGEST = 4200
"""Past a window or a table of 4,096 positions."""
_LONGEST_UNCAPPED = 2048
"""In a model whose memory is not capped, since attention takes the square of this."""
_MAX_STEPS = 12
"""From a size to the position or mask that is made of it."""
_SHORTEST, _MARGIN = 4, 3
"""The plain samples are longer than the first. The second allows for a size that is off by one."""
_MAX_REMAINDERS, _MAX_SQUARE = 8, 320
"""A larger stride is tried at its ends alone, and a larger image would take too long."""
_MAX_GROUP_SHARE = 4
"""A group's values are in memory together."""

_WINDOWS = frozenset({"Clip", "Max", "Min", "Mod", "Trilu", *COMPARISONS})
"""These compare a size or a position with their constants."""
_STATES_SHAPES = frozenset({"ConstantOfShape", "Expand", "Reshape"})
"""Their constants are sizes that a tensor has, and not ones that it may reach."""


class Boundary(NamedTuple):
    """An unusual sample, and the pieces to run on it."""

    sample: Sample
    pieces: Sequence[Piece]
    reach: int
    """The position of the last node of the original that those need."""


def boundary_groups(
    kinds: Sequence[Piece], alignment: Alignment, baseline: Baseline, generator: Generator
) -> list[list[Boundary]]:
    """Give the boundaries that are worth their time, in groups that share their sessions."""
    work = baseline.work
    assert work is not None
    places = {name: node.position for name, node in alignment.sides.original.producers.items()}
    places |= {name: places.get(source, -1) for name, source in alignment.sources.items()}
    reach = {piece: places.get(piece.match.name, -1) for piece in kinds}
    edges = ((sample, kinds) for sample in baseline.untried_edges)
    tries = [(sample, kinds) for sample in baseline.untried]
    for sample, pieces in chain(edges, _samples_for(kinds, alignment, generator, work)):
        tries.append((sample, [p for p in pieces if work.share(sample, reach[p]) <= 1]))
    found = (Boundary(sample, own, max(reach[p] for p in own)) for sample, own in tries if own)
    groups: list[list[Boundary]] = []
    for boundary in sorted(found, key=lambda boundary: -boundary.reach):
        for group in groups:
            shares = [work.share(member.sample, group[0].reach) for member in (*group, boundary)]
            if max(shares) <= 1 and sum(shares) <= _MAX_GROUP_SHARE:
                group.append(boundary)
                break
        else:
            groups.append([boundary])
    return groups


def _samples_for(
    pieces: Sequence[Piece], alignment: Alignment, generator: Generator, work: Work
) -> Iterator[tuple[Sample, Sequence[Piece]]]:
    """Give samples at the boundaries of these pieces, each with the pieces to run on it."""
    original, like = alignment.sides.original, work.sample
    strides = _strides_before(original)
    most = LONGEST if original.weights < FEW_WEIGHTS else _LONGEST_UNCAPPED
    long, square = defaultdict(list), defaultdict(list)
    for piece in pieces:
        lengths = sorted({n + _MARGIN for n in _lengths(piece, alignment) if n >= _SHORTEST})
        for length in [length for length in lengths if length <= most][-3:]:
            long[length].append(piece)
        origins = (alignment.matches[name].name for name in piece.inputs)
        before = max(strides.get(name, 1) for name in origins)
        for size in _remainders(piece, alignment, before, generator.largest_open(like)):
            square[size].append(piece)
    for length, own in long.items():
        yield from ((sample, own) for sample in generator.long(like, length))
    for size, own in square.items():
        yield from ((sample, own) for sample in generator.square(like, size))


def _lengths(piece: Piece, alignment: Alignment) -> set[int]:
    """Collect what a size is compared with nearby, and the counts that only one side has."""
    found: set[int] = set()
    for node, program in surroundings(piece, alignment):
        found.update(stated.i for stated in node.proto.attribute if "window" in stated.name)
        if node.op in _WINDOWS and _counts(node, program):
            numbers = [*marks_of(node, program), *integers_of(node, program)]
            found.update(math.ceil(abs(number)) for number in numbers if math.isfinite(number))
    sides = alignment.sides
    ours, theirs = (
        set(_counted(within(nodes, program)))
        for nodes, program in (
            (piece.nodes, sides.candidate),
            (alignment.region(piece), sides.original),
        )
    )
    return found | (ours ^ theirs)


@once_per_node
def _counts(node: Node, program: Program) -> bool:
    """Tell whether the node works on integers, or on floats that come from sizes alone."""
    if any(integers_of(node, program)):
        return True
    return _from_sizes(node.writes[0], program, _MAX_STEPS)


def _from_sizes(name: str, program: Program, steps: int) -> bool:
    node = program.producers.get(name)
    if node is None or not steps or node.is_layer:
        return False
    reads = (read for read in node.reads if read not in program.static)
    return _is_size(node) or all(_from_sizes(read, program, steps - 1) for read in reads)


def _is_size(node: Node) -> bool:
    return node.op in (*MEASURES, "CumSum", "Range")


def _counted(nodes: Iterable[tuple[Node, Program]]) -> Iterator[int]:
    for node, program in nodes:
        readers = program.readers.get(node.writes[0], ())
        if node.op == "Slice" and node.input(0) in program.static:  # A table of positions.
            yield from (size - _MARGIN for size in (static_shape(node.input(0), program) or ())[:2])
        if _STATES_SHAPES.isdisjoint(n.op for n in (node, *readers)) and not node.is_layer:
            yield from map(abs, integers_of(node, program))


def _remainders(piece: Piece, alignment: Alignment, before: int, plain: int) -> set[int]:
    """Give input sizes that leave each remainder of the piece's strides, after those `before`."""
    moduli = {_modulus(*pair) for pair in both_sides(piece, alignment)} - {1}
    if not moduli:
        return set()
    modulus = math.lcm(*moduli)
    period = before * modulus
    start = period * max(math.ceil(plain / period), 2 if period <= _MAX_SQUARE // 4 else 1)
    steps = range(modulus) if modulus <= _MAX_REMAINDERS else (0, 1, modulus - 1)
    sizes = {start + before * step for step in steps} | {start - 1}
    return sizes if start <= max(_MAX_SQUARE, plain) else set()


def _modulus(node: Node, program: Program) -> int:
    """Give the number that the node divides a size by; 1 if there is none."""
    numbers = [*node.attribute("strides", ()), node.attribute("num_outputs", 1)]
    if node.op in ("Div", "Mod"):
        numbers += integers_of(node, program)
    elif node.op == "Slice" and (steps := program.array(node.input(4))) is not None:
        numbers += steps.ravel().tolist()
    elif node.op == "Resize" and (scales := program.array(node.input(2))) is not None:
        numbers += (round(1 / scale) for scale in scales.ravel().tolist() if 0 < scale < 1)
    return int(max(map(abs, numbers))) or 1


def _strides_before(program: Program) -> dict[str, int]:
    """Give for each value how many times smaller than the input its strides have made it."""
    found: dict[str, int] = {}
    for node in program.nodes:
        own = 1 if node.op == "ConvTranspose" else max(node.attribute("strides") or [1])
        found |= dict.fromkeys(
            node.writes, own * max((found.get(n, 1) for n in node.reads), default=1)
        )
    return found
