"""Arithmetic on free sizes that tract cannot follow."""

from functools import cache, reduce

from onnx_ir import DataType, Node, Value

from qpasses.graph.contents import contents
from qpasses.graph.operators import attribute, integers, operand, producer
from qpasses.graph.sizes import dims, rank, static_size
from qpasses.rewrite import (
    EXACT,
    Builder,
    Const,
    any_of,
    known,
    lowering,
    require,
)
from qpasses_rules.targets.shared.conditions import origin

_SIZE_ARITHMETIC = (
    "Add", "Concat", "Div", "Gather", "Mul", "ReduceProd", "Reshape", "Slice", "Squeeze", "Sub",
    "Unsqueeze",
)  # fmt: skip
_READ_EVERY_INPUT = ("Add", "Concat", "Div", "Mul", "Sub")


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
    product = b.Mul(*(b.Cast(factor, to=DataType.DOUBLE) for factor in b.root.inputs))
    return b.Cast(product, to=x.dtype)


def widens_sizes(cast: Node) -> bool:
    """Tell whether a Cast to int64 ends arithmetic on sizes in int32, as TensorFlow writes it."""
    narrow = operand(cast)
    is_widening = (narrow.dtype, attribute(cast, "to")) == (DataType.INT32, DataType.INT64)
    return is_widening and not Const.of(narrow) and _is_made_of_sizes(narrow)


@lowering(any_of("Cast"), numerics=EXACT)
def compute_sizes_in_int64(b: Builder, x: Value) -> Value:
    """Do arithmetic on sizes in int64. In int32 tract no longer knows them for sizes."""
    require(widens_sizes(b.root), "it does not widen arithmetic on sizes")

    @cache
    def widened(value: Value) -> Value:
        if constant := Const.of(value):
            return b.constant(constant.array, DataType.INT64)
        node = value.producer()
        assert node is not None
        if node.op_type == "Cast":
            return operand(node)
        data = _data_inputs(node)
        return b.like(node, *map(widened, data), *node.inputs[len(data) :])

    return widened(x)


def joins_free_to_fixed(concat: Node) -> bool:
    """Tell whether the parts of a Concat agree on an axis only if a free size has one value."""
    joined = attribute(concat, "axis") % (rank(operand(concat)) or 1)
    free = set().union(*map(_free_axes, concat.inputs)) - {joined}
    return any(static_size(part, axis) for part in concat.inputs for axis in free)


@lowering(any_of("Concat"), numerics=EXACT)
def fix_concatenated_sizes(b: Builder, x: Value) -> Value:
    """Slice each part of a Concat to the sizes that the others have, and that it must have too.

    That changes nothing, but tract loads a Concat only if it can prove those sizes equal.
    """
    parts = [part for part in b.root.inputs if part is not None]
    shapes = [known(dims(part), "the rank is unknown") for part in parts]
    joined = attribute(b.root, "axis") % len(shapes[0])
    for axis, sizes in enumerate(zip(*shapes, strict=True)):
        wanted = next((size for size in sizes if isinstance(size, int)), sizes[0])
        for at, size in enumerate(sizes):
            if axis != joined and size != wanted:
                end = [wanted] if isinstance(wanted, int) else b.Gather(b.Shape(x), [axis])
                parts[at] = b.Slice(parts[at], [0], end, [axis])
    require(b.nodes, "the sizes are known to agree")
    return b.like_root(*parts)


def _is_made_of_sizes(value: Value) -> bool:
    if cast := producer(value, "Cast"):
        return operand(cast).dtype == DataType.INT64 and contents(operand(cast)) is not None
    if node := producer(value, *_SIZE_ARITHMETIC):
        return all(map(_is_made_of_sizes, _data_inputs(node)))
    return Const.of(value) is not None


def _data_inputs(node: Node) -> list[Value]:
    count = len(node.inputs) if node.op_type in _READ_EVERY_INPUT else 1
    return [operand(node, position) for position in range(count)]


def _free_axes(part: Value | None) -> set[int]:
    """Give the axes whose size is free, and has not been sliced to fit."""
    axes = {axis for axis, size in enumerate(dims(part) or ()) if not isinstance(size, int)}
    while cut := producer(part, "Slice"):
        axes -= {axis % (rank(part) or 1) for axis in integers(cut, "axes") or ()}
        part = operand(cut)
    return axes
