"""Constant factors and terms that a scale or a bias can take in. No code changes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import attribute, input_at, operand, producer
from qpasses.graph.quantization import Quantized
from qpasses.graph.sizes import rank, static_dims
from qpasses.graph.structure import use_count
from qpasses.rewrite import (
    EXACT,
    ROUNDING,
    Array,
    Builder,
    Const,
    Dequantized,
    known,
    require,
    rule,
)
from qpasses_rules.common.batch_norm import batch_norm_terms
from qpasses_rules.targets.onnxruntime.analysis.node_units import fits_accumulator, output_axis
from qpasses_rules.targets.onnxruntime.channels import Channels
from qpasses_rules.targets.onnxruntime.node_units.operands import constant_bias, suits_a_kernel

_SMALLEST_SCALE, _LARGEST_SCALE = 2.0**-60, 2.0**60


def _is_usable(scale: Array) -> bool:
    return bool(((np.abs(scale) > _SMALLEST_SCALE) & (np.abs(scale) < _LARGEST_SCALE)).all())


@rule(
    lambda op, x, factor: op.Mul(x, factor),
    lambda op, x, factor: op.Div(x, factor),
    numerics=EXACT,
)
def factor_into_dequantize(b: Builder, x: Dequantized, factor: Const) -> Value:
    """Fold a power of two, such as the factor of attention scores, into the scale before it.

    Only exponents change. Any other factor would round differently, and move codes further on
    for the sake of one pass over the tensor.
    """
    result = b.root.outputs[0]
    adds_no_axis = len(factor.shape) <= (rank(x.value) or 0)
    require(factor.size == 1 and adds_no_axis, "the factor is not one number")
    require(use_count(x.value) == 1, "the dequantized value has other readers")
    # onnxruntime would merge the two pairs into one, and that moves codes.
    requantized = any(Quantized.of(user.outputs[0]) for user in result.consumers())
    require(not requantized, "the result is quantized")
    scale = known(x.params.constant_scale, "the scale is not a float32 constant")
    require(scale.dtype == factor.array.dtype == np.float32, "the scale is not a float32 constant")
    number = factor.array.reshape(())
    require(np.frexp(number)[0] == 0.5, "the factor is not a power of two")
    with np.errstate(all="ignore"):
        folded = np.asarray(scale * number if b.root.op_type == "Mul" else scale / number)
    require(_is_usable(scale) and _is_usable(folded), "a scale would leave its range")
    return b.like(x.node, x.codes, folded, x.params.zero_point)


@dataclass(frozen=True)
class QuantizedLayer:
    """The float result of a Conv or Gemm of dequantized operands."""

    value: Value
    node: Node
    x: Dequantized
    w: Dequantized
    channels: Channels

    @classmethod
    def of(cls, value: Value) -> QuantizedLayer | None:
        if (node := producer(value, "Conv", "Gemm")) is None:
            return None
        x, w = (Dequantized.of(operand(node, position)) for position in range(2))
        if x is None or w is None or not (shape := static_dims(w.codes)):
            return None
        channels = Channels(shape[output_axis(node)], len(shape), axis=1)
        return cls(value, node, x, w, channels)


@rule(
    lambda op, layer, scale, bias, mean, variance: op.BatchNormalization(
        layer, scale, bias, mean, variance
    ),
    numerics=ROUNDING,
)
def batch_norm_into_quantized_layer(
    b: Builder, layer: QuantizedLayer, scale: Const, bias: Const, mean: Const, variance: Const
) -> Value:
    """Fold a BatchNormalization into the weight scales and bias of a quantized Conv or Gemm.

    The layer then reaches the quantizer that follows, and fuses with it.
    """
    terms = batch_norm_terms(b.root, layer.channels.count, scale, bias, mean, variance)
    return _rescaled(b, layer, *terms)


@rule(
    lambda op, layer, constant: op.Mul(layer, constant),
    lambda op, layer, constant: op.Add(layer, constant),
    numerics=ROUNDING,
)
def arithmetic_into_quantized_layer(b: Builder, layer: QuantizedLayer, constant: Const) -> Value:
    """Fold a constant factor or term per channel into a quantized Conv or Gemm."""
    require(layer.channels.fit(constant.value), "the constant is not one number per channel")
    numbers = constant.array.reshape(-1).astype(np.float64)
    if b.root.op_type == "Mul":
        return _rescaled(b, layer, numbers, np.zeros(1))
    return _rescaled(b, layer, np.ones(1), numbers)


def _rescaled(b: Builder, layer: QuantizedLayer, factor: Array, shift: Array) -> Value:
    """The layer that gives `result * factor + shift`."""
    node, w, count = layer.node, layer.w, layer.channels.count
    require(use_count(layer.value) == 1, "the layer has other readers")
    require(suits_a_kernel(node), "no integer kernel takes these operands")
    sx, sw, zero_point, bias = (
        known(parameter, "the bias or a scale is not constant")
        for parameter in (
            layer.x.params.constant_scale,
            w.params.constant_scale,
            w.params.constant_zero_point,
            constant_bias(input_at(node, 2)),
        )
    )
    with np.errstate(all="ignore"):
        scale = (sw * factor).astype(np.float32)
        bias = np.broadcast_to(bias * attribute(node, "beta", 1.0) * factor + shift, count)
    require(_is_usable(scale), "a scale would leave its range")
    require(fits_accumulator(bias, sx * scale), "the bias would overflow the sums")
    shape, axis = (count, output_axis(node)) if scale.size > 1 else ((), None)
    zero_points = b.constant(np.resize(zero_point, shape), w.codes.dtype)
    weight = b.like(w.node, w.codes, scale.reshape(shape), zero_points, axis=axis)
    return b.like(node, layer.x, weight, b.constant(bias, DataType.FLOAT), beta=None)
