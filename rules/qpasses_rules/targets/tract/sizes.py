"""Arithmetic on free sizes that tract cannot follow."""

from functools import cache, reduce
from itertools import takewhile

from onnx_ir import DataType, Node, Value

from qpasses.graph.contents import contents
from qpasses.graph.elementwise import BROADCASTING, COMPARISONS, UNARY
from qpasses.graph.operators import attribute, input_at, integers, operand, producer
from qpasses.graph.sizes import Dims, Size, dims, rank, static_size
from qpasses.rewrite import (
    EXACT,
    Builder,
    Const,
    any_of,
    known,
    lowering,
    require,
)
from qpasses_rules.targets.shared.conditions import QUANTIZERS, origin

_SIZE_ARITHMETIC = (
    "Add", "Concat", "Div", "Gather", "Mul", "ReduceProd", "Reshape", "Slice", "Squeeze", "Sub",
    "Unsqueeze",
)  # fmt: skip
_READ_EVERY_INPUT = ("Add", "Concat", "Div", "Mul", "Sub")
_MAX_STEPS = 8
"""From a Range to a mask. It keeps the search out of long chains of residual sums."""


@lowering(any_of("Flatten"), numerics=EXACT)
def flatten_by_reshape(b: Builder, x: Value) -> Value:
    """Spell a Flatten out as a Reshape. In a Flatten, tract cannot multiply two free sizes."""
    axes, cut = range(known(rank(x), "the rank is unknown")), attribute(b.root, "axis")
    shape = b.Shape(x)
    sides = [[b.Gather(shape, [axis]) for axis in side] for side in (axes[:cut], axes[cut:])]
    sizes = [reduce(b.Mul, side) if side else b.constant([1], DataType.INT64) for side in sides]
    # Before opset 14 a size of 0 copies the input's at its place, so there one is worked out.
    is_literal = b.opset >= 14
    sizes[1] = sizes[1] if is_literal or cut else b.constant([-1], DataType.INT64)
    return b.Reshape(x, b.Concat(*sizes, axis=0), allowzero=1 if is_literal else None)


def multiplies_sums(reshape: Node) -> bool:
    """Tell whether two of the sizes that a Reshape makes are sums, such as `n + 1`."""
    made = _stated_sizes(reshape)[_kept_axes(reshape) :]
    sums = [size for size in made if isinstance(size, Size) and len(size.terms) > 1]
    return len(sums) > 1 and not set(sums) <= set(dims(operand(reshape)) or ())


@lowering(any_of("Reshape"), numerics=EXACT)
def reshape_by_gather(b: Builder, x: Value) -> Value:
    """Reshape by gathering a grid of positions. tract cannot multiply out two sums of sizes."""
    require(multiplies_sums(b.root), "it makes no two sizes that are sums")
    kept, stated = _kept_axes(b.root), _stated_sizes(b.root)
    require(not {0, -1} & set(stated[kept:]), "a size is left for it to work out")
    first, *others = (b.Gather(operand(b.root, 1), axis) for axis in range(kept, len(stated)))
    positions = b.Range(0, first, 1)
    for size in others:
        starts = b.Mul(*(b.Cast(factor, to=DataType.DOUBLE) for factor in (positions, size)))
        rows = b.Unsqueeze(b.Cast(starts, to=DataType.INT64), axes=[-1])
        positions = b.Add(rows, b.Range(0, size, 1))
    flat = x if rank(x) == kept + 1 else b.Reshape(x, [0] * kept + [-1])
    return b.Gather(flat, positions, axis=kept)


def _stated_sizes(reshape: Node) -> Dims:
    return contents(input_at(reshape, 1)) or ()


def _kept_axes(reshape: Node) -> int:
    """Count the leading axes that a Reshape leaves as they are."""
    pairs = zip(dims(operand(reshape)) or (), _stated_sizes(reshape), strict=False)
    return len([*takewhile(lambda pair: pair[0] == pair[1], pairs)])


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


def earlier_positions(count: Node) -> Value | None:
    """Find the Range with a limit set by data, whose length this one counts up to again."""
    cast = producer(operand(count, 1), "Cast")
    size = contents(operand(cast) if cast else operand(count, 1))
    if count.graph is None or size is None or not _counts_from_zero(count):
        return None
    for node in takewhile(lambda node: node is not count, count.graph):
        is_alike = node.op_type == "Range" and dims(node.outputs[0]) == size
        if is_alike and _counts_from_zero(node) and contents(operand(node, 1)) is None:
            return node.outputs[0]
    return None


