"""What a model declares about each input."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

import onnx
import onnx_ir as ir

from qpasses.graph.sizes import PLACEHOLDERS
from qpasses.runtime.program import Program

Shape: TypeAlias = tuple[int | str, ...]
"""Numbers and names. An unnamed size is blank."""


@dataclass(frozen=True)
class Declared:
    name: str
    dtype: ir.DataType
    """UNDEFINED for anything but a tensor, or a sequence or optional of them."""
    shape: Shape | None
    is_sequence: bool = False
    key_type: ir.DataType | None = None
    """Set for a map, whose values have `dtype`."""

    @classmethod
    def of(cls, name: str, stated: onnx.TypeProto) -> Declared:
        if stated.HasField("optional_type"):
            stated = stated.optional_type.elem_type
        if stated.HasField("map_type"):
            values = stated.map_type.value_type.tensor_type.elem_type
            return cls(
                name, ir.DataType(values), (), key_type=ir.DataType(stated.map_type.key_type)
            )
        is_sequence = stated.HasField("sequence_type")
        tensor = (stated.sequence_type.elem_type if is_sequence else stated).tensor_type
        shape = tuple(_size(one) for one in tensor.shape.dim)
        known = tensor.HasField("shape")
        return cls(name, ir.DataType(tensor.elem_type), shape if known else None, is_sequence)

    def admits(self, shape: Sequence[int | str]) -> bool:
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(
            isinstance(mine, str) or mine == other
            for mine, other in zip(self.shape, shape, strict=True)
        )

    def __str__(self) -> str:
        tensor = self.dtype.name.lower() + ("" if self.shape is None else spell(self.shape))
        return f"a sequence of {tensor}" if self.is_sequence else tensor


@lru_cache(maxsize=8)
def declared_inputs(program: Program) -> dict[str, Declared]:
    return {name: Declared.of(name, stated) for name, stated in program.inputs.items()}


def free_axes(program: Program) -> dict[str, list[int]]:
    """Give the free axes of each required input that has any."""
    axes = {
        name: [axis for axis, size in enumerate(declared.shape or ()) if isinstance(size, str)]
        for name, declared in declared_inputs(program).items()
        if name not in program.defaults
    }
    return {name: free for name, free in axes.items() if free}


def spell(shape: Sequence[int | str]) -> str:
    return f"[{','.join(str(size) or '?' for size in shape)}]"


def _size(stated: onnx.TensorShapeProto.Dimension) -> int | str:
    if stated.HasField("dim_value"):
        return stated.dim_value if stated.dim_value >= 0 else ""
    return "" if stated.dim_param in PLACEHOLDERS else stated.dim_param
