"""Scale, zero point, axis and block of a quantized tensor."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from qpasses.base.arrays import Array
from qpasses.graph.constants import Const
from qpasses.graph.operators import attribute, input_at, operand, producer
from qpasses.graph.sizes import dims
from qpasses.ops import MICROSOFT

QUANTIZE = ("QuantizeLinear", f"{MICROSOFT}.QuantizeLinear")
DEQUANTIZE = ("DequantizeLinear", f"{MICROSOFT}.DequantizeLinear")


def is_single(value: ir.Value | None) -> bool:
    """Say whether a parameter is one number: a scalar, or a vector of one element."""
    return dims(value) in ((), (1,))


def code_type(node: ir.Node) -> ir.DataType | None:
    """Give the type that a QuantizeLinear writes or a DequantizeLinear reads."""
    if node.op_type == "DequantizeLinear":
        return operand(node).dtype
    if (zero_point := input_at(node, 2)) is not None:
        return zero_point.dtype
    return ir.DataType(attribute(node, "output_dtype", 0) or ir.DataType.UINT8)


def has_own_precision(quantize: ir.Node) -> bool:
    """Say whether a QuantizeLinear divides in another type than that of its scale."""
    return attribute(quantize, "precision", 0) not in (0, operand(quantize, 1).dtype)


def flipped(codes: Array) -> Array:
    """int8 plus 128 as uint8, or uint8 less 128 as int8: either way the top bit changes."""
    other = np.uint8 if codes.dtype == np.int8 else np.int8
    return np.asarray(codes.view(np.uint8) ^ np.uint8(128)).view(other)


@dataclass(frozen=True, slots=True)
class QuantParams:
    """`real = (code - zero_point) * scale`. A missing zero point is 0 for every type."""

    scale: ir.Value
    zero_point: ir.Value | None = None
    axis: int = 1
    block_size: int = 0

    @classmethod
    def of(cls, node: ir.Node) -> QuantParams:
        """Read a QuantizeLinear or DequantizeLinear of either domain."""
        axis, block_size = attribute(node, "axis", 1), attribute(node, "block_size", 0)
        return cls(operand(node, 1), input_at(node, 2), axis, block_size)

    @property
    def per_tensor(self) -> bool:
        """Say whether there is one scale. If so `axis` means nothing, and may be out of range."""
        return not self.block_size and is_single(self.scale)

    @property
    def attributes(self) -> dict[str, Any]:
        """Give the attributes that state this layout on a new node."""
        if self.per_tensor:
            return {}
        return {"axis": self.axis, "block_size": self.block_size or None}

    @property
    def constant_scale(self) -> Array | None:
        constant = Const.of(self.scale)
        return constant.array if constant else None

    @property
    def constant_zero_point(self) -> Array | None:
        """Give a constant zero point, as int64 for integer codes; a scalar 0 if it is absent."""
        if self.zero_point is None:
            return _ZERO
        if (constant := Const.of(self.zero_point)) is None:
            return None
        return constant.array.astype("int64" if constant.dtype.is_integer() else "float32")


_ZERO = ir.tensor(0, dtype=ir.DataType.INT64).numpy()


@dataclass(frozen=True, slots=True)
class Dequantized:
    """A float value that a DequantizeLinear of either domain computes."""

    value: ir.Value
    node: ir.Node
    codes: ir.Value
    params: QuantParams

    @classmethod
    def of(cls, value: ir.Value | None) -> Dequantized | None:
        if value is None or (node := producer(value, *DEQUANTIZE)) is None:
            return None
        return cls(value, node, operand(node), QuantParams.of(node))


@dataclass(frozen=True, slots=True)
class Quantized:
    """Codes that a QuantizeLinear of either domain computes."""

    value: ir.Value
    node: ir.Node
    source: ir.Value
    params: QuantParams

    @classmethod
    def of(cls, value: ir.Value | None) -> Quantized | None:
        if value is None or (node := producer(value, *QUANTIZE)) is None:
            return None
        return cls(value, node, operand(node), QuantParams.of(node))
