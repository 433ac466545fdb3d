"""Quantizers that undo each other."""

import numpy as np
from onnx_ir import DataType, Value

from qpasses.graph.quantization import QUANTIZE, code_type, has_own_precision
from qpasses.rewrite import EXACT, Array, Builder, Dequantized, QuantParams, any_of, require, rule

# The widest codes whose dequantized values each float type tells apart with room to spare.
_SAFE_BITS = {DataType.FLOAT: 16, DataType.FLOAT16: 8}


def same_params(first: QuantParams, second: QuantParams) -> bool:
    """Whether both are constant and give every element the same scale and zero point."""
    if first.attributes != second.attributes or first.scale.dtype != second.scale.dtype:
        return False
    return _equal(first.constant_scale, second.constant_scale) and _equal(
        first.constant_zero_point, second.constant_zero_point
    )


def dequantize_like(b: Builder, x: Dequantized, codes: Value, **layout: int) -> Value:
    return b.like(x.node, codes, x.params.scale, x.params.zero_point, **layout)


def keeps_order(params: QuantParams) -> bool:
    """Whether a larger code is certain to stand for a larger number."""
    scale = params.constant_scale
    return scale is not None and bool(((scale > 0) & np.isfinite(scale)).all())


@rule(any_of(*QUANTIZE), numerics=EXACT)
def cancel_dequantize_quantize(b: Builder, x: Dequantized) -> Value:
    """Drop a QuantizeLinear that gives back the codes which were just dequantized.

    `n * scale / scale` is within two roundings of `n`, far less than half a step, unless the
    product overflows or loses bits below the normal range.
    """
    require(code_type(b.root) == x.codes.dtype, "the codes change type")
    require(same_params(x.params, QuantParams.of(b.root)), "the scale or zero point changes")
    is_safe = _survives_rounding(x) and not has_own_precision(b.root)
    require(is_safe, "the round trip may lose a code")
    return x.codes


def _survives_rounding(x: Dequantized) -> bool:
    codes, real, scale = x.codes.dtype, x.value.dtype, x.params.constant_scale
    if codes is None or scale is None or real not in _SAFE_BITS or real != x.params.scale.dtype:
        return False
    limits, size = np.finfo(scale.dtype), np.abs(scale)
    in_range = (size >= limits.tiny) & (size <= float(limits.max) / 2**codes.bitwidth)
    return codes.is_integer() and codes.bitwidth <= _SAFE_BITS[real] and bool(in_range.all())


def _equal(first: Array | None, second: Array | None) -> bool:
    if first is None or second is None:
        return False
    comparable = first.shape == second.shape or 1 in (first.size, second.size)
    return comparable and bool((first == second).all())
