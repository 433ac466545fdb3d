"""Regions: the 8-bit tensors that must change between int8 and uint8 together, or not at all."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import attribute, input_at, operand, operator
from qpasses.graph.quantization import DEQUANTIZE, QUANTIZE
from qpasses.ops import MICROSOFT
from qpasses.rewrite import Const

_COPIED_ELEMENTS = 256
"""A constant this small is copied for each region that reads it; a larger one joins them."""


class Tie(NamedTuple):
    """Inputs of an operator that have one type, and whose common offset does not matter."""

    codes: Sequence[int]
    zero_points: Sequence[int] = ()
    """Inputs that count as 0 when absent."""
    results: bool = True
    """Whether the operator's 8-bit outputs belong too."""


def _each(operators: str, *ties: Tie, domain: str = "") -> dict[str, tuple[Tie, ...]]:
    return {f"{domain}.{name}".lstrip("."): ties for name in operators.split()}


# QLinearAdd, QLinearMul and the QLinear pools are missing on purpose: they add the zero point
# before they round, so an offset can move their result by a code.
_TIES = {
    **dict.fromkeys(QUANTIZE, (Tie([], [2]),)),
    **dict.fromkeys(DEQUANTIZE, (Tie([0], [2]),)),
    **_each("Expand Flatten Gather GatherElements GatherND Identity MaxPool Reshape", Tie([0])),
    **_each("Slice Split Squeeze Tile Transpose Unsqueeze ArgMax ArgMin Shape Size", Tie([0])),
    **_each("Clip", Tie([0, 1, 2])),
    **_each("Pad", Tie([0], [2])),
    **_each("ConvInteger MatMulInteger", Tie([0], [2]), Tie([1], [3])),
    **_each("QLinearConv QLinearMatMul", Tie([0], [2, 7]), Tie([3], [5], results=False)),
    **_each("MatMulIntegerToFloat", Tie([0], [4]), Tie([1], [5]), domain=MICROSOFT),
    **_each("QAttention", Tie([0], [6]), Tie([1], [7]), domain=MICROSOFT),
    **_each("DynamicQuantizeMatMul", Tie([1], [3]), domain=MICROSOFT),
    **_each("QLinearLeakyRelu QLinearSigmoid", Tie([0], [2, 4]), domain=MICROSOFT),
}


def ties(node: Node) -> tuple[Tie, ...]:
    """Empty for an operator whose result would change with the offset of its operands."""
    name, count = operator(node), len(node.inputs)
    if name == "Concat":
        return (Tie(range(count)),)
    if name == "Resize":
        return (Tie([0]),) if picks_nearest(node) else ()
    if name == f"{MICROSOFT}.QLinearConcat":
        return (Tie(range(2, count, 3), range(1, count, 3)),)
    if name == f"{MICROSOFT}.QGemm":
        return Tie([0], [2, 8] if input_at(node, 7) else [2]), Tie([3], [5], results=False)
    return _TIES.get(name, ())


def picks_nearest(resize: Node) -> bool:
    """Whether every element of a Resize's result is an element of its input."""
    extrapolates = attribute(resize, "coordinate_transformation_mode") == "tf_crop_and_resize"
    return attribute(resize, "mode") == "nearest" and not extrapolates


@dataclass(eq=False)
class Region:
    dtype: DataType
    ties: dict[Node, list[Tie]] = field(default_factory=dict)
    values: set[Value] = field(default_factory=set)
    border: set[Value] = field(default_factory=set)
    """The values that something outside sees too: the model's interface, or another operator."""

    def nodes(self, *operators: str) -> list[Node]:
        return [node for node in self.ties if operator(node) in operators]

    def zero_points(self) -> Iterator[Value | None]:
        for node, own in self.ties.items():
            yield from (input_at(node, position) for tie in own for position in tie.zero_points)

    def sources(self) -> Iterator[Value]:
        """What its quantizers read, and the codes that none of its own nodes computes."""
        yield from (operand(node) for node in self.nodes(*QUANTIZE))
        yield from (value for value in self.values if value.producer() not in self.ties)


def regions(nodes: Iterable[Node], dtype: DataType) -> Iterator[Region]:
    """The regions of this type among the nodes. Each may be rewritten before the next is found."""
    seen: set[tuple[Node, int]] = set()
    for node in nodes:
        for index, tie in enumerate(ties(node) if node.graph is not None else ()):
            if (node, index) not in seen and _type_of(node, tie) == dtype:
                region = _grow(node, tie, dtype)
                for member, own in region.ties.items():
                    seen.update((member, ties(member).index(own_tie)) for own_tie in own)
                yield region


def region_at(node: Node, position: int) -> Region | None:
    """The region of one input of a node, if that input holds codes."""
    tie = next((tie for tie in ties(node) if position in tie.codes), None)
    dtype = _type_of(node, tie) if tie else None
    return _grow(node, tie, dtype) if tie and dtype else None


def _type_of(node: Node, tie: Tie) -> DataType | None:
    codes = input_at(node, tie.codes[0]) if tie.codes else node.outputs[0]
    return codes.dtype if codes is not None else None


def _grow(seed: Node, first: Tie, dtype: DataType) -> Region:
    region = Region(dtype)
    pending = [(seed, first)]
    while pending:
        node, tie = pending.pop()
        if tie in region.ties.setdefault(node, []):
            continue
        region.ties[node].append(tie)
        for value in _members(node, tie, dtype):
            if value not in region.values:
                region.values.add(value)
                around = list(_neighbours(value))
                inside = [(node, its) for node, its in around if its and node.graph is seed.graph]
                pending += inside
                if len(inside) < len(around) or value.is_graph_input() or value.is_graph_output():
                    region.border.add(value)
    return region


def _members(node: Node, tie: Tie, dtype: DataType) -> Iterator[Value]:
    for position in (*tie.codes, *tie.zero_points):
        value = input_at(node, position)
        constant = Const.of(value)
        copied = constant and (position in tie.zero_points or constant.size <= _COPIED_ELEMENTS)
        if value is not None and not copied:
            yield value
    if tie.results:
        yield from (value for value in node.outputs if value.dtype in (dtype, None))


def _neighbours(value: Value) -> Iterator[tuple[Node, Tie | None]]:
    """The nodes that write or read the value, each with the tie that it does so through."""
    if (source := value.producer()) is not None:
        yield source, next((tie for tie in ties(source) if tie.results), None)
    for user, position in value.uses():
        through = (tie for tie in ties(user) if position in (*tie.codes, *tie.zero_points))
        yield user, next(through, None)
