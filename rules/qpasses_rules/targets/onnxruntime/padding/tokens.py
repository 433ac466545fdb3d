"""Move values between the padded batch, the packed one and its rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from onnx_ir import DataType, Node, TensorType, Value

from qpasses.graph.sizes import static_size
from qpasses.model.interface import declare_like
from qpasses.rewrite import Builder
from qpasses_rules.targets.onnxruntime.padding.demand import Demand
from qpasses_rules.targets.onnxruntime.padding.layouts import (
    BATCH,
    BATCH_AXIS,
    TOKEN_AXIS,
    TOKENS,
    Layout,
    axes_of,
    extents,
    packed_shape,
    width,
)
from qpasses_rules.targets.onnxruntime.padding.region import Region

CARRIES_SEQUENCES = 13
"""The opset from which a Loop can."""


class Tokens:
    """The kept tokens, numbered row after row. Each row that has a token keeps one."""

    def __init__(self, b: Builder, region: Region) -> None:
        self._b, self._region = b, region
        self.demand = demand = Demand(b, region)
        self._count = b.Gather(b.Shape(region.entry), 0)
        self._keep = b.Cast(demand.kept(), to=DataType.INT64)
        self.index = b.Squeeze(b.NonZero(b.Reshape(self._keep, [-1])), axes=[0])
        """Of each, in the flattened batch."""
        counts = b.ReduceSum(self._keep, axes=[1], keepdims=1)
        self._ends = b.CumSum(counts, 0)
        self._starts = b.Sub(self._ends, counts)
        self._slots = b.Add(b.Mul(b.CumSum(self._keep, 1, exclusive=1), self._keep), self._starts)
        """For each position of the padded batch, the number of a kept token."""
        is_full = b.Equal(b.Shape(self.index), demand.sizes[TOKENS])
        self._is_whole = b.And(b.Equal(demand.sizes[BATCH], 1), is_full)

    def packed(self, value: Value, layout: Layout) -> Value:
        """Gather the kept tokens of a padded value."""
        b, value = self._b, self.spread(value, layout)
        if extents(layout) == [TOKENS]:
            places = b.Reshape(b.Expand(self.demand.places, self.demand.grid), [-1])
            return b.Gather(value, b.Gather(places, self.index), axis=layout.index(TOKEN_AXIS))
        rows = b.Gather(b.Reshape(value, [-1, width(layout)]), self.index)
        return b.Reshape(rows, packed_shape(layout))

    def padded(self, packed: Value, layout: Layout, pick: Node | None = None) -> Value:
        """Undo the packing, or give what a node picks. A dropped token gets its row's first."""
        b, own = self._b, [axis.size for axis in layout if not axis.extents]
        slots = b.like(pick, self._slots, *pick.inputs[1:]) if pick else self._slots
        rows = b.Gather(b.Reshape(packed, [-1, *own]), slots)
        return (
            rows
            if layout[:2] == (BATCH_AXIS, TOKEN_AXIS)
            else b.Reshape(rows, self.demand.shape(layout))
        )

    def spread(self, value: Value, layout: Layout) -> Value:
        """Broadcast an operand that may turn out to have one row, or one token."""
        if value in self._region.layouts:
            return value
        return self._b.Expand(value, self.demand.shape(layout, is_mask=True))

    def unless_whole(self, by_row: Callable[[], Value], at_once: Callable[[], Value]) -> Value:
        """Spare one text without padding the cost of being cut into rows."""
        b = self._b
        if static_size(self._region.entry, 0) not in (None, 1):
            return by_row()
        branches = [b.subgraph(lambda build=build: [build()]) for build in (at_once, by_row)]
        return b.If(self._is_whole, then_branch=branches[0], else_branch=branches[1])

    def bounds(self, row: Value) -> tuple[Value, Value]:
        """Give where a row starts and ends among the kept tokens."""
        return self._b.Gather(self._starts, row), self._b.Gather(self._ends, row)

    def row(self, value: Value, layout: Layout, row: Value) -> Value:
        """Take one row of a padded value, and of that the kept tokens."""
        b = self._b
        for axis in axes_of(layout, BATCH):
            value = b.Gather(value, b.Unsqueeze(row, axes=[0]), axis=axis)
        for axis in axes_of(layout, TOKENS):
            places = b.Sub(
                b.Slice(self.index, *self.bounds(row)), b.Mul(row, self.demand.sizes[TOKENS])
            )
            value = b.Gather(value, places, axis=axis)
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
