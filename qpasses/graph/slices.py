"""What a Slice takes from each axis, and a Pad adds to it."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from qpasses.base.arrays import Array
from qpasses.graph.contents import contents
from qpasses.graph.operators import attribute, integers, named_input, operand
from qpasses.graph.sizes import Dim, Dims, rank

TO_THE_END = 2**31 - 1
"""An end from here up is past the last element of any axis."""


class Window(NamedTuple):
    axis: int
    """Counted from the front if the rank is known."""
    start: Dim
    end: Dim
    step: int

    @property
    def is_constant(self) -> bool:
        return isinstance(self.start, int) and isinstance(self.end, int)

    def picks(self, size: int) -> range:
        """Give the positions that a constant window takes from an axis of this size."""
        assert isinstance(self.start, int) and isinstance(self.end, int)
        # Going backwards ONNX clamps the start to 0, where Python would select nothing.
        return range(size)[max(self.start, -size) : self.end : self.step]


def listed(node: ir.Node, name: str) -> Dims | None:
    """Read a list as `integers` does, but let an element be a symbolic size."""
    value = named_input(node, name)
    return tuple(attribute(node, name, ())) if value is None else contents(value)


def pads_nothing(pad: ir.Node) -> bool:
    """Say whether a Pad certainly adds and removes nothing."""
    return set(listed(pad, "pads") or ()) == {0}


def windows(node: ir.Node) -> list[Window] | None:
    """List what a Slice takes; None if a bound is unknown, or runtimes disagree about it."""
    starts, ends = listed(node, "starts"), listed(node, "ends")
    axes, steps = integers(node, "axes"), integers(node, "steps")
    if starts is None or ends is None or axes is None or steps is None:
        return None
    count = rank(operand(node))
    axes = [axis % count if count else axis for axis in axes or range(len(starts))]
    found = list(map(Window, axes, starts, ends, steps or [1] * len(axes)))
    return None if any(map(_is_disputed, found)) else found


def sliced(array: Array, constant_windows: list[Window]) -> Array:
    for window in constant_windows:
        picks = window.picks(array.shape[window.axis])
        stop = picks.stop if picks.stop >= 0 else None
        part = slice(picks.start, stop, picks.step) if picks else slice(0)
        array = array[(slice(None),) * window.axis + (part,)]
    return array


def _is_disputed(window: Window) -> bool:
    """Backwards to the largest integer: ONNX takes nothing, onnxruntime everything."""
    far = isinstance(window.end, int) and window.end >= TO_THE_END
    return window.step == 0 or (window.step < 0 and far)
