"""Follow the batch and the tokens from a node's inputs to its results.

Axes are told apart by where they come from, since in an export of a fixed length their sizes may
well be those of the heads.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from enum import Enum, auto
from itertools import permutations
from math import prod
from typing import NamedTuple, TypeAlias

from onnx_ir import Node, Value

from qpasses.graph.contents import contents
from qpasses.graph.layout import RESHAPING
from qpasses.graph.operators import input_at, operand, operator
from qpasses.graph.sizes import Dim, dims, exact_quotient, static_size
from qpasses.graph.structure import use_count
from qpasses_rules.targets.onnxruntime.padding.subscripts import Labels, Subscripts


class Extent(Enum):
    BATCH = auto()
    TOKENS = auto()


BATCH, TOKENS = Extent


class Axis(NamedTuple):
    """An axis that runs over these extents, the outermost first, and then over `size` elements."""

    extents: tuple[Extent, ...] = ()
    size: int = 1


Layout: TypeAlias = tuple[Axis, ...]
BATCH_AXIS, TOKEN_AXIS = Axis((BATCH,)), Axis((TOKENS,))


class Flow(NamedTuple):
    inputs: dict[int, Layout]
    """By position, for those that vary with the batch or the tokens."""
    outputs: dict[Value, Layout]
    mixed: list[Axis]
    """The axes of the batch or of the tokens along which positions meet."""


def extents(layout: Layout) -> list[Extent]:
    return [extent for axis in layout for extent in axis.extents]


def axes_of(layout: Layout, extent: Extent) -> list[int]:
    return [at for at, axis in enumerate(layout) if extent in axis.extents]


def is_rows(layout: Layout) -> bool:
    """Tell whether memory holds the value token after token, and those row after row."""
    return _factors(layout)[:2] == [BATCH, TOKENS] and extents(layout) == [BATCH, TOKENS]


def width(layout: Layout) -> int:
    """Count the elements of one token."""
    return prod(axis.size for axis in layout)


def packed_shape(layout: Layout) -> list[int]:
    """Give the shape for a batch of one, with -1 for the tokens."""
    return [-1 if TOKENS in axis.extents else axis.size for axis in layout]


class Layouts(dict[Value, Layout]):
    """The layouts found so far, from an `entry` that is taken for `[batch, tokens, width]`."""

    def __init__(self, entry: Value, inputs: Iterable[Value]) -> None:
        """The model's `inputs` behind it tell other names of the two sizes."""
        self._sizes: dict[Extent, dict[Dim, None]] = {BATCH: {}, TOKENS: {}}
        self.learn(entry, (BATCH_AXIS, TOKEN_AXIS, Axis((), static_size(entry, 2) or 0)))
        for shape in (shape for shape in map(dims, inputs) if shape and len(shape) == 2):
            for extent, size in zip(Extent, shape, strict=True):
                self._sizes[extent] |= {} if isinstance(size, int) else {size: None}

    def learn(self, value: Value, layout: Layout) -> None:
        self[value] = layout
        for axis, size in zip(layout, dims(value) or (), strict=False):
            if axis in (BATCH_AXIS, TOKEN_AXIS):
                self._sizes[axis.extents[0]][size] = None

    def is_batch(self, size: Dim) -> bool:
        return size in self._sizes[BATCH]

    def follow(self, node: Node, labels: Subscripts | None) -> Flow | None:
        """Give the layouts around a node that reads a known one; None if they get lost in it."""
        known = {at: self[x] for at, x in enumerate(node.inputs) if x is not None and x in self}
        if operator(node) in RESHAPING and [*known] == [0]:
            layout = self._reshaped(node, known[0])
            return Flow(known, {node.outputs[0]: layout}, []) if layout else None
        if labels is None or not known.keys() <= labels.inputs.keys():
            return None
        axes: dict[Hashable, Axis] = {}
        for at, layout in known.items():
            for label, axis in zip(labels.inputs[at], layout, strict=True):
                other = axes.setdefault(label, axis)
                if other != axis and (other.extents or axis.extents):
                    return None
                axes[label] = max(other, axis, key=lambda one: one.size)
        inputs = dict(known)
        for at in sorted(labels.inputs.keys() - known.keys()):
            if (broadcast := _broadcast(operand(node, at), labels.inputs[at], axes)) is None:
                return None
            inputs |= {at: broadcast} if extents(broadcast) else {}
        mixed = [label for label in axes if label in labels.mixed or label not in labels.output]
        apart = {label: axis for label, axis in axes.items() if label not in mixed or axis.extents}
        outputs = {}
        for value in filter(use_count, node.outputs):
            if (result := _result(value, labels.output, apart)) is not None:
                outputs[value] = result
        return Flow(inputs, outputs, [axes[label] for label in mixed if axes[label].extents])

    def _reshaped(self, node: Node, layout: Layout) -> Layout | None:
        """Deal the factors of a layout out to the new axes, of which one may be of unknown size."""
        sizes = dims(node.outputs[0]) or ()
        asked = (contents(input_at(node, 1)) if node.op_type == "Reshape" else None) or sizes
        wanted = [
            self._parsed(size) or self._parsed(ask) for size, ask in zip(sizes, asked, strict=False)
        ]
        before = _factors(layout)
        if wanted.count(None) == 1:
            others = tuple(filter(None, wanted))
            left = tuple(extent for extent in extents(layout) if extent not in extents(others))
            wanted[wanted.index(None)] = Axis(left, width(layout) // width(others))
        if None in wanted:
            return None
        after = self._dealt(before, list(filter(None, wanted)))
        return after if _factors(after) == before else None

    def _dealt(self, factors: list[Extent | int], wanted: list[Axis]) -> Layout:
        """Give each axis its extents in order, those too that a fixed size hides."""
        pending, axes = list(factors), []
        for own, size in wanted:
            taken: list[Extent] = []
            while pending and isinstance(extent := pending[0], Extent):
                fixed = next(iter(self._sizes[extent]))
                if extent not in own or extent in taken:
                    if not isinstance(fixed, int) or not fixed or size % fixed:
                        break
                    size //= fixed
                taken.append(extent)
                del pending[0]
            if pending and isinstance(pending[0], int):
                pending[:1] = [pending[0] // size] * (pending[0] > size)
            is_complete = set(own) <= set(taken)
            axes.append(Axis(tuple(taken), size) if is_complete else Axis(own, 0))
        return tuple(axes)

    def _parsed(self, size: Dim) -> Axis | None:
        """Read a size as a number times the batch, the tokens, both or neither."""
        if isinstance(size, int):
            return Axis((), size) if size > 0 else None
        for order in (*permutations(Extent, 1), tuple(Extent)):
            rests: list[Dim | None] = [size]
            for extent in order:
                names = [name for name in self._sizes[extent] if not isinstance(name, int)]
                rests = [exact_quotient(rest, name) for rest in rests if rest for name in names]
            for rest in (rest for rest in rests if isinstance(rest, int) and rest > 0):
                return Axis(order, rest)
        return None


def _factors(layout: Layout) -> list[Extent | int]:
    """List what memory runs over, the outermost first. A Reshape leaves this as it is."""
    found: list[Extent | int] = []
    for axis in layout:
        found += axis.extents
        if found and isinstance(found[-1], int):
            found[-1] *= axis.size
        elif axis.size != 1:
            found.append(axis.size)
    return found


def _broadcast(value: Value, labels: Labels, axes: Mapping[Hashable, Axis]) -> Layout | None:
    """Lay out an operand that does not come from the entry, by the axes that it meets."""
    layout = []
    for label, size in zip(labels, dims(value) or (), strict=True):
        axis = axes.get(label, Axis())
        if size == 1 or not axis.extents:
            axis = Axis((), size if isinstance(size, int) else 0)
        elif axis not in (BATCH_AXIS, TOKEN_AXIS):
            return None
        layout.append(axis)
    return tuple(layout)


def _result(value: Value, labels: Labels, axes: Mapping[Hashable, Axis]) -> Layout | None:
    """None unless the value has these axes, and a fixed size along all but the batch and tokens."""
    if (shape := dims(value)) is None or len(shape) != len(labels):
        return None
    layout = []
    for label, size in zip(labels, shape, strict=True):
        axis = axes.get(label)
        if isinstance(size, int) and not (axis and axis.extents):
            axis = Axis((), size)
        if axis is None or (axis == Axis() and size != 1):
            return None
        layout.append(axis)
    return tuple(layout)
