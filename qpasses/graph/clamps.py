"""The range that a Relu or Clip keeps."""

from __future__ import annotations

from math import inf, isnan

import onnx_ir as ir

from qpasses.graph.constants import Const
from qpasses.graph.operators import attribute


def clamp_bounds(
    clamp: ir.Node, absent: tuple[float, float] = (-inf, inf)
) -> tuple[float, float] | None:
    """Give a clamp's constant bounds, or None. A bound that is left out comes from `absent`."""
    if clamp.op_type == "Relu":
        return 0.0, inf
    bounds = [attribute(clamp, "min", absent[0]), attribute(clamp, "max", absent[1])]
    for side, value in enumerate(clamp.inputs[1:]):
        if value is not None:
            if (constant := Const.of(value)) is None or constant.size != 1:
                return None
            bounds[side] = constant.array.item()
    return None if any(map(isnan, bounds)) else (bounds[0], bounds[1])
