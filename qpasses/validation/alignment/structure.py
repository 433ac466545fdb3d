"""What validation reads off the shape of a graph."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir

from qpasses.base.arrays import is_code
from qpasses.graph.elementwise import BROADCASTING, UNARY
from qpasses.graph.layout import RESHAPING
from qpasses.ops import Trait
from qpasses.runtime import tensors
from qpasses.runtime.program import Node, Program, domain_of
from qpasses.runtime.reference import FOURIER
from qpasses.validation.alignment.numbering import operation

if TYPE_CHECKING:
    from qpasses.validation.alignment.pairs import Alignment

Pair: TypeAlias = tuple[str, str]
"""A value of the candidate, and the one in its place in the original."""

MEASURES = ("Shape", "Size")
CLAMPS = ("Clip", "Max", "Min", "Relu")
_ELEMENTWISE = frozenset({
    *UNARY, *BROADCASTING, "Cast", "CastLike", "Clip", "DequantizeLinear", "MaxPool", "PRelu",
    "QLinearAdd", "QLinearLeakyRelu", "QLinearMul", "QLinearSigmoid", "QuantizeLinear", "Resize",
})  # fmt: skip


def sums_products(node: Node) -> bool:
    """Tell whether the node is a product or a Fourier transform, whose terms may cancel."""
    return node.definition.has(Trait.MATMUL | Trait.CONVOLUTION) or node.op in FOURIER


def is_opaque(node: Node) -> bool:
    """Tell whether nothing is known of the operator."""
    return not node.definition.name and not onnx.defs.has(node.op, domain_of(node.proto))


def writes_codes(node: Node) -> bool:
    return node.definition.has(Trait.WRITES_CODES) and (node.op != "QGemm" or bool(node.input(7)))


def quantizes(node: Node) -> bool:
    """Tell whether the node rounds to codes, be they its output or used inside it."""
    return writes_codes(node) or node.definition.has(Trait.QUANTIZES_INPUT) or node.op == "Round"


def ends_quantizer(node: Node, program: Program) -> bool:
    """Tell whether the node writes codes. Spelled out, a quantizer ends in a Cast or a Clip."""
    if node.op != "Clip":
        return writes_codes(node) or (node.op == "Cast" and _is_narrow(node.attribute("to")))
    source = program.producers.get(node.inputs[0])
    if source is not None and source.op == "Add":
        source = program.producers.get(source.inputs[0])
    is_cast = any(reader.op == "Cast" for reader in program.readers.get(node.writes[0], ()))
    return not is_cast and source is not None and source.op == "Round"


def _is_narrow(dtype: int) -> bool:
    return is_code(np.zeros(0, tensors.numpy_type(dtype)))


def is_step(node: Node) -> bool:
    """Tell whether the last bit of a float that the node reads can change its result by more."""
    if node.op == "Cast":
        dtype = ir.DataType(node.attribute("to"))
        return dtype.is_integer() or (dtype.is_floating_point() and dtype.bitwidth <= 8)
    is_smooth = node.op in ("Cos", "Sin")  # Steep at most, which a nudge of the inputs shows.
    return quantizes(node) or (node.definition.has(Trait.DISCONTINUOUS) and not is_smooth)


def requantizes(node: Node, program: Program) -> bool:
    """Tell whether a quantizer only gives back codes that were dequantized by the same scale."""
    source = program.producers.get(node.input(0)) if node.op == "QuantizeLinear" else None
    while source and source.op in (*RESHAPING, "Transpose"):
        source = program.producers.get(source.input(0))
    if not source or source.op != "DequantizeLinear":
        return False
    ours, theirs = (program.array(one.input(1)) for one in (node, source))
    return ours is not None and ours.size == 1 and bool(np.all(ours == theirs))


def mixes(node: Node) -> bool:
    """Tell whether one element of an input can reach many of the result in differing amounts."""
    moves = node.definition.has(Trait.MOVES_DATA) or node.op in MEASURES
    return not moves and node.op not in _ELEMENTWISE


def mixes_after_rounding(nodes: Iterable[Node], program: Program) -> bool:
    """Tell whether a code that flips among these nodes can spread before they end."""
    rounded: set[str] = set()
    for node in (node for node in nodes if node.writes[0] not in program.static):
        follows = not rounded.isdisjoint(node.reads) and node.op not in MEASURES
        if (follows and mixes(node)) or node.definition.has(Trait.QUANTIZES_INPUT):
            return True
        if follows or quantizes(node):
            rounded.update(node.writes)
    return False


def after_steps(program: Program) -> set[str]:
    """Find the values in which a rounding error may have grown, in a quantizer or another step."""
    activations: set[str] = set()
    stepped: set[str] = set()
    for node in (node for node in program.nodes if node.writes[0] not in program.static):
        inner = (part for name in node.bodies for part in program.body(node, name).nested)
        hides_step = any(is_step(n) for part in inner for n in part.nodes if n.op != "Cast")
        follows = not activations.isdisjoint(node.reads) and node.op not in MEASURES
        if (
            quantizes(node)
            or hides_step
            or not stepped.isdisjoint(node.reads)
            or (follows and (is_step(node) or node.definition.has(Trait.DISCONTINUOUS)))
        ):
            stepped.update(node.writes)
        if follows or node.is_layer or node.bodies or "Norm" in node.op:
            activations.update(node.writes)
    return stepped


def operand_pairs(alignment: Alignment, ours: str, theirs: str) -> list[Pair] | None:
    """List the operands that are not known to be equal; None unless one operation gives both."""
    candidate, original = alignment.sides.candidate, alignment.sides.original
    node, other = candidate.producers.get(ours), original.producers.get(theirs)
    if node is None or other is None or node.bodies or ours in alignment.matches:
        return None
    if operation(node, candidate) != operation(other, original):
        return None
    if node.writes.index(ours) != other.writes.index(theirs):
        return None
    positions = range(max(len(node.inputs), len(other.inputs)))
    pairs = dict.fromkeys((node.input(at), other.input(at)) for at in positions)
    return [pair for pair in pairs if any(pair) and not alignment.are_same(*pair)]


def lone_change(alignment: Alignment, ours: str, theirs: str) -> Pair | None:
    """Find the one place where a piece differs from the original, if there is just one.

    A rewrite that alters a value must make up for that further on: a bias that leaves an Add enters
    a Conv. Where all that follows is as it was, the altered value has to agree by itself, though an
    ArgMax, a Relu or the choice of rows from a table would hide its error.
    """
    candidate, original = alignment.sides.candidate, alignment.sides.original
    pair = ours, theirs
    while (operands := operand_pairs(alignment, *pair)) and len(operands) == 1 and all(operands[0]):
        is_constant = operands[0][0] in candidate.static and operands[0][1] in original.static
        if candidate.producers[pair[0]].op in MEASURES:
            return None
        if is_constant and not _are_tables(alignment, *operands[0]):
            break
        pair = operands[0]
    if pair == (ours, theirs):
        return None
    node, other = candidate.producers.get(pair[0]), original.producers.get(pair[1])
    if pair[0] in candidate.static and pair[1] in original.static:
        return pair
    if other is None or _may_be_idle(other):
        return None
    data = original.leaves([other])
    if _same_values(alignment, [pair[0]], data):
        # Softmax cancels a bias, but in a quantized model the rounding that is left of it grows.
        return pair if other.op == "Add" and after_steps(original) else None
    is_swap = node and pair[0] not in alignment.matches and not _may_be_idle(node)
    return (
        pair
        if node and is_swap and _same_values(alignment, candidate.leaves([node]), data)
        else None
    )


def _may_be_idle(node: Node) -> bool:
    """What follows may well undo a clamp, a cast or another shape, whatever is done to them."""
    return node.op in ("Cast", "Clip", "Max", "Min") or node.definition.has(Trait.MOVES_DATA)


def _same_values(alignment: Alignment, ours: Sequence[str], theirs: Sequence[str]) -> bool:
    return len(ours) == len(theirs) > 0 and all(map(alignment.are_same, ours, theirs))


def _are_tables(alignment: Alignment, ours: str, theirs: str) -> bool:
    """Tell whether two constants are weights of one type and shape, or are made from such."""
    sides = (ours, alignment.sides.candidate), (theirs, alignment.sides.original)
    first, second = (program.constants.get(name) for name, program in sides)
    if first is None or second is None:
        return bool(operand_pairs(alignment, ours, theirs))
    return len(first.dims) > 1 and (first.data_type, first.dims) == (second.data_type, second.dims)
