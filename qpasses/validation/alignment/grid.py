"""The numbers that a value's integer codes stand for."""

from __future__ import annotations

from typing import NamedTuple

import ml_dtypes
import numpy as np
from onnx.helper import tensor_dtype_to_np_dtype

from qpasses.base.arrays import Array
from qpasses.ops import Trait
from qpasses.runtime.program import Node, Program
from qpasses.runtime.tensors import element_type


class Grid(NamedTuple):
    """The numbers that integer codes with one scale can stand for."""

    scale: float
    zero_point: int
    lowest: int
    highest: int

    @classmethod
    def of(cls, scale: Array | None, zero_point: Array | None) -> Grid | None:
        if scale is None or zero_point is None or scale.size != 1 or zero_point.size != 1:
            return None
        if not element_type(zero_point).is_integer() or not 0 < scale.item() < np.inf:
            return None
        limits = ml_dtypes.iinfo(zero_point.dtype)  # type: ignore[no-untyped-call]
        return cls(float(scale.item()), int(zero_point.item()), int(limits.min), int(limits.max))

    @classmethod
    def written_by(cls, node: Node, program: Program) -> Grid | None:
        """Give the grid of a node's result, if that is stored in the model."""
        if not node.definition.result_parameters:
            return None
        scale, zero_point = map(node.input, node.definition.result_parameters)
        implied = np.zeros((), tensor_dtype_to_np_dtype(node.attribute("output_dtype") or 2))
        return cls.of(program.array(scale), program.array(zero_point) if zero_point else implied)

    @classmethod
    def behind(cls, name: str, program: Program) -> Grid | None:
        """Give the grid of codes, seen through the nodes that move or pick them."""
        node = program.producers.get(name)
        while node and (node.definition.has(Trait.MOVES_DATA) or node.op.endswith("MaxPool")):
            node = program.producers.get(node.input(0))
        return cls.written_by(node, program) if node else None

    @classmethod
    def spanning(cls, array: Array) -> Grid | None:
        """Give the grid that dynamic quantization picks."""
        low, high = min(float(array.min()), 0.0), max(float(array.max()), 0.0)
        scale = (high - low) / 255
        return cls(scale, round(-low / scale), 0, 255) if 0 < scale < np.inf else None

    @property
    def range(self) -> tuple[float, float]:
        return (
            (self.lowest - self.zero_point) * self.scale,
            (self.highest - self.zero_point) * self.scale,
        )

    def codes(self, array: Array) -> Array:
        rounded = np.rint(array.astype(np.float32, copy=False) / np.float32(self.scale))
        codes: Array = np.clip(rounded + self.zero_point, self.lowest, self.highest)
        return codes

    def numbers(self, codes: Array) -> Array:
        return (codes.astype(np.float32) - self.zero_point) * np.float32(self.scale)
