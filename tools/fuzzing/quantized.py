"""Quantizers calibrated on the examples, and layers in the forms that quantization tools write."""

from math import prod
from typing import Any

import numpy as np

from qpasses.rewrite import Array
from tools.fuzzing.draft import Draft, Tensor, Unfit

Codes = tuple[Tensor, Any, Any]
"""With their scale and zero point, in the order that the QLinear operators take them."""


def calibrate(d: Draft, values: Array, dtype: Any, axis: int | None = None) -> tuple[Array, Array]:
    """A scale and zero point that cover the values: symmetric or not, at times a power of two."""
    limits = np.iinfo(dtype)
    others = None if axis is None else tuple(np.delete(range(values.ndim), axis))
    low, high = values.min(others, initial=0), values.max(others, initial=0)
    if symmetric := d.chance(0.5 if limits.min else 0.15):
        high = np.maximum(high, -low)
        low = -high
    scale = np.maximum((high - low) / (limits.max - limits.min), 1e-6)
    if d.chance(0.15):
        scale = 2 ** np.ceil(np.log2(scale))
    middle = np.full_like(scale, (limits.min + limits.max + 1) // 2)
    zero = (
        middle if symmetric else np.clip(limits.min - np.rint(low / scale), limits.min, limits.max)
    )
    return np.asarray(scale, np.float32), np.asarray(zero, dtype)


def activation_params(d: Draft, x: Tensor, dtype: Any = None) -> tuple[Array, Array]:
    values = np.concatenate([one.ravel() for one in x.examples])
    return calibrate(d, values, dtype or d.one_of(np.uint8, np.int8))


def stored_codes(d: Draft, values: Array, axis: int, dtype: Any = None) -> Codes:
    """A weight, quantized whole or along the axis."""
    dtype = dtype or d.one_of(np.int8, np.int8, np.uint8)
    scale, zero = calibrate(d, values, dtype, axis if d.opset >= 13 and d.chance(0.5) else None)
    laid = [-1 if at == axis else 1 for at in range(values.ndim)]
    steps = np.rint(values / scale.reshape(laid)) + zero.reshape(laid)
    codes = steps.clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
    return d.constant(codes), scale, zero


def weight(d: Draft, *shape: int, axis: int = 0) -> Tensor:
    values = d.normal(*shape) * (shape[axis] / max(prod(shape), 1)) ** 0.5
    if not d.chance(d.quantizes):
        return d.constant(values)
    codes, scale, zero = stored_codes(d, values, axis)
    if d.chance(0.1):
        layout = {"axis": axis} if scale.ndim else {}
        codes = d.QuantizeLinear(values, scale, zero, **layout)
    return dequantize(d, codes, scale, zero, axis)


def bias(d: Draft, x: Tensor, w: Tensor, length: int) -> Tensor | None:
    """None, float, or int32 at the scale of the layer's sums."""
    if d.chance(0.25):
        return None
    values, scales = d.normal(length), [_scale_of(d, one) for one in (x, w)]
    if scales[0] is None or scales[1] is None or scales[0].size > 1 or d.chance(0.2):
        return d.constant(values)
    scale = np.asarray(scales[0] * scales[1] * d.one_of(1, 1, 1, 3), np.float32)
    codes = np.rint(values / scale).clip(-(2**30), 2**30).astype(np.int32)
    return dequantize(d, d.constant(codes), scale, np.zeros(scale.shape, np.int32), axis=0)


def dequantize(d: Draft, codes: Tensor, scale: Any, zero: Any, axis: int = 0) -> Tensor:
    stated = zero if zero.any() or d.chance(0.7) else None
    return d.DequantizeLinear(codes, scale, stated, **({"axis": axis} if scale.size > 1 else {}))


def pair(d: Draft, x: Tensor) -> Tensor:
    """Q then DQ: with fresh parameters, those of the latest pair, wide ones, or per axis."""
    scale, zero = activation_params(d, x, np.int16 if d.opset >= 21 and d.chance(0.05) else None)
    earlier = [node for node in d.nodes if node.op_type == "QuantizeLinear" and node.input[2:]]
    if earlier and d.chance(0.3):
        params = [d.tensors[name] for name in earlier[-1].input[1:]]
        return d.DequantizeLinear(d.QuantizeLinear(x, *params), *params)
    if d.opset >= 13 and d.chance(0.08):
        x.size(axis := d.axis(x))
        scale, zero = calibrate(d, x.examples[0], zero.dtype, axis)
        return dequantize(d, d.QuantizeLinear(x, scale, zero, axis=axis), scale, zero, axis)
    if d.chance(0.05):
        scale, zero = scale.reshape(1), zero.reshape(1)
    return dequantize(d, d.QuantizeLinear(x, scale, zero), scale, zero)


def qlinear_matmul(d: Draft, x: Tensor) -> Tensor:
    left = _quantize(d, x)
    right = stored_codes(d, d.normal(x.size(-1), 4) / 2, 1, _weight_type(d, left))
    output = _widened(left)
    if x.rank == 2 and d.chance(0.5):
        offsets = d.numbers.integers(-500, 500, 4, np.int32)
        (y,) = d.op("com.microsoft.QGemm", 1, *left, *right, offsets, *output)
        return dequantize(d, y, *output)
    return dequantize(d, d.QLinearMatMul(*left, *right, *output), *output)


def qlinear_conv(d: Draft, x: Tensor) -> Tensor:
    left = _quantize(d, x)
    kernel = d.normal(3, x.size(1), *[d.one_of(1, 2)] * (x.rank - 2)) / 2
    right, output = stored_codes(d, kernel, 0, _weight_type(d, left)), _widened(left)
    offsets = d.one_of(None, d.numbers.integers(-500, 500, 3, np.int32))
    pads = [d.one_of(0, 1)] * 2 * (x.rank - 2) or None
    return dequantize(d, d.QLinearConv(*left, *right, *output, offsets, pads=pads), *output)


def qlinear_elementwise(d: Draft, x: Tensor) -> Tensor:
    left = _quantize(d, x)
    operator, output = d.one_of("Add", "Mul", "Sigmoid", "LeakyRelu"), _widened(left)
    operands = [*left]
    if operator in ("Add", "Mul"):
        other = d.pick(lambda one: one.dtype == x.dtype and one.shape == x.shape)
        operands += _quantize(d, other, left[0].dtype)
    (y,) = d.op(f"com.microsoft.QLinear{operator}", 1, *operands, *output)
    return dequantize(d, y, *output)


def dynamic_matmul(d: Draft, x: Tensor) -> Tensor:
    w, scale, zero = stored_codes(d, d.normal(x.size(-1), 4) / 2, axis=1)
    offsets, form = d.one_of(None, d.normal(4)), d.one_of("whole", "fused", "plain", "plain")
    if form == "whole":
        return d.op("com.microsoft.DynamicQuantizeMatMul", 1, x, w, scale, zero, offsets)[0]
    codes, x_scale, x_zero = d.op("DynamicQuantizeLinear", 3, x)
    if form == "fused":
        operands = codes, w, x_scale, scale, x_zero, zero, offsets
        return d.op("com.microsoft.MatMulIntegerToFloat", 1, *operands)[0]
    y = d.Mul(d.Cast(d.MatMulInteger(codes, w, x_zero, zero), to=1), d.Mul(x_scale, scale))
    return y if offsets is None else d.Add(offsets, y)


def dynamic_conv(d: Draft, x: Tensor) -> Tensor:
    kernel = d.normal(3, x.size(1), *[d.one_of(1, 2)] * (x.rank - 2)) / 2
    w, scale, zero = stored_codes(d, kernel, 0)
    if scale.ndim:
        raise Unfit
    codes, x_scale, x_zero = d.op("DynamicQuantizeLinear", 3, x)
    y = d.Mul(d.Cast(d.ConvInteger(codes, w, x_zero, zero), to=1), d.Mul(x_scale, scale))
    return d.Add(y, d.normal(3, *[1] * (x.rank - 2))) if d.chance(0.7) else y


def _quantize(d: Draft, x: Tensor, dtype: Any = None) -> Codes:
    scale, zero = activation_params(d, x, dtype)
    return d.QuantizeLinear(x, scale, zero), scale, zero


def _weight_type(d: Draft, left: Codes) -> Any:
    return d.one_of(np.int8, left[0].dtype)


def _widened(codes: Codes) -> tuple[Array, Array]:
    return np.asarray(codes[1] * 1.7, np.float32), codes[2]


def _scale_of(d: Draft, real: Tensor) -> Array | None:
    for node in d.nodes:
        if node.op_type == "DequantizeLinear" and real.name in node.output:
            return d.tensors[node.input[1]].examples[0]
    return None


LAYERS = (qlinear_matmul, qlinear_conv, qlinear_elementwise, dynamic_matmul, dynamic_conv)
