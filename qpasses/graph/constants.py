"""Constants that no caller can override."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from qpasses.base.arrays import Array

_MAX_DENSIFIED_BYTES = 16 * 1024


def is_constant(value: ir.Value) -> bool:
    """Say whether a value is an initializer that no caller can override through an input.

    Nor does a large sparse one count: to read it is to fill it in, in memory and then in the file.
    """
    tensor = value.const_value
    if tensor is None or value.is_graph_input():
        return False
    return type(tensor) is not ir.LazyTensor or tensor.nbytes <= _MAX_DENSIFIED_BYTES


@dataclass(frozen=True)
class Const:
    """A constant value. Its data stays on disk until `array` is read."""

    value: ir.Value
    tensor: ir.TensorProtocol

    @classmethod
    def of(cls, value: ir.Value | None) -> Const | None:
        if value is None or not is_constant(value):
            return None
        assert value.const_value is not None
        return cls(value, value.const_value)

    @cached_property
    def array(self) -> Array:
        return self.tensor.numpy()

    @property
    def dtype(self) -> ir.DataType:
        return self.tensor.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape.numpy())

    @property
    def size(self) -> int:
        return self.tensor.size

    def is_all(self, number: float) -> bool:
        """Say whether every element equals the number exactly."""
        return bool((self.array == number).all())
