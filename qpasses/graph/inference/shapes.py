"""Operators that compute shapes or take them as inputs."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from qpasses.graph.contents import MAX_ELEMENTS, contents
from qpasses.graph.inference.facts import infers
from qpasses.graph.inference.symbols import Symbols, at_least
from qpasses.graph.operators import attribute, input_at, integers, operand, producer
from qpasses.graph.sizes import (
    Dim,
    Dims,
    dims,
    exact_quotient,
    is_nonnegative,
    product,
    static_dims,
)
from qpasses.ops import Fact

_INT64 = ir.DataType.INT64


def requested_shape(value: ir.Value | None) -> Sequence[Dim | None] | None:
    """The sizes that a shape operand asks for, as far as they are known."""
    if (known := contents(value)) is not None:
        return known
    match dims(value):
        case (int(length),) if length <= MAX_ELEMENTS:
            joined = producer(value, "Concat")
            parts = map(requested_shape, joined.inputs) if joined else [[None] * length]
            return [size for part in parts for size in part or ()]
    return None


@infers("Shape")
def shape(node: ir.Node, symbols: Symbols) -> Fact:
    if (whole := dims(operand(node))) is None:
        return Fact(_INT64, [None])
    part = whole[attribute(node, "start", 0) : attribute(node, "end")]
    return Fact(_INT64, [len(part)], part)


@infers("Size")
def size_(node: ir.Node, symbols: Symbols) -> Fact:
    whole = dims(operand(node))
    return Fact(_INT64, (), None if whole is None else (product(whole),))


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
def squeeze(node: ir.Node, symbols: Symbols) -> Fact:
    x, axes = operand(node), integers(node, "axes")
    if (before := dims(x)) is None or axes is None:
        return Fact(x.dtype)
    # An empty list of axes means every 1 to onnxruntime, and none to ONNX.
    if not axes and (input_at(node, 1) is not None or static_dims(x) is None):
        return Fact(x.dtype)
    dropped = {range(len(before))[axis] for axis in axes} or {
        axis for axis, size in enumerate(before) if size == 1
    }
    after = [size for axis, size in enumerate(before) if axis not in dropped]
    return Fact(x.dtype, after, contents(x))


@infers("Flatten")
def flatten(node: ir.Node, symbols: Symbols) -> Fact:
    x, axis = operand(node), attribute(node, "axis")
    if (before := dims(x)) is None:
        return Fact(x.dtype, [None, None])
    return Fact(x.dtype, [product(before[:axis]), product(before[axis:])], contents(x))


@infers("Reshape")
def reshape(node: ir.Node, symbols: Symbols) -> Fact:
    x, asked = operand(node), requested_shape(operand(node, 1))
    if asked is None:
        return Fact(x.dtype)
    before, after = dims(x), list(asked)
    copies = not attribute(node, "allowzero")
    if before is None:
        least = 1 if copies else 0
        return Fact(x.dtype, [size if size and at_least(size, least) else None for size in asked])
    if copies:
        after = [before[axis] if size == 0 else size for axis, size in enumerate(asked)]
    if _missing_size(before, after, symbols) != 1 or None in after or -1 in after:
        after = [
            _granted(size, before[axis] if copies and axis < len(before) else None, symbols)
            for axis, size in enumerate(after)
        ]
    # Beside a size of 0 any size fits, unless it is -1, which then fails.
    determined = -1 in asked or all(size is None or at_least(size, 1) for size in after)
    if after.count(None) == 1 and determined:
        after[after.index(None)] = _missing_size(before, after, symbols)
    return Fact(x.dtype, after, contents(x))


def _granted(size: Dim | None, copied: Dim | None, symbols: Symbols) -> Dim | None:
    """What asking for a size gives: it may be -1 at run time, or a 0 that copies."""
    if size is None or size == copied:
        return size
    if not is_nonnegative(size):
        return None
    if copied is None or at_least(size, 1) or symbols.vanishes_with(copied, size):
        return size
    return symbols.opaque("or else", size, copied)


def _missing_size(before: Dims, after: Sequence[Dim | None], symbols: Symbols) -> Dim:
    """How many times the known sizes of `after` go into `before`."""
    spare, unmatched = list(before), []
    for size in after:
        if size in spare:
            spare.remove(size)
        elif size is not None:
            unmatched.append(size)
    total, rest = product(spare), product(unmatched)
    quotient = exact_quotient(total, rest)
    return symbols.opaque("quotient", total, rest) if quotient is None else quotient


@infers("Expand")
def expand(node: ir.Node, symbols: Symbols) -> Fact:
    x, target = operand(node), operand(node, 1)
    before, asked = dims(x), requested_shape(target)
    if before is None or asked is None:
        return Fact(x.dtype)
    return Fact(x.dtype, symbols.broadcast(before, _named(asked, target, symbols)))


@infers("Tile")
def tile(node: ir.Node, symbols: Symbols) -> Fact:
    x, repeats = operand(node), operand(node, 1)
    before, asked = dims(x), requested_shape(repeats)
    if before is None or asked is None:
        return Fact(x.dtype, None if before is None else [None] * len(before))
    counts = _named(asked, repeats, symbols)
    return Fact(x.dtype, [size * count for size, count in zip(before, counts, strict=True)])


@infers("ConstantOfShape")
def constant_of_shape(node: ir.Node, symbols: Symbols) -> Fact:
    fill, asked = attribute(node, "value"), requested_shape(operand(node))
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
        case [(start,), (limit,), (int(step),)] if step:
            span = symbols.positive_part(limit - start if step > 0 else start - limit)
            length = symbols.floor_quotient(span + (abs(step) - 1), abs(step))
            return Fact(operand(node).dtype, [length])
    return None
