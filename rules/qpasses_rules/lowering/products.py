"""Reading the integer matrix products, whose parameters come in many layouts."""

from __future__ import annotations

from typing import NamedTuple

from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import attribute, input_at, operand, operator
from qpasses.graph.quantization import is_single
from qpasses.graph.sizes import rank
from qpasses.rewrite import Builder, require
from qpasses_rules.common.biases import plus
from qpasses_rules.lowering.operands import Coded
from qpasses_rules.qdq.broadcast import reshaped
from qpasses_rules.qdq.parameters import optional, scalar, shape_of


def per_row(b: Builder, parameter: Value) -> Value:
    """A parameter of the left operand, shaped to broadcast against it. `[M]` means `[M, 1]`."""
    if is_single(parameter):
        return scalar(b, parameter)
    return reshaped(b, parameter, [-1, 1]) if len(shape_of(parameter)) == 1 else parameter


def per_column(b: Builder, parameter: Value) -> Value:
    """A parameter of the right operand, shaped to broadcast against it. `[1, N]` means `[N]`."""
    shape = shape_of(parameter)
    if len(shape) == 2 and shape[0] == 1:
        parameter = reshaped(b, parameter, [-1])
    return scalar(b, parameter) if is_single(parameter) else parameter


def per_output_column(b: Builder, scale: Value, left: Value) -> Value:
    """A scale of the right operand, shaped to broadcast against the product."""
    scale = per_column(b, scale)
    has_no_rows = rank(left) == 1 and len(shape_of(scale)) > 1
    return b.Squeeze(scale, axes=[len(shape_of(scale)) - 2]) if has_no_rows else scale


def casts_to_float(node: Node) -> bool:
    return operator(node) == "Cast" and attribute(node, "to") == DataType.FLOAT


class ScaledProduct(NamedTuple):
    """A MatMulIntegerToFloat: `(left @ right + bias) * outer`, where one of those two is absent."""

    left: Coded
    right: Coded
    bias: Value | None
    outer: Value | None
    """A scale that is neither the left operand's one number nor the right operand's columns."""

    @classmethod
    def read(cls, b: Builder) -> ScaledProduct:
        # The node comes from fusing a product of two scales, so they may stand in either order.
        first, second = operand(b.root, 2), operand(b.root, 3)
        if _spans_columns(first) or not (is_single(second) or _spans_columns(second)):
            first, second = second, first
        require(is_single(second) or _spans_columns(second), "neither scale is per column")
        bias, outer = input_at(b.root, 6), None
        if not is_single(first):
            require(
                bias is None, "onnxruntime scales the bias by the rows' scale, against its spec"
            )
            first, outer = b.constant(1, DataType.FLOAT), first
        left = Coded(operand(b.root), scalar(b, first), optional(b, per_row, input_at(b.root, 4)))
        return cls(left, Coded(operand(b.root, 1), second, input_at(b.root, 5)), bias, outer)

    def result(self, b: Builder, left_times_right: Value) -> Value:
        real = plus(b, left_times_right, self.bias)
        if self.outer is not None:
            real = b.Mul(real, b.cast(self.outer, DataType.FLOAT))
        return b.cast(real, b.root.outputs[0].dtype or DataType.FLOAT)


def _spans_columns(scale: Value) -> bool:
    shape = shape_of(scale)
    return not is_single(scale) and (len(shape) == 1 or shape[-2] == 1)
