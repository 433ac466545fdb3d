"""Operators that compute shapes or take them as inputs."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from qpasses.graph.contents import MAX_ELEMENTS, contents
from qpasses.graph.operators import attribute, integers, named_input, operand
from qpasses.graph.sizes import Dim, Dims, dims, exact_quotient, is_nonnegative, product
from qpasses.inference.facts import Fact, infers
from qpasses.inference.symbols import Symbols

_INT64 = ir.DataType.INT64


def _requested_shape(value: ir.Value) -> Sequence[Dim | None] | None:
    """The sizes that a shape operand asks for, as far as they are known."""
    if (known := contents(value)) is not None:
        return known
    match dims(value):
        case (int(length),) if length <= MAX_ELEMENTS:
            return [None] * length
    return None


@infers("Shape")
def shape(node: ir.Node, symbols: Symbols) -> Fact:
    if (whole := dims(operand(node))) is None:
        return Fact(_INT64, [None])
    part = whole[attribute(node, "start", 0) : attribute(node, "end")]
    return Fact(_INT64, [len(part)], part)


@infers("Gather")
def gather(node: ir.Node, symbols: Symbols) -> Fact:
    data, indices = operand(node), operand(node, 1)
    data_shape, index_shape = dims(data), dims(indices)
    if not data_shape or index_shape is None:
        return Fact(data.dtype)
    axis = attribute(node, "axis") % len(data_shape)
    result = data_shape[:axis] + index_shape + data_shape[axis + 1 :]
    elements, picks = contents(data), contents(indices)
    if len(data_shape) != 1 or elements is None or picks is None:
        return Fact(data.dtype, result)
    picked = tuple(elements[pick] for pick in picks if isinstance(pick, int))
    return Fact(data.dtype, result, picked if len(picked) == len(picks) else None)


@infers("Unsqueeze")
def unsqueeze(node: ir.Node, symbols: Symbols) -> Fact:
    x, axes = operand(node), integers(node, "axes")
    if (before := dims(x)) is None or axes is None:
        return Fact(x.dtype)
    after = list(before)
    for axis in sorted(axis % (len(before) + len(axes)) for axis in axes):
        after.insert(axis, 1)
    return Fact(x.dtype, after, contents(x))


@infers("Squeeze")
def squeeze(node: ir.Node, symbols: Symbols) -> Fact | None:
    x, axes = operand(node), integers(node, "axes")
    if not (before := dims(x)) or axes is None:
        return None
    if not axes and not all(isinstance(size, int) for size in before):
        return Fact(x.dtype)
    dropped = {axis % len(before) for axis in axes} or {
        axis for axis, size in enumerate(before) if size == 1
    }
    after = [size for axis, size in enumerate(before) if axis not in dropped]
    return Fact(x.dtype, after, contents(x))


@infers("Concat")
def concat(node: ir.Node, symbols: Symbols) -> Fact:
    dtype = operand(node).dtype
    shapes = [known for value in node.inputs if (known := dims(value))]
    if not shapes:
        return Fact(dtype)
    axis = attribute(node, "axis") % len(shapes[0])
    result: list[Dim | None] = [
        next((size for size in sizes if isinstance(size, int)), sizes[0])
        for sizes in zip(*shapes, strict=True)
    ]
    result[axis] = sum(known[axis] for known in shapes) if len(shapes) == len(node.inputs) else None
    parts = [known for value in node.inputs if (known := contents(value)) is not None]
    followed = axis == 0 and len(parts) == len(node.inputs)
    return Fact(dtype, result, sum(parts, ()) if followed else None)


@infers("Reshape")
def reshape(node: ir.Node, symbols: Symbols) -> Fact:
    x, asked = operand(node), _requested_shape(operand(node, 1))
    if asked is None:
        return Fact(x.dtype)
    before, after = dims(x), list(asked)
    for axis, size in enumerate(asked):
        if size == 0 and not attribute(node, "allowzero"):
            after[axis] = None if before is None else before[axis]
        elif size is not None and not is_nonnegative(size):
            after[axis] = None
    known = [size for size in after if size is not None]
    if before is not None and len(known) == len(after) - 1:
        total, rest = product(before), product(known)
        quotient = exact_quotient(total, rest)
        after[after.index(None)] = (
            symbols.opaque("quotient", total, rest) if quotient is None else quotient
        )
    return Fact(x.dtype, after, contents(x))


@infers("Flatten")
def flatten(node: ir.Node, symbols: Symbols) -> Fact:
    x, axis = operand(node), attribute(node, "axis")
    if (before := dims(x)) is None:
        return Fact(x.dtype, [None, None])
    return Fact(x.dtype, [product(before[:axis]), product(before[axis:])], contents(x))


@infers("Expand")
def expand(node: ir.Node, symbols: Symbols) -> Fact:
    x, target = operand(node), operand(node, 1)
    before, asked = dims(x), _requested_shape(target)
    if before is None or asked is None:
        return Fact(x.dtype)
    return Fact(x.dtype, symbols.broadcast(before, _named(asked, target, symbols)))


@infers("ConstantOfShape")
def constant_of_shape(node: ir.Node, symbols: Symbols) -> Fact:
    fill, asked = attribute(node, "value"), _requested_shape(operand(node))
    dtype = ir.DataType.FLOAT if fill is None else fill.dtype
    if asked is None:
        return Fact(dtype)
    match asked:
        case (int(length),) if dtype == _INT64 and length <= MAX_ELEMENTS:
            return Fact(dtype, asked, (fill.numpy().item(),) * length)
    return Fact(dtype, _named(asked, operand(node), symbols))


def _named(sizes: Sequence[Dim | None], source: ir.Value, symbols: Symbols) -> Dims:
    return tuple(
        symbols.opaque("element", source.name, position) if size is None else size
        for position, size in enumerate(sizes)
    )


@infers("Range")
def range_(node: ir.Node, symbols: Symbols) -> Fact | None:
    match [contents(value) for value in node.inputs]:
        case [(start,), (limit,), (1,)] if is_nonnegative(limit - start):
            return Fact(operand(node).dtype, [limit - start])
    return None


@infers("Slice")
def slice_(node: ir.Node, symbols: Symbols) -> Fact:
    x = operand(node)
    if (before := dims(x)) is None:
        return Fact(x.dtype)
    starts, ends = _bounds(node, "starts"), _bounds(node, "ends")
    axes, steps = integers(node, "axes"), integers(node, "steps")
    if axes is None or (not axes and starts is None):
        return Fact(x.dtype, [None] * len(before))
    after: list[Dim | None] = list(before)
    elements = contents(x) if len(before) == 1 else None
    for position, axis in enumerate(axes or range(len(starts or ()))):
        if starts is None or ends is None or steps is None:
            after[axis] = elements = None
            continue
        start, end, step = starts[position], ends[position], steps[position] if steps else 1
        after[axis] = _sliced_size(before[axis], start, end, step, symbols)
        if elements is not None and isinstance(start, int) and isinstance(end, int):
            elements = tuple(elements[pick] for pick in _picks(len(elements), start, end, step))
        else:
            elements = None
    return Fact(x.dtype, after, elements)


def _bounds(node: ir.Node, name: str) -> Dims | None:
    value = named_input(node, name)
    return tuple(attribute(node, name)) if value is None else contents(value)


def _picks(size: int, start: int, end: int, step: int) -> range:
    # Going backwards ONNX clamps the start to 0, where Python would select nothing.
    return range(size)[max(start, -size) : end : step]


def _sliced_size(size: Dim, start: Dim, end: Dim, step: int, symbols: Symbols) -> Dim:
    if isinstance(size, int) and isinstance(start, int) and isinstance(end, int):
        return len(_picks(size, start, end, step))
    if isinstance(end, int) and end >= 2**31 - 1:
        end = size
    if step == 1 and all(map(is_nonnegative, (start, end - start, size - end))):
        return end - start
    return symbols.opaque("slice", size, start, end, step)


@infers("Pad")
def pad(node: ir.Node, symbols: Symbols) -> Fact | None:
    x, pads = operand(node), contents(named_input(node, "pads"))
    if (before := dims(x)) is None or pads is None or named_input(node, "axes") is not None:
        return None
    grown = zip(before, pads[: len(before)], pads[len(before) :], strict=True)
    return Fact(x.dtype, [size + low + high for size, low, high in grown])
