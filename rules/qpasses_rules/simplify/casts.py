"""Casts that change nothing, and chains of them."""

from operator import le

import numpy as np
from onnx_ir import DataType, Node, Tensor, Value

from qpasses.graph.operators import attribute, operand
from qpasses.rewrite import EXACT, Builder, known, require, rule
from qpasses_rules.simplify.evaluation import cast

_FLOATS = {
    DataType.FLOAT16: (5, 11),
    DataType.BFLOAT16: (8, 8),
    DataType.FLOAT: (8, 24),
    DataType.DOUBLE: (11, 53),
}
"""The bits of the exponent and of the significand."""


def holds(wide: DataType, narrow: DataType) -> bool:
    """Say whether a Cast from `narrow` to `wide` keeps every value."""
    if narrow == DataType.BOOL:
        return wide == narrow or wide in _FLOATS or wide.is_integer()
    if narrow.is_integer() and wide.is_integer():
        return bool(wide.min <= narrow.min and narrow.max <= wide.max)
    if wide not in _FLOATS:
        return False
    if narrow.is_integer():
        return narrow.bitwidth <= _FLOATS[wide][1]
    return narrow in _FLOATS and all(map(le, _FLOATS[narrow], _FLOATS[wide]))


@rule(lambda op, x: op.Cast(x), numerics=EXACT)
def drop_cast(b: Builder, x: Value) -> Value:
    """Remove a Cast to the type that its input has."""
    require(x.dtype == attribute(b.root, "to"), "the type may change")
    return x


@rule(lambda op, x, example: op.CastLike(x, example), numerics=EXACT)
def cast_like_to_cast(b: Builder, x: Value, example: Value) -> Value:
    """Name the type of a CastLike, so that it no longer reads its example."""
    return b.Cast(x, to=known(example.dtype, "the type is unknown"), **b.root.attributes)


@rule(lambda op, x: op.Cast(op.Cast(x)), numerics=EXACT)
def merge_casts(b: Builder, x: Value) -> Value:
    """Skip a Cast to a type that holds every value of its input.

    Integers wrap around and floats do not, so a detour from integer to integer by way of a float
    goes only if the last type holds every value too.
    """
    first, middle = known(x.dtype, "the type is unknown"), operand(b.root).dtype
    last = DataType(attribute(b.root, "to"))
    require(middle and holds(middle, first), "the first Cast may lose something")
    wraps = middle in _FLOATS and first.is_integer() and last.is_integer()
    require(not wraps or holds(last, first), "the direct Cast would wrap around")
    require(_is_common(first) and _is_common(last), "runtimes may lack the direct Cast")
    return x if first == last else b.like_root(x)


@rule(lambda op, shape: op.Cast(op.ConstantOfShape(shape, _outputs=["fill"])), numerics=EXACT)
def cast_into_fill(b: Builder, shape: Value, fill: Node) -> Value:
    """Fill a tensor with a number of the final type, instead of casting every element."""
    stated = attribute(fill, "value")
    number = np.zeros(1, np.float32) if stated is None else stated.numpy()
    converted = known(cast(b.root, number), "the runtime decides how it is rounded")
    return b.ConstantOfShape(shape, value=Tensor(converted))


def _is_common(dtype: DataType) -> bool:
    return dtype in (*_FLOATS, DataType.BOOL) or (dtype.is_integer() and dtype.bitwidth >= 8)
