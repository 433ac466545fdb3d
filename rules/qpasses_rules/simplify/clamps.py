"""Relu, Clip, Min and Max, one after another."""

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.graph.clamps import clamp_bounds
from qpasses.graph.operators import operand
from qpasses.graph.structure import is_read_once
from qpasses.rewrite import EXACT, ROUNDING, Builder, Const, known, require, rule


@rule(
    lambda op, x: op.Clip(
        op.Clip(x, _allow_other_inputs=True, _outputs=["clamped"]), _allow_other_inputs=True
    ),
    lambda op, x: op.Clip(op.Relu(x, _outputs=["clamped"]), _allow_other_inputs=True),
    lambda op, x: op.Relu(op.Clip(x, _allow_other_inputs=True, _outputs=["clamped"])),
    numerics=EXACT,
)
def merge_clips(b: Builder, x: Value, clamped: Node) -> Value:
    """Clamp once where a Clip follows or precedes another Clip or a Relu.

    The bounds of the first are clamped by the second, which is right even if the two ranges do
    not meet.
    """
    require(is_read_once(operand(b.root)), "the first clamp has other readers")
    dtype = known(x.dtype, "the type is unknown")
    # A Clip without a bound stops at the largest finite number.
    widest = np.array([dtype.min, dtype.max], dtype.numpy()).tolist()
    first, (low, high) = (
        known(clamp_bounds(node, absent=tuple(widest)), "a bound is not constant")
        for node in (clamped, b.root)
    )
    low, high = (min(max(bound, low), high) for bound in (min(first), first[1]))
    return b.Clip(x, min=low, max=high)


@rule(
    lambda op, x, low, high: op.Min(op.Max(x, low), high),
    lambda op, x, low, high: op.Max(op.Min(x, high), low),
    numerics=ROUNDING,
)
def min_max_to_clip(b: Builder, x: Value, low: Const, high: Const) -> Value:
    """Replace a Max and a Min with scalar constants by a Clip, but for the sign of a zero."""
    require(is_read_once(operand(b.root)), "the first clamp has other readers")
    scalars = low.shape == high.shape == () and x.dtype == DataType.FLOAT
    require(scalars and low.array <= high.array, "the bounds are not an interval of float32")
    return b.Clip(x, min=low.array.item(), max=high.array.item())


@rule(
    lambda op, x, first, second: op.Min(op.Min(x, first), second),
    lambda op, x, first, second: op.Max(op.Max(x, first), second),
    numerics=ROUNDING,
)
def merge_limits(b: Builder, x: Value, first: Const, second: Const) -> Value:
    """Keep the tighter of two Min or two Max with scalar constants, but for the sign of a zero."""
    require(is_read_once(operand(b.root)), "the first clamp has other readers")
    require(first.shape == second.shape == (), "a limit is not a scalar")
    tighter = np.minimum if b.root.op_type == "Min" else np.maximum
    return b.like_root(x, tighter(first.array, second.array))