@lowering(any_of("Range"), numerics=EXACT)
def reuse_positions(b: Builder, x: Value) -> Value:
    """Take the positions along an axis from the Range that made it.

    tract takes the length for a constant, and may count up to it before the data has set it.
    """
    positions = known(earlier_positions(b.root), "no earlier Range has set its length")
    return b.Cast(positions, to=x.dtype)


def _counts_from_zero(count: Node) -> bool:
    start, step = Const.of(operand(count)), Const.of(operand(count, 2))
    return bool(start and step and start.is_all(0) and step.is_all(1))


def compares_a_free_size(equal: Node) -> bool:
    """Tell whether an Equal may hold for some sizes. tract decides as it loads that it does not."""
    left, right = ({*(contents(side) or ())} - {-1} for side in equal.inputs)
    return bool(left and right) and any(isinstance(size, Size) for size in left ^ right)


@lowering(any_of("Equal"), numerics=EXACT)
def compare_sizes_in_double(b: Builder) -> Value:
    """Compare sizes in double, which tract does only once they are known."""
    require(compares_a_free_size(b.root), "it compares no free size")
    return b.Equal(*(b.Cast(side, to=DataType.DOUBLE) for side in b.root.inputs))


def masks_by_position(comparison: Node) -> bool:
    """Tell whether positions from a Range are compared with each other, a size or a constant."""
    sides = operand(comparison), operand(comparison, 1)
    counted = [_holds_positions(side, _MAX_STEPS) for side in sides]
    is_fixed = (
        is_counted or contents(side) for side, is_counted in zip(sides, counted, strict=True)
    )
    return any(counted) and all(is_fixed) and sides[0].dtype in (DataType.INT32, DataType.INT64)


@lowering(any_of(*COMPARISONS), numerics=EXACT)
def compare_positions_by_sign(b: Builder) -> Value:
    """Compare the sign of a difference with 0, in which tract no longer sees a formula.

    It cuts what such a mask selects into a true and a false part, and gets their sizes wrong.
    """
    require(masks_by_position(b.root), "it compares no positions with what is known of them")
    difference = b.Sub(*(b.Cast(side, to=DataType.DOUBLE) for side in b.root.inputs))
    return b.like_root(b.Sign(difference), b.constant(0, DataType.DOUBLE))


def _holds_positions(value: Value, steps: int) -> bool:
    if node := producer(value, *_SIZE_ARITHMETIC, "Cast", "Expand", "Transpose"):
        return steps > 0 and any(_holds_positions(one, steps - 1) for one in _data_inputs(node))
    return producer(value, "Range") is not None


def accumulates_sizes(cumsum: Node) -> bool:
    """tract holds whatever is cast to int64 as symbolic sizes, which its CumSum cannot add."""
    counts = operand(cumsum)
    return counts.dtype == DataType.INT64 and bool(
        origin(counts, _SIZE_ARITHMETIC, "Cast", "Shape")
    )


@lowering(any_of("CumSum"), numerics=EXACT)
def accumulate_in_double(b: Builder, x: Value) -> Value:
    """Add up int64 counts in double, which is exact up to 2^53."""
    require(x.dtype == DataType.INT64, "the type is not int64")
    sums = b.like_root(b.Cast(x, to=DataType.DOUBLE), operand(b.root, 1))
    return b.Cast(sums, to=DataType.INT64)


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
    return any(static_size(part, axis) for part in concat.inputs for axis in _to_prove(concat))


def joins_resampled_sizes(concat: Node) -> bool:
    """Tell whether the parts have free sizes that were scaled in different ways, as in a U-Net."""
    shapes = [*filter(None, map(dims, concat.inputs))]
    is_sliced = any(producer(part, "Slice") for part in concat.inputs)
    differs = any(len({shape[axis] for shape in shapes}) > 1 for axis in _to_prove(concat))
    return differs and not is_sliced and any(map(_is_resampled, filter(None, concat.inputs)))


def _to_prove(concat: Node) -> set[int]:
    """Give the axes on which the parts must agree, and on which one has a free size."""
    joined = attribute(concat, "axis") % (rank(operand(concat)) or 1)
    return set().union(*map(_free_axes, concat.inputs)) - {joined}


def _is_resampled(part: Value) -> bool:
    while source := producer(part, *UNARY, *BROADCASTING, *QUANTIZERS, "Cast", "Clip"):
        part = operand(source)
    source = part.producer()
    return source is not None and (
        source.op_type in ("Resize", "Upsample") or max(attribute(source, "strides") or [1]) > 1
    )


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
