"""Activations left in float, since the provider has no kernel that quantizes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.graph.clamps import clamp_bounds
from qpasses.graph.operators import definition, operand, operator, producer
from qpasses.graph.quantization import DEQUANTIZE, is_single
from qpasses.graph.sizes import rank, static_dims
from qpasses.ops import Trait
from qpasses.rewrite import (
    EXACT,
    LOSSY,
    Array,
    Builder,
    Const,
    Quantized,
    QuantParams,
    any_of,
    known,
    optional,
    require,
    rule,
)
from qpasses_rules.qdq.pairs import same_params

_MASKED = -9000.0
"""A range that reaches this low was calibrated on an attention mask."""


@dataclass(frozen=True)
class _Codes:
    """The result of a QuantizeLinear, perhaps clipped to fewer bits, as Brevitas writes it."""

    quantized: Quantized
    low: float
    high: float

    @classmethod
    def of(cls, value: Value) -> _Codes | None:
        clip = producer(value, "Clip")
        quantized = Quantized.of(operand(clip) if clip else value)
        if quantized is None or value.dtype is None or Const.of(quantized.source):
            return None
        widest = float(value.dtype.min), float(value.dtype.max)
        bounds = clamp_bounds(clip, widest) if clip else widest
        return cls(quantized, *bounds) if bounds else None


@rule(any_of(*DEQUANTIZE), numerics=LOSSY)
def drop_activation_quantizer(b: Builder, x: _Codes) -> Value:
    """Replace a Q/DQ pair on an activation by a Clip to its range, without the rounding.

    The range stays because quantization tools fold a Relu or Clip into the quantizer after it.
    One that was calibrated on an attention mask says nothing of the other values, and goes too.
    """
    params, real = QuantParams.of(b.root), x.quantized.source
    require(same_params(x.quantized.params, params), "the two have no one constant scale")
    require(not params.block_size, "the activation is quantized in blocks")
    dtype = b.root.outputs[0].dtype or DataType.FLOAT
    low, high = (bound.astype(dtype.numpy()) for bound in _real_range(x, params))
    if low.min() < _MASKED:
        b.state(lambda values: values.astype(dtype.numpy()), real)
        return b.Identity(b.cast(real, dtype))
    b.state(lambda values: np.clip(values.astype(dtype.numpy()), low, high), real)
    if params.per_tensor:
        return b.Clip(b.cast(real, dtype), min=low.item(), max=high.item())
    return b.Min(b.Max(b.cast(real, dtype), low), high)


@rule(any_of(*DEQUANTIZE), numerics=LOSSY)
def drop_dynamic_quantizer(b: Builder, x: Value) -> Value:
    """Replace DynamicQuantizeLinear and its DequantizeLinear by the activation itself."""
    quantize = known(producer(x, "DynamicQuantizeLinear"), "the codes are not made at run time")
    require(tuple(b.root.inputs) == tuple(quantize.outputs), "the scale or zero point changes")
    b.state(lambda values: values, operand(quantize))
    return b.Identity(operand(quantize))


def _rounded_bias(op: Any, sums: Any, bias: Any, scale: Any, shape: Any) -> Any:
    steps = optional(op.Reshape(op.Cast(op.Floor(bias / scale)), shape))
    return op.Cast(op.Add(sums, steps, _outputs=["add"])) * scale


@rule(_rounded_bias, numerics=LOSSY)
def drop_bias_quantizer(b: Builder, sums: Value, bias: Const, scale: Value, add: Node) -> Value:
    """Add a bias in float, where it was rounded to the run-time scale of a layer's integer sums.

    Older versions of onnxruntime's dynamic quantization write that.
    """
    (steps,) = {*add.inputs} - {sums}
    shape = static_dims(steps)
    require(sums.dtype == DataType.INT32 and is_single(scale), "it is no layer with one scale")
    real = bias.array.reshape(known(shape, "it is no layer with one scale"))
    b.state(lambda values, factor: values.astype(factor.dtype) * factor + real, sums, scale)
    return b.Add(b.Mul(b.Cast(sums, to=scale.dtype), scale), real)


@rule(any_of("Clip"), numerics=EXACT)
def drop_repeated_clip(b: Builder, x: Value) -> Value:
    """Drop a Clip of values that an earlier one has bounded, and that were only moved since."""
    source = x.producer()
    while source and (operator(source) == "MaxPool" or _moves_one_input(source.outputs[0])):
        source = operand(source).producer()
    earlier = clamp_bounds(source) if source and operator(source) in ("Clip", "Relu") else None
    low, high = known(earlier, "no earlier clamp bounds the values")
    own = clamp_bounds(b.root)
    require(own and own[0] <= low <= high <= own[1] < np.inf, "this clamp is the tighter")
    return x


def _moves_one_input(result: Value) -> bool:
    node = result.producer()
    moves = node is not None and definition(node).has(Trait.MOVES_DATA)
    return moves and not producer(result, "Concat", "Pad")


def _real_range(codes: _Codes, params: QuantParams) -> tuple[Array, Array]:
    """Give the least and greatest dequantized value, shaped to broadcast against the codes."""
    scale, zero_point = params.constant_scale, params.constant_zero_point
    assert scale is not None
    assert zero_point is not None
    ends = [(code - zero_point) * scale.astype(np.float64) for code in (codes.low, codes.high)]
    shape: tuple[int, ...] = ()
    if not params.per_tensor:
        axes = known(rank(codes.quantized.value), "the rank is unknown")
        shape = (-1, *[1] * (axes - 1 - params.axis % axes))
    return np.minimum(*ends).reshape(shape), np.maximum(*ends).reshape(shape)
