"""Weights in the signed, symmetric form that TensorRT builds its kernels from."""

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import attribute
from qpasses.graph.quantization import DEQUANTIZE
from qpasses.rewrite import (
    EXACT,
    Array,
    Builder,
    Const,
    QuantParams,
    any_of,
    known,
    lowering,
    require,
)


@lowering(any_of(*DEQUANTIZE), numerics=EXACT)
def center_weight(b: Builder, x: Const) -> Value:
    """Give a weight zero point 0 and a positive scale, if its codes then fit a signed type.

    `(code - zero_point) * scale` is `((code - zero_point) * sign(scale)) * abs(scale)`.
    """
    params = QuantParams.of(b.root)
    require(x.dtype.is_integer() and x.dtype.bitwidth <= 16, "the codes are not narrow integers")
    scale = known(params.constant_scale, "the parameters are not constant")
    zero_point = known(params.constant_zero_point, "the parameters are not constant")
    steps = x.array.astype(np.int32) - _spread(zero_point.astype(np.int32), params, x.shape)
    steps = steps * _spread(np.sign(scale).astype(np.int32), params, x.shape)
    kinds = [DataType.INT4] if x.dtype.bitwidth <= 4 and x.size % 2 == 0 else []
    kinds += [] if params.block_size else [DataType.INT8]
    fitting = (kind for kind in kinds if ((kind.min <= steps) & (steps <= kind.max)).all())
    dtype = known(next(fitting, None), "centred on 0, the codes overflow the signed type")
    require(dtype != x.dtype or zero_point.any() or (scale <= 0).any(), "the weight is centred")
    positive = np.where(scale == 0, 1, np.abs(scale)).astype(scale.dtype)
    zeros = np.zeros(scale.shape, dtype.numpy())
    return b.like_root(b.constant(steps, dtype), positive, zeros)


@lowering(any_of("Cast"), numerics=EXACT)
def cast_by_dequantizing(b: Builder, x: Const) -> Value:
    """Write the Cast of an 8-bit weight as a DequantizeLinear by 1. TensorRT has no such Cast."""
    to_float = attribute(b.root, "to") == DataType.FLOAT
    require(to_float and x.dtype == DataType.INT8, "the Cast is not from int8 to float")
    return b.DequantizeLinear(x, np.float32(1), np.int8(0))


def _spread(parameter: Array, params: QuantParams, shape: tuple[int, ...]) -> Array:
    """The parameter as numpy would pair it with codes of this shape."""
    if parameter.size == 1:
        return parameter.reshape(())
    if params.block_size:
        return parameter.take(np.arange(shape[params.axis]) // params.block_size, params.axis)
    return parameter.reshape(-1, *[1] * (len(shape) - 1 - params.axis % len(shape)))


def omits_axis(quantizer: Node) -> bool:
    return "axis" not in quantizer.attributes and not QuantParams.of(quantizer).per_tensor


@lowering(any_of("DequantizeLinear", "QuantizeLinear"), numerics=EXACT)
def state_quantization_axis(b: Builder) -> Value:
    """Write out the default `axis` of a per-axis quantizer: 1 in ONNX, but 0 in TensorRT."""
    require(omits_axis(b.root), "the axis is given, or has no meaning")
    return b.like_root(*b.root.inputs, axis=1)
