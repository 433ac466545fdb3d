"""What a model declares about each input, with the caller's shapes applied."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import onnx
import onnx_ir as ir

from qpasses.options import Options
from qpasses.validation.program import Program

Shape: TypeAlias = tuple[int | str, ...]
"""Numbers and names. An unnamed size is blank."""

_PLACEHOLDERS = frozenset({"?", "*", "-1", "None", "unk", "unknown", "dynamic"})


@dataclass(frozen=True)
class Declared:
    name: str
    dtype: ir.DataType
    """UNDEFINED for anything but a tensor, or a sequence or optional of them."""
    shape: Shape | None
    is_sequence: bool = False

    @classmethod
    def of(cls, name: str, stated: onnx.TypeProto, dims: Mapping[str, int]) -> Declared:
        if stated.HasField("optional_type"):
            stated = stated.optional_type.elem_type
        is_sequence = stated.HasField("sequence_type")
        tensor = (stated.sequence_type.elem_type if is_sequence else stated).tensor_type
        shape = tuple(_size(one, dims) for one in tensor.shape.dim)
        known = tensor.HasField("shape")
        return cls(name, ir.DataType(tensor.elem_type), shape if known else None, is_sequence)

    def __str__(self) -> str:
        tensor = self.dtype.name.lower() + ("" if self.shape is None else spell(self.shape))
        return f"a sequence of {tensor}" if self.is_sequence else tensor


def declared_inputs(program: Program, options: Options) -> dict[str, Declared]:
    """A shape given for one input also fixes the named sizes that it shares with others."""
    dims = dict(options.dims)
    for name in options.input_shapes.keys() & program.inputs.keys():
        shape = Declared.of(name, program.inputs[name], {}).shape or ()
        for size, given in zip(shape, options.input_shapes[name], strict=False):
            if size and isinstance(size, str) and isinstance(given, int) and given >= 0:
                dims[size] = given
    found = {name: Declared.of(name, stated, dims) for name, stated in program.inputs.items()}
    for name in options.input_shapes.keys() & found.keys():
        fixed = tuple(_given(size) for size in options.input_shapes[name])
        found[name] = Declared(name, found[name].dtype, fixed, found[name].is_sequence)
    return found


def spell(shape: Sequence[int | str]) -> str:
    return f"[{','.join(str(size) or '?' for size in shape)}]"


def _given(size: int | str) -> int | str:
    return size if isinstance(size, str) or size >= 0 else ""


def _size(stated: onnx.TensorShapeProto.Dimension, dims: Mapping[str, int]) -> int | str:
    if stated.HasField("dim_value"):
        return _given(stated.dim_value)
    name = stated.dim_param
    return dims.get(name, "" if name in _PLACEHOLDERS else name)
