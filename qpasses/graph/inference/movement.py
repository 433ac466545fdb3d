"""Operators that pick, join and reorder elements, whose contents are followed through them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from qpasses.base.arrays import Array
from qpasses.graph.contents import contents
from qpasses.graph.inference.facts import infers
from qpasses.graph.inference.symbols import Symbols, at_least
from qpasses.graph.operators import attribute, integers, named_input, operand
from qpasses.graph.sizes import Dim, Dims, dims, rank, static_dims
from qpasses.graph.slices import TO_THE_END, Window, listed, sliced, windows
from qpasses.ops import Fact


def _moved(value: ir.Value, move: Callable[[Array], Array]) -> Dims | None:
    """The value's contents after a numpy operation that only moves elements."""
    elements, shape = contents(value), static_dims(value)
    if elements is None or shape is None:
        return None
    array = np.fromiter(elements, object, len(elements)).reshape(shape)
    return tuple(move(array).flat)


@infers("Transpose")
def transpose(node: ir.Node, symbols: Symbols) -> Fact:
    x, perm = operand(node), attribute(node, "perm")
    if (before := dims(x)) is None:
        return Fact(x.dtype, perm and [None] * len(perm))
    after = [before[axis] for axis in perm] if perm else before[::-1]
    return Fact(x.dtype, after, _moved(x, lambda array: array.transpose(perm or None)))


@infers("Gather")
def gather(node: ir.Node, symbols: Symbols) -> Fact:
    data, indices = operand(node), operand(node, 1)
    data_shape, index_shape = dims(data), dims(indices)
    if not data_shape or index_shape is None:
        return Fact(data.dtype)
    axis = attribute(node, "axis") % len(data_shape)
    result = data_shape[:axis] + index_shape + data_shape[axis + 1 :]
    elements, asked = contents(data), contents(indices)
    picks = [pick for pick in asked or () if isinstance(pick, int)]
    if elements is None or asked is None or len(picks) < len(asked):
        return Fact(data.dtype, result)
    if len(data_shape) == 1:
        return Fact(data.dtype, result, tuple(elements[pick] for pick in picks))
    return Fact(data.dtype, result, _moved(data, lambda array: array.take(picks, axis)))


@infers("GatherElements")
def gather_elements(node: ir.Node, symbols: Symbols) -> Fact:
    return Fact(operand(node).dtype, dims(operand(node, 1)))


@infers("GatherND")
def gather_nd(node: ir.Node, symbols: Symbols) -> Fact:
    data = operand(node)
    match dims(data), dims(operand(node, 1)):
        case tuple(shape), (*outer, int(depth)):
            return Fact(data.dtype, (*outer, *shape[attribute(node, "batch_dims", 0) + depth :]))
    return Fact(data.dtype)


@infers("NonZero")
def non_zero(node: ir.Node, symbols: Symbols) -> Fact:
    return Fact(ir.DataType.INT64, [rank(operand(node)) or None, None])


@infers("Concat")
def concat(node: ir.Node, symbols: Symbols) -> Fact:
    dtype = operand(node).dtype
    shapes = [known for value in node.inputs if (known := dims(value))]
    if not shapes:
        return Fact(dtype)
    axis = attribute(node, "axis") % len(shapes[0])
    # onnxruntime lets an input with no elements disagree with the others about every axis.
    # A cache, which comes first, is the one that is often empty.
    binding = [shape for shape in shapes if 0 not in shape] or shapes
    result: list[Dim | None] = [
        next((size for size in sizes if isinstance(size, int)), sizes[-1])
        for sizes in zip(*binding, strict=True)
    ]
    result[axis] = sum(known[axis] for known in shapes) if len(shapes) == len(node.inputs) else None
    parts = [known for value in node.inputs if (known := contents(value)) is not None]
    followed = axis == 0 and len(parts) == len(node.inputs)
    return Fact(dtype, result, sum(parts, ()) if followed else None)


@infers("Split")
def split(node: ir.Node, symbols: Symbols) -> list[Fact]:
    x, count = operand(node), len(node.outputs)
    if not (before := dims(x)):
        return [Fact(x.dtype)] * count
    axis, lengths = attribute(node, "axis") % len(before), listed(node, "split")
    if lengths == ():
        uneven = count - 1 if "num_outputs" in node.attributes else 0
        each = symbols.floor_quotient(before[axis] + uneven, count)
        lengths = (*[each] * (count - 1), before[axis] - each * (count - 1) if uneven else each)
    return [
        Fact(x.dtype, [*before[:axis], length, *before[axis + 1 :]])
        for length in lengths or [None] * count
    ]


@infers("Slice")
def slice_(node: ir.Node, symbols: Symbols) -> Fact:
    x = operand(node)
    if (before := dims(x)) is None:
        return Fact(x.dtype)
    after: list[Dim | None] = list(before)
    if (taken := windows(node)) is None:
        for axis in integers(node, "axes") or range(len(before)):
            after[axis] = None
        return Fact(x.dtype, after)
    for window in taken:
        after[window.axis] = _sliced_size(before, window, symbols)
    constant = all(window.is_constant for window in taken)
    return Fact(x.dtype, after, _moved(x, lambda array: sliced(array, taken)) if constant else None)


def _sliced_size(shape: Dims, window: Window, symbols: Symbols) -> Dim:
    size = shape[window.axis]
    if isinstance(size, int) and window.is_constant:
        return len(window.picks(size))
    if window.start == window.step == -1 and at_least(-TO_THE_END, window.end):
        return size
    first, last = (_position(bound, size, shape, symbols) for bound in (window.start, window.end))
    if window.step < 0 or first is None or last is None:
        return symbols.opaque("slice", size, *window[1:])
    span = last if first == 0 else symbols.positive_part(last - first, shape)
    return symbols.floor_quotient(span + (window.step - 1), window.step)


def _position(bound: Dim, size: Dim, given: Dims, symbols: Symbols) -> Dim | None:
    """Where a bound falls on an axis going forwards; None if it could count from either end."""
    if isinstance(bound, int) and abs(bound) >= TO_THE_END:
        return size if bound > 0 else 0
    if at_least(bound, 0, given):
        return bound if bound == 0 else symbols.minimum(bound, size, given)
    return symbols.positive_part(size + bound, given) if at_least(-1, bound, given) else None


@infers("Pad")
def pad(node: ir.Node, symbols: Symbols) -> Fact:
    x, pads = operand(node), listed(node, "pads")
    if (before := dims(x)) is None:
        return Fact(x.dtype)
    axes = integers(node, "axes") if named_input(node, "axes") else range(len(before))
    if not pads or axes is None:
        return Fact(x.dtype, [None] * len(before))
    after = list(before)
    for axis, low, high in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        after[axis] += low + high
    return Fact(x.dtype, after)
