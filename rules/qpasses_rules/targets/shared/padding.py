"""Pad by amounts that are known only at run time."""

from onnx_ir import Node, Value

from qpasses.graph.contents import contents
from qpasses.graph.operators import attribute, input_at, integers, operand
from qpasses.graph.sizes import rank
from qpasses.rewrite import EXACT, Builder, any_of, known, lowering, require


def has_computed_amounts(pad: Node) -> bool:
    return integers(pad, "pads") is None


@lowering(any_of("Pad"), numerics=EXACT)
def pad_by_gather(b: Builder, x: Value) -> Value:
    """Write a Pad by computed amounts as a Gather along each axis that it may change.

    Positions beyond the ends are brought back inside, or onto a border of one fill value.
    """
    require(has_computed_amounts(b.root), "the amounts are constant")
    mode, amounts = attribute(b.root, "mode"), operand(b.root, 1)
    require(mode != "wrap", "it wraps around")
    axes = known(integers(b.root, "axes"), "the axes are not constant")
    count = known(rank(x), "the rank is unknown")
    axes = [axis % count for axis in axes or range(count)]
    stated, shape = contents(amounts), b.Shape(x)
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
        else:
            positions = b.Min(b.Max(positions, 0), last)
        x = b.Gather(x, positions, axis=axis)
    return x
