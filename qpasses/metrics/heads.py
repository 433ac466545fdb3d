"""Read from a graph what its outputs hold: walk back from each to the last layers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from enum import Enum, auto
from math import prod
from typing import NamedTuple

import numpy as np

from qpasses.base.arrays import Array, is_float
from qpasses.ops import Trait
from qpasses.runtime.program import Node, Program, domain_of

_DEEPEST = 48
"""Nodes between an output and its last layer. A detector's decoding has about twenty."""
_JOINS = frozenset({"Concat", "SequenceConstruct"})
_RESHAPES = frozenset({"Flatten", "Reshape", "Squeeze", "Unsqueeze"})
_KEEPS_KIND = frozenset({
    "Add", "AveragePool", "Cast", "CastLike", "DequantizeLinear", "Dropout", "GlobalAveragePool",
    "LogSoftmax", "MaxPool", "Neg", "QuantizeLinear", "ReduceMax", "ReduceMean", "Resize", "Sub",
    "Upsample", "Where", "ZipMap",
})  # fmt: skip
_DECISIONS = frozenset({
    "ArgMax", "ArgMin", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "NonZero", "Sign",
    "TopK",
})  # fmt: skip
_MOST_FILLS = 4
"""Distinct numbers of one constant."""


class Kind(Enum):
    LINEAR = auto()
    """What a layer gives: logits, or quantities in any units."""
    SCALED = auto()
    """The same, times a constant for each channel."""
    LOGITS = auto()
    """What a layer gives, where a name says that it scores classes."""
    SIGMOID = auto()
    SOFTMAX = auto()
    FEATURES = auto()
    """Normalized or activated, as embeddings and hidden states are."""


class Segment(NamedTuple):
    """A stretch of one axis of an output that has one origin."""

    size: int
    kind: Kind
    is_channels: bool = False
    """The axis runs over the last layer's channels, and not over positions."""
    width: int = 0
    """How many channels that layer has, if known."""


