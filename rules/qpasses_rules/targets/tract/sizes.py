"""Arithmetic on free sizes that tract cannot follow."""

from functools import reduce

from onnx_ir import DataType, Node, Value

from qpasses.graph.contents import contents
from qpasses.graph.operators import attribute, operand
from qpasses.graph.sizes import rank
from qpasses.rewrite import (
    EXACT,
    Builder,
    any_of,
    known,
    lowering,
    require,
)
from qpasses_rules.targets.shared.conditions import origin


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
