"""The alignment of a graph with itself, when one side runs on another runtime."""

from __future__ import annotations

from bisect import bisect
from itertools import accumulate

from qpasses.ops import Trait
from qpasses.samples.work import Work
from qpasses.validation.alignment.match import Match
from qpasses.validation.alignment.numbering import operation
from qpasses.validation.alignment.pairs import Alignment, Piece, Sides
from qpasses.validation.alignment.structure import ends_quantizer
from qpasses.validation.numerics import Numerics

_HIDDEN_STEPS = Trait.QUANTIZES_INPUT | Trait.DISCONTINUOUS


def one_of_each_layer(work: Work, most: int, sides: Sides) -> Alignment:
    """Cut after every layer, and keep the first of the pieces with like operators and shapes.

    Of those the lightest are kept, as far as `most` multiplications go.
    """
    program, alignment = sides.candidate, cut_at_steps(sides, at_layers=True)

    def kind(piece: Piece) -> object:
        reads = (name for node in piece.nodes for name in node.reads)
        weights = (program.constants[name].dims for name in reads if name in program.constants)
        return *(operation(node, program) for node in piece.nodes), *map(tuple, weights)

    def cost(piece: Piece) -> int:
        return sum(work.each[node.position] for node in piece.nodes)

    kinds = sorted({kind(piece): piece for piece in reversed(alignment.pieces)}.values(), key=cost)
    alignment.pieces[:] = kinds[: bisect(list(accumulate(map(cost, kinds))), most)]
    return alignment


def cut_at_steps(sides: Sides, at_layers: bool = False) -> Alignment:
    """Make pieces that are as long as rounding allows, so that the runtime's fusions show."""
    program, alignment = sides.candidate, Alignment(sides, lambda _: (Numerics.ONE_STEP, ()))
    at_layers |= bool(program.halves)  # Runtimes round to float16 at other places, which adds up.
    for node in (node for node in program.nodes if node.writes[0] not in program.static):
        for name in node.writes:
            readers = program.readers.get(name, [])
            # Where a quantizer is out of sight, its float input and its float result serve.
            amplifies = any(n.bodies or n.definition.has(_HIDDEN_STEPS) for n in (node, *readers))
            # Exp turns the absolute error of a long sum into a relative one.
            amplifies |= any(reader.op == "Exp" for reader in readers)
            if amplifies or (at_layers and node.is_layer) or ends_quantizer(node, program):
                alignment.pieces.append(alignment.piece(name, Match(name)))
                alignment.assume(name, Match(name))
            elif node.definition.has(Trait.RANDOM):
                alignment.assume(name, Match(name))
    rest = (name for name in program.outputs if name not in alignment.matches)
    alignment.pieces += (alignment.piece(name, Match(name)) for name in rest)
    return alignment