class Heads:
    """The nodes between a program's last layers and its outputs."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self.learned: set[str] = set()
        """The values that a layer has a say in."""
        for node in program.nodes:
            passes_on = node.op not in ("Shape", "Size") and self.learned.intersection(node.reads)
            if passes_on or (self._is_last(node) and node.writes[0] not in program.static):
                self.learned.update(node.writes)

    def values(self, name: str) -> list[str]:
        """Name the output and the values on the way to it, the nearest first."""
        found, latest = {name: None}, [name]
        for _ in range(_DEEPEST):
            latest = [source for value in latest for source in self._followed(value)]
            latest = [source for source in dict.fromkeys(latest) if source not in found]
            found |= dict.fromkeys(latest)
        return list(found)

    def segments(self, name: str, axis: int | None, seen: Mapping[str, Array]) -> list[Segment]:
        """Cut an axis by origin. `seen` has the `values` for one sample, as arrays."""
        shape, node = seen[name].shape, self._program.producers.get(name)
        size, sources = 0 if axis is None else shape[axis], self._followed(name)
        if node is not None and node.is_layer and shape:
            own = 1 if node.definition.has(Trait.CONVOLUTION) else len(shape) - 1
            return [Segment(size, Kind.LINEAR, axis == own, shape[own])]
        if node is None or not sources or not all(source in seen for source in sources):
            return [Segment(size, Kind.FEATURES)]
        if node.op == "SequenceConstruct":
            kinds = (self.segments(source, None, seen)[0].kind for source in sources)
            return [Segment(seen[s].size, kind) for s, kind in zip(sources, kinds, strict=True)]
        if node.op == "Concat" and axis == node.attribute("axis") % len(shape):
            return [part for source in sources for part in self.segments(source, axis, seen)]
        source = max(sources, key=self._position)
        found = self.segments(source, _axis_before(node, axis, shape, seen[source].shape), seen)
        if sum(part.size for part in found) != size:
            found = [found[0]._replace(size=size)]
        return [self._after(node, part, axis, len(shape)) for part in found]

    def fills(self, name: str) -> list[float]:
        """List the constants that take the place of masked elements; zero if they are not known."""
        found: list[float] = []
        for node in filter(None, map(self._program.producers.get, self.values(name))):
            others = [value for value in node.inputs[-2:] if value not in self.learned]
            for constant in map(self._constant, others if node.op in ("Mul", "Where") else ()):
                if constant is None or (node.op == "Mul" and not constant.all()):
                    found.append(0.0)
                elif node.op == "Where" and constant.dtype.kind == "f":
                    found += np.unique(constant)[:_MOST_FILLS].tolist()
        return found

    def residual(self, name: str) -> tuple[str, str] | None:
        """Find a sum of a last layer and an input or a grid; name it, and the layer's term."""
        for node in self._chain(name):
            others = [value for value in node.inputs if value not in self.learned]
            if node.op in ("Add", "Sub") and len(others) == 1:
                bias = self._constant(others[0])
                if bias is None or np.squeeze(bias).ndim > 1:
                    return node.writes[0], self._sources(node.writes[0])[0]
        return None

    def decider(self, name: str) -> str | None:
        """Name the scores that a label or a mask is chosen by."""
        deciding = [node for node in self._chain(name) if node.op in _DECISIONS]
        return self._sources(deciding[-1].writes[0])[0] if deciding else None

    def is_quantity(self, name: str, seen: Mapping[str, Array]) -> bool:
        """Tell floats, and the integers that they are rounded to, from labels and masks."""
        if seen[name].dtype.kind not in "iu":
            return is_float(seen[name])
        is_rounded = any(is_float(seen.get(node.inputs[0])) for node in self._chain(name))
        return is_rounded and not self.decider(name)

    def _chain(self, name: str) -> Iterator[Node]:
        """Walk back for as long as there is one way."""
        while len(sources := self._sources(name)) == 1:
            yield self._program.producers[name]
            (name,) = sources

    def _is_last(self, node: Node) -> bool:
        """Tell whether the node is a layer, or may hide one."""
        is_foreign = bool(domain_of(node.proto)) and node.op not in _KEEPS_KIND
        is_lookup = node.op == "ArrayFeatureExtractor"
        return node.is_layer or bool(node.bodies) or (is_foreign and not is_lookup)

    def _sources(self, name: str) -> list[str]:
        node = self._program.producers.get(name)
        if node is None or name not in self.learned or self._is_last(node):
            return []
        if node.op in _JOINS:
            return list(node.inputs)
        learned = [value for value in dict.fromkeys(node.inputs) if value in self.learned]
        if node.op == "Where":
            return [value for value in learned if value != node.inputs[0]] or learned
        return learned[:1] if node.definition.has(Trait.MOVES_DATA) else learned

    def _followed(self, name: str) -> list[str]:
        """Of the terms of a sum or a product take the latest, which is nearest to a layer."""
        sources = self._sources(name)
        if sources and self._program.producers[name].op not in _JOINS:
            return [max(sources, key=self._position)]
        return sources

    def _position(self, name: str) -> int:
        return self._program.producers[name].position if name in self.learned else -1

    def _maker(self, node: Node) -> Node:
        """Give the node, or the nearest one before it that does more than move data."""
        while node.definition.has(Trait.MOVES_DATA) and node.inputs[0] in self.learned:
            node = self._program.producers[node.inputs[0]]
        return node

    def _constant(self, name: str) -> Array | None:
        """Give a constant's numbers, seen through casts and broadcasts."""
        while (node := self._program.producers.get(name)) and node.op in ("Cast", "Expand"):
            name = node.inputs[0]
        return self._program.array(name)

    def _after(self, node: Node, part: Segment, axis: int | None, rank: int) -> Segment:
        """Give what the node makes of a segment."""
        if node.op == "Sigmoid":
            return part._replace(kind=Kind.SIGMOID)
        if node.op == "Softmax":
            own = node.attribute("axis", -1) % max(rank, 1)
            return part._replace(kind=Kind.SOFTMAX, is_channels=axis == own)
        if node.op in ("Mul", "Div") and len(self._sources(node.writes[0])) == 1:
            factors = [a for value in node.inputs if (a := self._constant(value)) is not None]
            if part.kind is Kind.FEATURES or not factors:
                return part
            is_scaled = part.kind is Kind.SCALED or np.unique(factors[0]).size > 1
            return part._replace(kind=Kind.SCALED if is_scaled else Kind.LINEAR)
        # A product of probabilities is one too, which SiLU, x * Sigmoid(x), is not.
        makers = (self._maker(self._program.producers[v]).op for v in self._sources(node.writes[0]))
        is_joint = node.op == "Mul" and set(makers) == {"Sigmoid"}
        is_bounded = (node.op == "Clip" or is_joint) and part.kind in (Kind.SIGMOID, Kind.SOFTMAX)
        if is_bounded or node.op in _KEEPS_KIND or node.definition.has(Trait.MOVES_DATA):
            return part
        return part._replace(kind=Kind.FEATURES)


def _axis_before(
    node: Node, axis: int | None, shape: tuple[int, ...], before: tuple[int, ...]
) -> int | None:
    """Find the axis of a node's input that an axis of its result comes from."""
    if axis is None:
        return None
    if node.op == "Transpose":
        return int((node.attribute("perm") or range(len(shape))[::-1])[axis])
    if node.op in _RESHAPES:  # It is all or a factor of the axis whose span of the layout holds it.
        start, end = prod(shape[:axis]), prod(shape[: axis + 1])
        spans = enumerate((prod(before[:at]), prod(before[: at + 1])) for at in range(len(before)))
        inside = (at for at, (low, high) in spans if low <= start < end <= high)
        return next(inside, None)
    if len(before) == len(shape):
        return axis
    alike = [at for at, size in enumerate(before) if size == shape[axis]]
    return min(alike, key=lambda at: abs(len(before) - at - len(shape) + axis), default=None)
