"""Fold constant arithmetic into the float layer before it. Quantized layers stay as they are."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import attribute, input_at, operand, producer
from qpasses.graph.structure import is_read_once
from qpasses.rewrite import ROUNDING, Array, Builder, Const, Dequantized, known, require, rule
from qpasses_rules.common.batch_norm import batch_norm_terms
from qpasses_rules.simplify.growth import is_cheap_to_replace

_FLOATS = (DataType.FLOAT, DataType.DOUBLE, DataType.FLOAT16)


@dataclass(frozen=True)
class Layer:
    """The result of a Conv, ConvTranspose or Gemm with a constant float weight and bias."""

    value: Value
    node: Node
    weight: Const
    bias: Const | None

    @classmethod
    def of(cls, value: Value) -> Self | None:
        if (node := producer(value, "Conv", "ConvTranspose", "Gemm")) is None:
            return None
        weight, bias = Const.of(node.inputs[1]), Const.of(input_at(node, 2))
        if weight is None or weight.dtype not in _FLOATS or (input_at(node, 2) and not bias):
            return None
        return cls(value, node, weight, bias)

    @property
    def channels(self) -> int:
        if self.node.op_type == "ConvTranspose":
            return int(self.weight.shape[1] * attribute(self.node, "group"))
        is_gemm = self.node.op_type == "Gemm"
        return self.weight.shape[1 if is_gemm and not attribute(self.node, "transB") else 0]

    def per_channel(self, constant: Const) -> Array | None:
        """Give one number per output channel, if that is how the constant broadcasts."""
        count = len(self.weight.shape)
        shape = (1,) * (count - len(constant.shape)) + constant.shape
        if len(shape) > count or shape[1] != constant.size or shape[1] not in (1, self.channels):
            return None
        return np.broadcast_to(constant.array.reshape(-1), self.channels).astype(np.float64)

    def scaled_weight(self, factor: Array) -> Array:
        weight = self.weight.array
        if self.node.op_type == "ConvTranspose":
            groups = attribute(self.node, "group")
            grouped = weight.reshape(groups, -1, weight.shape[1], np.prod(weight.shape[2:]))
            return (grouped * factor.reshape(groups, 1, -1, 1)).reshape(weight.shape)
        if self.node.op_type == "Gemm" and not attribute(self.node, "transB"):
            return weight * factor
        return weight * factor.reshape(-1, *[1] * (weight.ndim - 1))


def _rescaled(b: Builder, layer: Layer, factor: Array | None, shift: Array | None) -> Value:
    """Build the layer that gives `result * factor + shift`. Gemm's beta is for its old bias."""
    node, dtype = layer.node, layer.weight.dtype
    require(is_read_once(layer.value), "the layer has other readers")
    # onnxruntime quantizes the weight of a float layer that it finds right between quantizers.
    require(not Dequantized.of(operand(node)), "the layer reads a quantized tensor")
    weight, bias = layer.weight.value, shift
    if layer.bias:
        bias = layer.bias.array.astype(np.float64) * attribute(node, "beta", 1.0)
        bias = bias * (1 if factor is None else factor) + (0 if shift is None else shift)
    if factor is not None:
        require(is_cheap_to_replace(layer.weight), "the weight is shared")
        weight = stored(b, layer.scaled_weight(factor), dtype)
    new_bias = None if bias is None else stored(b, bias, dtype)
    return b.like(node, operand(node), weight, new_bias, beta=None)


@rule(
    lambda op, layer, scale, bias, mean, variance: op.BatchNormalization(
        layer, scale, bias, mean, variance
    ),
    numerics=ROUNDING,
)
def batch_norm_into_layer(
    b: Builder, layer: Layer, scale: Const, bias: Const, mean: Const, variance: Const
) -> Value:
    """Fold a BatchNormalization into the weight and bias of a Conv, ConvTranspose or Gemm."""
    terms = batch_norm_terms(b.root, layer.channels, scale, bias, mean, variance)
    with np.errstate(all="ignore"):
        return _rescaled(b, layer, *terms)


@rule(
    lambda op, layer, constant: op.Mul(layer, constant),
    lambda op, layer, constant: op.Div(layer, constant),
    lambda op, layer, constant: op.Add(layer, constant),
    lambda op, layer, constant: op.Sub(layer, constant),
    numerics=ROUNDING,
)
def arithmetic_into_layer(b: Builder, layer: Layer, constant: Const) -> Value:
    """Fold a constant factor or term per channel into a Conv, ConvTranspose or Gemm."""
    numbers = known(layer.per_channel(constant), "the constant is not one number per channel")
    with np.errstate(all="ignore"):
        if b.root.op_type in ("Mul", "Div"):
            return _rescaled(b, layer, numbers if b.root.op_type == "Mul" else 1 / numbers, None)
        return _rescaled(b, layer, None, numbers if b.root.op_type == "Add" else -numbers)


@rule(
    lambda op, x, factor, term, weight, bias: op.Conv(
        op.Add(op.Mul(x, factor), term), weight, bias
    ),
    numerics=ROUNDING,
)
def scaling_into_conv(
    b: Builder, x: Value, factor: Const, term: Const, weight: Const, bias: Const | None
) -> Value:
    """Fold a scalar factor and term into the Conv after them, if it adds no border.

    A border of zeros would have to be shifted too.
    """
    borderless = attribute(b.root, "auto_pad") in ("NOTSET", "VALID")
    require(borderless and not any(attribute(b.root, "pads", ())), "the Conv pads its input")
    are_scalars = all(c.size == 1 and len(c.shape) < len(weight.shape) for c in (factor, term))
    require(are_scalars, "the factor or the term is not a scalar")
    require(not Dequantized.of(x), "the layer reads a quantized tensor")
    require(is_cheap_to_replace(weight), "the weight is shared")
    kernels = weight.array.astype(np.float64)
    shift = kernels.reshape(len(kernels), -1).sum(1) * term.array.item() + (
        bias.array if bias else 0
    )
    parameters = (
        stored(b, array, weight.dtype) for array in (kernels * factor.array.item(), shift)
    )
    return b.like_root(x, *parameters)


def stored(b: Builder, array: Array, dtype: DataType) -> Value:
    """Add the array as a constant; decline if it leaves the normal range of the type."""
    largest = np.abs(array).max(initial=0)
    require(largest <= dtype.max, "a new weight or bias would not be finite")
    require(not 0 < largest < dtype.tiny, "a new weight or bias would underflow")
    return b.constant(array, dtype)
