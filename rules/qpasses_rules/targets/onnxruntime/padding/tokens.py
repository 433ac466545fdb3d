"""Work out, when the model runs, which tokens must be kept, and move values to and from those.

They are read off what attention adds to its scores, and off what the model does with its result.
So it does not matter how the mask is spelled, or what it holds.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, reduce

import numpy as np
from onnx_ir import DataType, Node, TensorType, Value

from qpasses.graph.operators import attribute, operand, operator
from qpasses.graph.sizes import dims, rank
from qpasses.model.interface import declare_like
from qpasses.rewrite import Builder
from qpasses_rules.targets.onnxruntime.floats.one_position import picked
from qpasses_rules.targets.onnxruntime.padding.attention import (
    HIDDEN,
    VISIBLE,
    Attention,
    is_key_mask,
    unclipped,
)
from qpasses_rules.targets.onnxruntime.padding.layouts import (
    BATCH,
    BATCH_AXIS,
    TOKEN_AXIS,
    TOKENS,
    Axis,
    Layout,
    axes_of,
    extents,
    packed_shape,
    width,
)
from qpasses_rules.targets.onnxruntime.padding.region import Region, measures_range

_FLOAT, _INT64 = DataType.FLOAT, DataType.INT64
CARRIES_SEQUENCES = 13
"""The opset from which a Loop can."""
_MASK_FILTER = -10000.0
"""What onnxruntime's attention adds to a masked key's score, unless it is told otherwise."""


class Tokens:
    """The kept tokens, numbered row after row. Each row that has a token keeps one."""

    def __init__(self, b: Builder, region: Region) -> None:
        self._b, self._region = b, region
        shape = b.Shape(region.entry)
        self.sizes = {BATCH: b.Gather(shape, [0]), TOKENS: b.Gather(shape, [1])}
        self._count = b.Gather(shape, 0)
        self._places = b.Unsqueeze(b.Range(0, b.Gather(shape, 1), 1), axes=[0])
        self._grid = b.Concat(*self.sizes.values(), axis=0)
        self.keep = self._kept()
        """True for each, in the padded batch."""
        self._keep = b.Cast(self.keep, to=_INT64)
        self.index = b.Squeeze(b.NonZero(b.Reshape(self._keep, [-1])), axes=[0])
        """Of each, in the flattened batch."""
        self._positions = b.Gather(b.Reshape(b.Expand(self._places, self._grid), [-1]), self.index)
        """Of each, in its row."""
        counts = b.ReduceSum(self._keep, axes=[1], keepdims=1)
        self._ends = b.CumSum(counts, 0)
        self._starts = b.Sub(self._ends, counts)

    def packed(self, value: Value, layout: Layout) -> Value:
        """Gather the kept tokens of a padded value."""
        b, value = self._b, self.spread(value, layout)
        if extents(layout) == [TOKENS]:
            return b.Gather(value, self._positions, axis=layout.index(TOKEN_AXIS))
        rows = b.Gather(b.Reshape(value, [-1, width(layout)]), self.index)
        return b.Reshape(rows, packed_shape(layout))

    def padded(self, packed: Value, layout: Layout, pick: Node | None = None) -> Value:
        """Undo the packing, or give what a node picks. A dropped token gets its row's first."""
        b, own = self._b, [axis.size for axis in layout if not axis.extents]
        slots = b.like(pick, self._slots, *pick.inputs[1:]) if pick else self._slots
        rows = b.Gather(b.Reshape(packed, [-1, *own]), slots)
        return (
            rows if layout[:2] == (BATCH_AXIS, TOKEN_AXIS) else b.Reshape(rows, self.shape(layout))
        )

    def shape(self, layout: Layout) -> Value:
        """Give the shape that a value has in the padded batch."""
        b = self._b
        factors = (
            [*map(self.sizes.get, axis.extents), b.constant([axis.size], _INT64)] for axis in layout
        )
        return b.Concat(*(reduce(b.Mul, some) for some in factors), axis=0)

    def spread(self, value: Value, layout: Layout) -> Value:
        """Broadcast an operand that may turn out to have one row, or one token."""
        if value in self._region.layouts:
            return value
        return self._b.Expand(value, self.shape(tuple(x if x.extents else Axis() for x in layout)))

    def bounds(self, row: Value) -> tuple[Value, Value]:
        """Give where a row starts and ends among the kept tokens."""
        return self._b.Gather(self._starts, row), self._b.Gather(self._ends, row)

    def row(self, value: Value, layout: Layout, row: Value) -> Value:
        """Take one row of a padded value, and of that the kept tokens."""
        b = self._b
        for axis in axes_of(layout, BATCH):
            value = b.Gather(value, b.Unsqueeze(row, axes=[0]), axis=axis)
        for axis in axes_of(layout, TOKENS):
            value = b.Gather(value, b.Slice(self._positions, *self.bounds(row)), axis=axis)
        return value

    def listed(self, compute: Callable[[Value], Value], first: Value) -> Value:
        """Give a sequence of what `compute` makes of each row's number, after those in `first`."""
        return self._loop(lambda row, rows: self._b.SequenceInsert(rows, compute(row)), first)

    def joined(self, compute: Callable[[Value], Value], layout: Layout, dtype: DataType) -> Value:
        """Compute a value row by row, and give it packed."""
        b, shape = self._b, packed_shape(layout)
        axis, *_ = axes_of(layout, TOKENS) or axes_of(layout, BATCH)
        if b.opset >= CARRIES_SEQUENCES:  # An empty batch leaves nothing to join but `empty`.
            empty = b.constant(np.zeros([*shape[:axis], 0, *shape[axis + 1 :]]), dtype)
            rows = b.ConcatFromSequence(self.listed(compute, b.SequenceConstruct(empty)), axis=axis)
        elif TOKENS in extents(layout):  # A Loop stacks only results of one shape.
            local = b.Sub(self._slots, self._starts)
            rows = self._loop(lambda row: b.Gather(compute(row), b.Gather(local, row), axis=axis))
            rows = b.Gather(b.Reshape(rows, [-1, width(layout)]), self.index)
        else:
            rows = self._loop(compute)
        return b.Reshape(rows, [*shape[:axis], -1, *shape[axis + 1 :]])

    def _loop(self, compute: Callable[..., Value], *carried: Value) -> Value:
        b, flag = self._b, Value(type=TensorType(DataType.BOOL), shape=self._count.shape)

        def trip(row: Value, goes_on: Value, *state: Value) -> Sequence[Value]:
            return b.Identity(goes_on), compute(row, *state)

        body = b.subgraph(trip, self._count, flag, *carried)
        body.outputs[1].shape = None  # Our symbols are not for the file.
        declare_like(body, body)
        return b.op("Loop", self._count, b.constant(np.True_), *carried, body=body)

    @cached_property
    def _slots(self) -> Value:
        """For each position of the padded batch, the number of a kept token."""
        b = self._b
        return b.Add(b.Mul(b.CumSum(self._keep, 1, exclusive=1), self._keep), self._starts)

    def _kept(self) -> Value:
        """Mark the keys that a query can see, and the tokens that are read in the end.

        A query that sees no key attends to the hidden ones too. Its row is then kept whole.
        """
        b, region = self._b, self._region
        wanted, blind = [], []
        distinct = {tuple(n.inputs[at] for n, at in one.masks): one for one in region.attentions}
        for attention in distinct.values():
            bias, layout = self._bias(attention)
            keys = (*(Axis() if axis == TOKEN_AXIS else axis for axis in layout[:-1]), layout[-1])
            wanted.append(b.Greater(self._by_token("ReduceMax", bias, keys), HIDDEN))
            best = b.ReduceMax(bias, axes=[-1], keepdims=1)
            blind.append(b.Less(self._by_token("ReduceMin", best, (*layout[:-1], Axis())), VISIBLE))
            wanted += (b.Greater(mask, 0) for mask in attention.counted)
        measured = (operand(node) for node in region.nodes if measures_range(node))
        gates = [value.producer() for value in measured if region.is_zeroed(value)]
        read = {self._reading(node): node for node in (*region.exits(), *gates) if node}
        wanted += [self._read_by(node) for key, node in read.items() if key is not None]
        seen = b.Expand(reduce(b.Or, wanted), self._grid)
        is_whole = b.Or(self._any(b.And(seen, reduce(b.Or, blind))), b.Not(self._any(seen)))
        return b.Or(seen, is_whole)

    def _any(self, marks: Value) -> Value:
        b = self._b
        return b.Greater(b.ReduceSum(b.Cast(marks, to=_FLOAT), axes=[1], keepdims=1), 0.0)

    def _bias(self, attention: Attention) -> tuple[Value, Layout]:
        """Give what the masks make of scores that are all 0."""
        b, zero = self._b, np.float32(0)
        bias, merged = b.constant([zero]), [Axis()] * 4
        for node, at in attention.masks:
            mask = unclipped(operand(node, at))
            layout = self._region.flows[node].inputs.get(at, ())
            if operator(node) == "Where":
                arms = [b.cast(x, _FLOAT) if (node, arm) in attention.masks else bias
                        for arm, x in enumerate(node.inputs) if arm and x]  # fmt: skip
                bias = b.Where(mask, *arms) if at == 0 else bias
            elif is_key_mask(node, at):
                lengths = b.cast(mask, _INT64) if rank(mask) == 1 else None
                is_real = (
                    b.Less(self._places, b.Unsqueeze(lengths, axes=[1]))
                    if lengths
                    else b.Greater(mask, 0)
                )
                hidden = np.float32(attribute(node, "mask_filter_value", _MASK_FILTER))
                bias = b.Add(bias, b.Unsqueeze(b.Where(is_real, zero, hidden), axes=[1, 2]))
                layout = (BATCH_AXIS, Axis(), Axis(), TOKEN_AXIS)
            elif mask.dtype == DataType.BOOL:
                bias = b.Where(mask, bias, np.float32(-np.inf))
            else:
                bias = b.Add(bias, b.cast(mask, _FLOAT))
            merged = [Axis()] * (len(layout) - len(merged)) + merged
            for axis in (axis for axis in range(-len(layout), 0) if layout[axis].extents):
                merged[axis] = layout[axis]
        return bias, tuple(merged[-len(dims(bias) or ()) :])

    def _reading(self, node: Node) -> object:
        """Give what two nodes share if they read the same tokens; None if it reads none."""
        if (at := self._region.gate(node)) is None:
            return None if operator(node) == "Shape" else picked(node)
        return node.inputs[at], node.op_type, node.inputs[1] in self._region.layouts

    def _read_by(self, node: Node) -> Value:
        """Mark the tokens that a pick takes, or that a gate lets through."""
        b = self._b
        if (at := self._region.gate(node)) is None:
            _, index = picked(node) or (1, 0)
            return b.Equal(self._places, b.Gather(self._places, [index], axis=1))
        gate, is_inverted = operand(node, at), node.inputs[-1] in self._region.layouts
        gate = b.Not(gate) if operator(node) == "Where" and is_inverted else gate
        sizes = b.Abs(b.cast(gate, _FLOAT))
        return b.Greater(self._by_token("ReduceMax", sizes, self._region.flows[node].inputs[at]), 0)

    def _by_token(self, reduction: str, value: Value, layout: Layout) -> Value:
        """Reduce a value to what broadcasts to `[batch, tokens]`."""
        b, own = self._b, [*axes_of(layout, BATCH), *axes_of(layout, TOKENS)]
        if others := [at for at in range(len(layout)) if at not in own]:
            value = b.op(reduction, value, axes=others, keepdims=0)
        if own != sorted(own):
            return b.Transpose(value)
        return b.Unsqueeze(value, axes=[1]) if extents(layout) == [BATCH] else value
