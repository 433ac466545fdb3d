"""Slice, Gather, Split and Concat: fewer copies of the same elements."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from onnx_ir import Graph, Node, Value

from qpasses.graph.operators import attribute, operand, operator, producer
from qpasses.graph.sizes import dims, rank, static_size
from qpasses.graph.slices import TO_THE_END, Window, windows
from qpasses.graph.structure import is_read_once
from qpasses.rewrite import (
    EXACT,
    Builder,
    Const,
    Dequantized,
    Editor,
    any_of,
    graph_pass,
    known,
    require,
    rule,
)
from qpasses_rules.common.shapes import keeps_shape


def _constant_windows(node: Node) -> list[Window] | None:
    taken = windows(node) if rank(operand(node)) else None
    return taken if taken and all(window.is_constant for window in taken) else None


@rule(
    lambda op, x: op.Slice(
        op.Slice(x, _allow_other_inputs=True, _outputs=["first"]), _allow_other_inputs=True
    ),
    numerics=EXACT,
)
def merge_slices(b: Builder, x: Value, first: Node) -> Value:
    """Slice once where two nodes did."""
    require(is_read_once(first.outputs[0]), "the first Slice has other readers")
    inner, outer = (
        known(_constant_windows(node), "a bound is dynamic") for node in (first, b.root)
    )
    merged = {window.axis: window for window in inner}
    for window in outer:
        if earlier := merged.get(window.axis):
            window = known(_composed(earlier, window), "the windows do not add up to one")
        merged[window.axis] = window
    axes, starts, ends, steps = map(list, zip(*sorted(merged.values()), strict=True))
    return b.Slice(
        x, starts=starts, ends=ends, axes=axes, steps=steps if set(steps) != {1} else None
    )


def _composed(first: Window, second: Window) -> Window | None:
    """Join two windows on an axis of any size, where both go forwards from the front."""
    match first[1:], second[1:]:
        case (int(offset), int(limit), 1), (int(start), int(end), int(step)):
            if min(offset, start) < 0 or step < 0 or max(offset, start) >= TO_THE_END:
                return None
        case _:
            return None
    if end >= TO_THE_END:
        end = limit
    elif end >= 0 and limit >= 0:
        end = min(limit, offset + end)
    elif end < 0 and (limit < 0 or limit >= TO_THE_END):
        end = max(end + min(limit, 0), -TO_THE_END)
    else:
        return None
    return Window(first.axis, offset + start, end, step)


class _Part(NamedTuple):
    picks: range
    node: Node


@graph_pass(numerics=EXACT)
def slices_to_split(editor: Editor) -> None:
    """Replace the Slices that share out one axis of a tensor by one Split."""
    families: dict[tuple[Graph | None, Value, int], list[_Part]] = defaultdict(list)
    for node in editor.nodes():
        if operator(node) != "Slice" or Dequantized.of(x := operand(node)):
            continue
        match _constant_windows(node):
            case [window] if window.step == 1:
                if picks := window.picks(static_size(x, window.axis) or 0):
                    families[node.graph, x, window.axis].append(_Part(picks, node))
    for (_, x, axis), family in families.items():
        parts = sorted(family, key=lambda part: part.picks.start)
        starts, stops = [part.picks.start for part in parts], [part.picks.stop for part in parts]
        if len(parts) > 1 and [0, *stops] == [*starts, static_size(x, axis)]:
            slices = [part.node for part in parts]
            editor.rewrite(family[0].node, partial(_split, axis, parts), slices)


def _split(axis: int, parts: Sequence[_Part], b: Builder) -> Value:
    lengths = [len(picks) for picks, _ in parts]
    results = b.multi("Split", len(parts), operand(b.root), split=lengths, axis=axis)
    by_node = {node: result for (_, node), result in zip(parts, results, strict=True)}
    own = by_node.pop(b.root)
    for node, result in by_node.items():
        b.also_replace(node.outputs[0], result)
    return own


@rule(
    lambda op, x, index: op.Unsqueeze(
        op.Gather(x, index, _outputs=["gather"]), _allow_other_inputs=True
    ),
    lambda op, x, index: op.Reshape(
        op.Gather(x, index, _outputs=["gather"]), _allow_other_inputs=True
    ),
    numerics=EXACT,
)
def gather_keeping_axis(b: Builder, x: Value, index: Const, gather: Node) -> Value:
    """Gather with a one-element index instead of putting the axis back afterwards."""
    require(is_read_once(gather.outputs[0]), "the Gather has other readers")
    require(index.shape == () and dims(x), "the index is not a scalar")
    result = b.like(gather, x, index.array.reshape(1))
    require(keeps_shape(b, result), "another axis is added")
    return result


@rule(lambda op, x, index: op.Gather(x, index), numerics=EXACT)
def gather_to_squeeze(b: Builder, x: Value, index: Const) -> Value:
    """Drop an axis of size 1 with a Squeeze, which copies nothing and merges with reshapes."""
    axis = _axis(b.root, x)
    require(not index.shape and static_size(x, axis) == 1, "it picks among several")
    require(index.array.item() in (0, -1), "the index is out of range")
    return b.Squeeze(x, axes=[axis])


def _axis(node: Node, of: Value | None = None) -> int:
    """Counted from the front, if the rank is known: that of the node's result, by default."""
    axis: int = attribute(node, "axis")
    return axis + (rank(of or node.outputs[0]) or 0) if axis < 0 else axis


@rule(any_of("Concat"), numerics=EXACT)
def flatten_concat(b: Builder) -> Value:
    """Join in one Concat what nested ones joined, leaving out parts of length 0."""
    axis = _axis(b.root)
    parts: list[Value | None] = []
    for part in b.root.inputs:
        inner = producer(part, "Concat")
        if inner and is_read_once(inner.outputs[0]) and _axis(inner) == axis:
            parts += inner.inputs
        elif static_size(part, axis) != 0:
            parts.append(part)
    require(parts and tuple(parts) != tuple(b.root.inputs), "no part is a Concat or empty")
    return b.like_root(*parts)


@rule(any_of("Concat"), numerics=EXACT)
def cancel_split(b: Builder, x: Value) -> Value:
    """Remove a Concat that puts back together what a Split took apart."""
    split = producer(x, "Split")
    is_whole = split is not None and tuple(split.outputs) == tuple(b.root.inputs)
    split = known(split if is_whole else None, "these are not a Split's parts")
    require(_axis(split) == _axis(b.root), "the axes differ")
    return operand(split)
