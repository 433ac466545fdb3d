"""Operands that vary along one axis at most: the scales, biases and factors of a layer."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from onnx_ir import DataType, Value

from qpasses.graph.operators import operand, producer
from qpasses.graph.quantization import is_single
from qpasses.graph.sizes import dims
from qpasses.rewrite import Builder, Const


@dataclass(frozen=True, slots=True)
class Channels:
    """The axis that holds a layer's outputs."""

    count: int
    rank: int
    axis: int

    @classmethod
    def second_axis_of(cls, x: Value) -> Self | None:
        shape = dims(x) or ()
        return cls(shape[1], len(shape), 1) if shape[1:] and isinstance(shape[1], int) else None

    def fit(self, value: Value) -> bool:
        """Whether the value broadcasts to the layer's result as one number for each channel."""
        if (shape := dims(value)) is None or len(shape) > self.rank:
            return False
        sizes = enumerate(shape, self.rank - len(shape))
        return all(size == 1 or (at, size) == (self.axis, self.count) for at, size in sizes)

    def vector(self, b: Builder, value: Value) -> Value:
        """A value that fits, as a vector with an element for every channel."""
        if (shape := dims(value) or ()) == (self.count,):
            return value
        flat = b.Reshape(value, [-1]) if len(shape) > 1 else value
        return flat if self.count in shape else b.Expand(flat, [self.count])


@dataclass(frozen=True, slots=True)
class ScaleProduct:
    """The one scale of an activation times the constant scales of a weight, in float32."""

    value: Value
    activation: Value | np.float32
    """1 where the product is a constant."""
    weight: Const

    @classmethod
    def of(cls, value: Value | None) -> Self | None:
        if value is None or value.dtype != DataType.FLOAT:
            return None
        if folded := Const.of(value):
            return cls(value, np.float32(1), folded)
        if (node := producer(value, "Mul")) is None:
            return None
        left, right = operand(node), operand(node, 1)
        for activation, other in (left, right), (right, left):
            if is_single(activation) and (weight := Const.of(other)):
                return cls(value, activation, weight)
        return None

    @property
    def is_dynamic(self) -> bool:
        return isinstance(self.activation, Value)

    def weight_operand(self, b: Builder) -> Value:
        """The weight's scales as the fused kernels take them: a scalar or a vector."""
        if len(self.weight.shape) <= 1:
            return self.weight.value
        return b.constant(self.weight.array.reshape(-1))
