"""Codes of a type that a runtime lacks, held in bytes instead."""

import numpy as np
from onnx_ir import DataType, Value

from qpasses.graph.operators import attribute
from qpasses.graph.quantization import DEQUANTIZE
from qpasses.rewrite import (
    EXACT,
    Builder,
    Const,
    Quantized,
    QuantParams,
    any_of,
    lowering,
    require,
)
from qpasses_rules.qdq.zero_points import default_zero_point


@lowering(any_of("Cast"), numerics=EXACT)
def widen_weight(b: Builder, x: Const) -> Value:
    """Store a 2-bit or 4-bit integer weight in 8 bits."""
    require(_is_sub_byte(x.dtype), "the type is not an integer narrower than a byte")
    return b.like_root(x.array.astype(np.int8))


@lowering(any_of(*DEQUANTIZE), numerics=EXACT)
def widen_quantized_pair(b: Builder, x: Quantized) -> Value:
    """Quantize to int8 and clip, in place of a 2-bit or 4-bit pair.

    Saturating to int8 and then to the narrow range is saturating to the narrow range.
    """
    narrow = x.value.dtype or DataType.UNDEFINED
    require(_is_sub_byte(narrow), "the type is not an integer narrower than a byte")
    before, after = x.params, QuantParams.of(b.root)
    zero_point = _widened(b, before.zero_point) or default_zero_point(x.node, DataType.INT8)
    codes = b.like(x.node, x.source, before.scale, zero_point, output_dtype=None)
    clipped = b.Clip(codes, int(narrow.min), int(narrow.max))
    return b.like_root(clipped, after.scale, _widened(b, after.zero_point))


@lowering(any_of("Cast"), numerics=EXACT)
def look_up_float8_weight(b: Builder, x: Const) -> Value:
    """Store a float8 weight as its bytes, and read their values from a table of all 256."""
    require(x.dtype.name.startswith("FLOAT8"), "the type is not float8")
    table = np.arange(256, dtype=np.uint8).view(x.array.dtype).astype(np.float32)
    values = b.Gather(table, b.Cast(x.array.view(np.uint8), to=DataType.INT32))
    return b.cast(values, DataType(attribute(b.root, "to")))


def _is_sub_byte(dtype: DataType) -> bool:
    return dtype.is_integer() and dtype.bitwidth < 8


def _widened(b: Builder, zero_point: Value | None) -> Value | None:
    if constant := Const.of(zero_point):
        return b.constant(constant.array.astype(np.int8))
    return zero_point and b.cast(zero_point, DataType.INT8)
