"""The elements of the small integer tensors that shape arithmetic works on."""

from __future__ import annotations

import onnx_ir as ir

from qpasses.graph.constants import Const
from qpasses.graph.sizes import Dims

MAX_ELEMENTS = 64
"""Longer tensors are data rather than shapes, and are not followed."""

TRACKED_TYPES = frozenset({ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL})

_KEY = "qpasses.contents"


def contents(value: ir.Value | None) -> Dims | None:
    """Give the elements in row-major order, as numbers or symbolic sizes; None if unknown."""
    if value is None or value.dtype not in TRACKED_TYPES:
        return None
    if (constant := Const.of(value)) is not None and _KEY not in value.meta:
        small = constant.size <= MAX_ELEMENTS
        set_contents(value, tuple(map(int, constant.array.flat)) if small else None)
    known: Dims | None = value.meta.get(_KEY)
    return known


def set_contents(value: ir.Value, elements: Dims | None) -> None:
    value.meta[_KEY] = elements
