"""Keep a shape, or reach one in a single node."""

from onnx_ir import Value

from qpasses.graph.inference.symbols import at_least
from qpasses.graph.sizes import Dim, Dims, dims, same_dims
from qpasses.rewrite import Builder


def keeps_shape(b: Builder, x: Value) -> bool:
    """Say whether the root's result certainly has the shape of `x`."""
    return same_dims(x, b.root.outputs[0])


def constant_target(before: Dims | None, after: Dims) -> list[int] | None:
    """Spell a Reshape target in numbers: 0 copies a size, and -1 takes what is left.

    A -1 beside a size that may be 0 could not be worked out for an empty tensor.
    """
    target = [spell_size(size, before[axis:] if before else ()) for axis, size in enumerate(after)]
    others = [size for size, number in zip(after, target, strict=True) if number != -1]
    if len(others) == len(after):
        return target
    solvable = len(others) == len(after) - 1 and all(at_least(size, 1) for size in others)
    return target if solvable else None


def spell_size(size: Dim, from_here: Dims) -> int:
    """Spell one size of a target, given the input's sizes from that axis on."""
    if isinstance(size, int) and size > 0:
        return size
    return 0 if from_here[:1] == (size,) else -1


def reshape_to(b: Builder, x: Value, after: Dims) -> Value | None:
    """Give `x` this shape, in one node at most, which reads no other computed value."""
    before = dims(x)
    if before == after:
        return x
    # onnxruntime has a Reshape of float8, but no Squeeze or Unsqueeze.
    is_float8 = x.dtype is not None and x.dtype.is_floating_point() and x.dtype.bitwidth == 8
    if before is not None and not is_float8:
        if axes := _added_ones(before, after):
            return b.Unsqueeze(x, axes=axes)
        if axes := _added_ones(after, before):
            return b.Squeeze(x, axes=axes)
    target = constant_target(before, after)
    return None if target is None else b.Reshape(x, target)


def _added_ones(short: Dims, long: Dims) -> list[int] | None:
    """Give the axes of `long` to leave out, if leaving out ones gives `short`."""
    rest, axes = list(short), []
    for axis, size in enumerate(long):
        if rest and rest[0] == size:
            del rest[0]
        elif size == 1:
            axes.append(axis)
        else:
            return None
    return None if rest else axes
