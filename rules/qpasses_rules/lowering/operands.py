"""The quantized operands of a fused operator, and the DQ and Q that stand for them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from onnx_ir import Attr, DataType, Node, Value

from qpasses.graph.operators import input_at, operand
from qpasses.graph.quantization import is_single
from qpasses.graph.sizes import rank
from qpasses.rewrite import Builder, Const, QuantParams, known, require
from qpasses_rules.qdq.broadcast import reshaped
from qpasses_rules.qdq.parameters import optional, scalar, shape_of
from qpasses_rules.qdq.zero_points import unless_zero

FLOAT = DataType.FLOAT


class Coded(NamedTuple):
    """Integer codes, with the parameters that give them their real values."""

    codes: Value
    scale: Value
    zero_point: Value | None

    @classmethod
    def at(cls, node: Node, first: int) -> Coded:
        """Three inputs in a row."""
        return cls(operand(node, first), operand(node, first + 1), input_at(node, first + 2))

    @property
    def parameters(self) -> list[Value]:
        return [self.scale] if self.zero_point is None else [self.scale, self.zero_point]


def dequantize(b: Builder, x: Coded, axis: int = 0) -> Value:
    """A DequantizeLinear. Each parameter is one number, or a vector that runs along `axis`."""
    scale, zero_point = b.cast(x.scale, FLOAT), x.zero_point
    if all(map(is_single, x.parameters)):
        return b.dequantize(x.codes, QuantParams(scalar(b, scale), optional(b, scalar, zero_point)))
    if zero_point is not None and is_single(zero_point):
        zero_point = _stretched(b, zero_point, scale)
    elif zero_point is not None and is_single(scale):
        scale = _stretched(b, scale, zero_point)
    if axis < 0 and (axes := rank(x.codes)):
        axis += axes
    return b.dequantize(x.codes, QuantParams(scale, zero_point, axis))


def quantize(b: Builder, real: Value, scale: Value, zero_point: Value | None) -> Value:
    """A QuantizeLinear to the type of the root's output."""
    if zero_point is None:
        zero_point = b.constant(0, known(b.root.outputs[0].dtype, "the code type is unknown"))
    per_tensor = all(shape_of(parameter) in ((), (1,)) for parameter in (scale, zero_point))
    require(per_tensor, "the output is not quantized per tensor")
    return b.QuantizeLinear(real, reshaped(b, scale, [], FLOAT), scalar(b, zero_point))


def centered(b: Builder, codes: Value, zero_point: Value | None, dtype: DataType) -> Value:
    """`codes - zero_point` in a type that holds it. The two must broadcast as they are."""
    wide, offset = b.cast(codes, dtype), unless_zero(zero_point)
    if offset is None:
        return wide
    constant = Const.of(offset)
    return b.Sub(wide, b.constant(constant.array, dtype) if constant else b.cast(offset, dtype))


def attributes_except(node: Node, *names: str) -> dict[str, Attr]:
    return {name: stated for name, stated in node.attributes.items() if name not in names}


def _stretched(b: Builder, single: Value, like: Value) -> Value:
    """DequantizeLinear wants its two parameters in one shape."""
    constant, (length, *_) = Const.of(single), shape_of(like)
    if constant and isinstance(length, int):
        return b.constant(np.broadcast_to(constant.array, length))
    return b.Expand(single, b.Shape(like))
