"""Slices along a free size, whose bounds tract does not clamp."""

from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import operand
from qpasses.graph.sizes import Dim, Size, dims, static_size
from qpasses.graph.slices import TO_THE_END, Window, windows
from qpasses.rewrite import (
    EXACT,
    Builder,
    any_of,
    known,
    lowering,
    require,
)

_FAR = 64
"""A Slice that ends this late is more likely a limit than a position that every input has."""


def overruns_a_free_size(node: Node) -> bool:
    """Tell whether a Slice may end beyond a free size, which tract takes for an error."""
    return any(window.step == 1 and _is_far(window.end) for window in _free_windows(node))


def overruns_a_fixed_size(node: Node) -> bool:
    """Tell whether a computed end passes a fixed size as soon as each free size is 1."""
    x = operand(node)
    return any(
        isinstance(end, Size)
        and step == 1
        and 0 < (static_size(x, axis) or 0) <= sum(end.terms.values())
        for axis, _, end, step in windows(node) or ()
    )


@lowering(any_of("Slice"), numerics=EXACT)
def slice_within_fixed_sizes(b: Builder, x: Value) -> Value:
    """Clamp the computed ends of a Slice, such as that of the window in an inverse STFT."""
    require(overruns_a_fixed_size(b.root), "no computed end is known to overrun")
    limits = [static_size(x, window.axis) or DataType.INT64.max for window in windows(b.root) or ()]
    ends = b.Min(operand(b.root, 2), limits)
    return b.like_root(x, operand(b.root, 1), ends, *b.root.inputs[3:])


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
        if size is not None and _reverses(window):
            x = b.Gather(x, b.Sub(b.Sub(size, 1), b.Range(0, size, 1)), axis=axis)
        elif size is not None and step != 1:
            low, high = (0, size) if step > 0 else (-1, b.Sub(size, 1))
            first, stop = _position(b, start, size, 0, high), _position(b, end, size, low, high)
            if step > 0:
                picks = b.Range(first, stop, step)
            else:  # Its Range does not count down from a free size.
                picks = b.Sub(first, b.Range(0, b.Sub(first, stop), -step))
            x = b.Gather(x, picks, axis=axis)
        elif size is not None and _is_far(end):
            x = b.Slice(x, [start], b.Min(b.Unsqueeze(size, axes=[0]), [end]), [axis])
        else:
            x = b.Slice(x, [start], [end], [axis], [step])
    return x


def _free_windows(node: Node) -> list[Window]:
    shape = dims(operand(node))
    taken = windows(node) if shape else None
    return [window for window in taken or () if shape and not isinstance(shape[window.axis], int)]


def _reverses(window: Window) -> bool:
    is_to_the_start = isinstance(window.end, int) and window.end <= -TO_THE_END
    return window.start == window.step == -1 and is_to_the_start


def _is_far(end: Dim) -> bool:
    """tract knows only the largest integer for the end of an axis."""
    return isinstance(end, int) and _FAR <= end < int(DataType.INT64.max)


def _position(b: Builder, bound: Dim, size: Value, low: int, high: Value) -> Value:
    """Resolve a constant bound as Slice does: a negative one counts from the end."""
    assert isinstance(bound, int)
    if abs(bound) >= TO_THE_END:
        return high if bound > 0 else b.constant(low, DataType.INT64)
    if bound < 0:
        return b.Max(b.Add(size, bound), low)
    return b.Min(high, bound)
