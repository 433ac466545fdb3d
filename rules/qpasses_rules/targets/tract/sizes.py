"""Arithmetic on free sizes that tract cannot follow."""

from functools import reduce
from itertools import count

from onnx_ir import DataType, Model, Node, Shape, SymbolicDim, Value

from qpasses.graph.contents import contents
from qpasses.graph.operators import attribute, operand
from qpasses.graph.sizes import PLACEHOLDERS, Dim, dims, rank
from qpasses.graph.slices import TO_THE_END, Window, windows
from qpasses.rewrite import (
    EXACT,
    Builder,
    any_of,
    known,
    lowering,
    require,
)
from qpasses_rules.targets.shared.conditions import origin

_FAR = 64
"""A Slice that ends this late is more likely a limit than a position that every input has."""


@lowering(any_of("Flatten"), numerics=EXACT)
def flatten_by_reshape(b: Builder, x: Value) -> Value:
    """Spell a Flatten out as a Reshape. In a Flatten, tract cannot multiply two free sizes."""
    axes, cut = range(known(rank(x), "the rank is unknown")), attribute(b.root, "axis")
    shape = b.Shape(x)
    sides = [[b.Gather(shape, [axis]) for axis in side] for side in (axes[:cut], axes[cut:])]
    sizes = [reduce(b.Mul, side) if side else b.constant([1], DataType.INT64) for side in sides]
    return b.Reshape(x, b.Concat(*sizes, axis=0), allowzero=1 if b.opset >= 14 else None)


def scales_positions(product: Node) -> bool:
    """Whether a Mul takes positions from a Range times a free size, to index a flattened tensor."""
    positions = origin(operand(product), ("Reshape", "Unsqueeze"), "Range")
    size = contents(operand(product, 1))
    is_free = size is not None and len(size) == 1 and not isinstance(size[0], int)
    return is_free and positions is not None and contents(operand(positions)) == (0,)


@lowering(any_of("Mul"), numerics=EXACT)
def multiply_positions_in_double(b: Builder, x: Value) -> Value:
    """Multiply positions by a size in double, which holds the offset of any element exactly.

    tract takes a size for a symbol, and tries to evaluate it as it simplifies the product.
    """
    require(scales_positions(b.root), "it does not multiply positions by a size")
    product = b.Mul(*(b.Cast(one, to=DataType.DOUBLE) for one in b.root.inputs))
    return b.Cast(product, to=x.dtype)


def overruns_a_free_size(node: Node) -> bool:
    """Tell whether a Slice may end beyond a free size, which tract takes for an error."""
    return any(window.step == 1 and _is_far(window.end) for window in _free_windows(node))


def strides_a_free_size(node: Node) -> bool:
    return any(window.step != 1 for window in _free_windows(node))


@lowering(any_of("Slice"), numerics=EXACT)
def slice_within_free_sizes(b: Builder, x: Value) -> Value:
    """Clamp the end of a Slice to a free size, and take a stride along one by Gather."""
    taken = known(windows(b.root), "a bound is unknown")
    free = _free_windows(b.root)
    require(overruns_a_free_size(b.root) or strides_a_free_size(b.root), "tract can follow it")
    require(all(window.is_constant for window in taken), "a bound is computed")
    for window in taken:
        axis, start, end, step = window
        size = b.Gather(b.Shape(x), axis) if window in free else None
        if size is not None and step != 1:
            low, high = (0, size) if step > 0 else (-1, b.Sub(size, 1))
            first, stop = _position(b, start, size, 0, high), _position(b, end, size, low, high)
            x = b.Gather(x, b.Range(first, stop, step), axis=axis)
        elif size is not None and _is_far(end):
            x = b.Slice(x, [start], b.Min(b.Unsqueeze(size, axes=[0]), [end]), [axis])
        else:
            x = b.Slice(x, [start], [end], [axis], [step])
    return x


def name_free_sizes(model: Model) -> None:
    """Give each free size of an input a name, without which tract cannot load the model.

    The names that outputs declare go, since tract would have to prove them equal to what it infers.
    """
    taken = {str(size) for value in model.graph.inputs for size in value.shape or ()}
    fresh = (name for number in count() if (name := f"size_{number}") not in taken)
    for value in model.graph.inputs:
        if value.shape is not None:
            sizes = [next(fresh) if _is_unnamed(size) else size for size in value.shape]
            value.shape = Shape(sizes)
    for value in model.graph.outputs:
        if value.shape is not None and not value.is_graph_input():
            fixed = (isinstance(size, int) and size >= 0 for size in value.shape)
            value.shape = Shape(s if f else None for s, f in zip(value.shape, fixed, strict=True))


def _is_unnamed(size: int | SymbolicDim) -> bool:
    return size < 0 if isinstance(size, int) else size.value in PLACEHOLDERS


def _free_windows(node: Node) -> list[Window]:
    shape = dims(operand(node))
    taken = windows(node) if shape else None
    return [window for window in taken or () if shape and not isinstance(shape[window.axis], int)]


def _is_far(end: Dim) -> bool:
    """tract knows only the largest integer for the end of an axis."""
    return isinstance(end, int) and _FAR <= end < DataType.INT64.max


def _position(b: Builder, bound: Dim, size: Value, low: int, high: Value) -> Value:
    """Resolve a constant bound as Slice does: a negative one counts from the end."""
    assert isinstance(bound, int)
    if abs(bound) >= TO_THE_END:
        return high if bound > 0 else b.constant(low, DataType.INT64)
    if bound < 0:
        return b.Max(b.Add(size, bound), low)
    return b.Min(high, bound)
