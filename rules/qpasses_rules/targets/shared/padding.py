"""Pad, for the amounts and modes that a runtime's own kernel lacks."""

from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import attribute, input_at, integers
from qpasses.graph.sizes import Size, is_nonnegative, rank
from qpasses.graph.slices import listed
from qpasses.rewrite import EXACT, Builder, any_of, known, lowering, require


def has_computed_amounts(pad: Node) -> bool:
    return integers(pad, "pads") is None


def may_crop_by_a_size(pad: Node) -> bool:
    """Tell whether an amount such as `n - 5` is negative for some sizes."""
    amounts = listed(pad, "pads") or ()
    return any(isinstance(amount, Size) and not is_nonnegative(amount + 1) for amount in amounts)


def wraps(pad: Node) -> bool:
    return bool(attribute(pad, "mode") == "wrap")


@lowering(any_of("Pad"), numerics=EXACT)
def pad_by_gather(b: Builder, x: Value) -> Value:
    """Write a Pad as a Gather along each axis that it may change.

    Positions beyond the ends are brought back inside, or onto a border of one fill value.
    """
    mode, stated = attribute(b.root, "mode"), listed(b.root, "pads")
    require(mode != "constant" or has_computed_amounts(b.root), "it adds a fixed border")
    only_adds = stated and all(map(is_nonnegative, stated))
    require(only_adds or not wraps(b.root), "it may crop before it wraps around")
    amounts = input_at(b.root, 1) or b.constant(stated, DataType.INT64)
    axes = known(integers(b.root, "axes"), "the axes are not constant")
    count = known(rank(x), "the rank is unknown")
    axes = [axis % count for axis in axes or range(count)]
    shape = b.Shape(x)
    for at, axis in enumerate(axes):
        if stated and stated[at] == stated[at + len(axes)] == 0:
            continue
        before, after = b.Gather(amounts, at), b.Gather(amounts, at + len(axes))
        size = b.Gather(shape, axis)
        if mode == "constant":
            border = [int(other == axis) for other in range(count)] * 2
            x = b.Pad(x, border, input_at(b.root, 2))
            before, after, size = b.Sub(before, 1), b.Sub(after, 1), b.Add(size, 2)
        positions, last = b.Range(b.Sub(0, before), b.Add(size, after), 1), b.Sub(size, 1)
        if mode == "reflect":
            positions = b.Sub(last, b.Abs(b.Sub(last, b.Abs(positions))))
        elif mode == "wrap":
            positions = b.Mod(b.Add(positions, b.Mul(before, size)), size)
        else:
            positions = b.Min(b.Max(positions, 0), last)
        x = b.Gather(x, positions, axis=axis)
    return x
