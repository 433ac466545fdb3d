"""Work out, when the model runs, which tokens must be kept.

They are read off what attention adds to its scores, and off what the model does with its result.
So it does not matter how the mask is spelled, or what it holds.
"""

from __future__ import annotations

from functools import reduce

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import attribute, operand, operator
from qpasses.graph.sizes import dims, rank
from qpasses.rewrite import Builder
from qpasses_rules.simplify.one_position import picked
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
)
from qpasses_rules.targets.onnxruntime.padding.region import Region, measures_range

_FLOAT, _INT64 = DataType.FLOAT, DataType.INT64
_MASK_FILTER = -10000.0
"""What onnxruntime's attention adds to a masked key's score, unless it is told otherwise."""


class Demand:
    """The padded batch, and what the model needs of it."""

    def __init__(self, b: Builder, region: Region) -> None:
        self._b, self._region = b, region
        shape = b.Shape(region.entry)
        self.sizes = {BATCH: b.Gather(shape, [0]), TOKENS: b.Gather(shape, [1])}
        self.grid = b.Concat(*self.sizes.values(), axis=0)
        self.places = b.Unsqueeze(b.Range(0, b.Gather(shape, 1), 1), axes=[0])

    def shape(self, layout: Layout, is_mask: bool = False) -> Value:
        """Give the shape of a value in the padded batch, or that of a mask for it."""
        b, layout = self._b, tuple(x if x.extents or not is_mask else Axis() for x in layout)
        factors = (
            [*map(self.sizes.get, axis.extents), b.constant([axis.size], _INT64)] for axis in layout
        )
        return b.Concat(*(reduce(b.Mul, some) for some in factors), axis=0)

    def kept(self) -> Value:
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
        seen = b.Expand(reduce(b.Or, wanted), self.grid)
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
                    b.Less(self.places, b.Unsqueeze(lengths, axes=[1]))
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
            return b.Equal(self.places, b.Gather(self.places, [index], axis=1))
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
