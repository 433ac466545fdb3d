"""MatMulInteger and ConvInteger as MatMul and Conv of the codes less their zero points."""

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import input_at, operand
from qpasses.graph.quantization import is_single
from qpasses.graph.sizes import dims, product
from qpasses.rewrite import EXACT, ROUNDING, Builder, Const, QuantParams, any_of, lowering, require
from qpasses_rules.lowering.operands import centered
from qpasses_rules.lowering.products import casts_to_float, per_column, per_row
from qpasses_rules.qdq.broadcast import broadcast
from qpasses_rules.qdq.parameters import optional, scalar

FLOAT = DataType.FLOAT
_LAST_CONSECUTIVE_FLOAT = 2**24
_WIDEST_DIFFERENCE = 255


@lowering(any_of("MatMulInteger", "ConvInteger"), numerics=EXACT)
def small_sums_in_float(b: Builder) -> list[Value]:
    """MatMulInteger and ConvInteger are MatMul and Conv in float32, while sums stay within 2^24.

    float32 holds every integer up to there, so no partial sum is rounded, in whatever order.
    Conv pads with 0, which after the subtraction stands for the zero point.
    """
    require(_sums_fit_float(b.root), "a sum may pass 2^24")
    return _as_int32(b, _sums(b, FLOAT))


@lowering(any_of("MatMulInteger", "ConvInteger"), numerics=ROUNDING)
def large_sums_in_float(b: Builder) -> list[Value]:
    """Sums that may pass 2^24 are rounded to float32 as they grow, instead of at the end.

    That suits a MatMulInteger that is only read as float32, and is the only way for ConvInteger:
    Conv has no integer types.
    """
    sums = b.root.outputs[0]
    only_as_float = not sums.is_graph_output() and all(map(casts_to_float, sums.consumers()))
    require(only_as_float or b.root.op_type == "ConvInteger", "the sums are read as integers")
    return _as_int32(b, _sums(b, FLOAT))


@lowering(any_of("MatMulInteger"), numerics=EXACT)
def sums_in_int32(b: Builder) -> Value:
    """MatMulInteger is MatMul in int32 of the codes less their zero points."""
    return _sums(b, DataType.INT32)


def _sums(b: Builder, dtype: DataType) -> Value:
    x, weight = operand(b.root), operand(b.root, 1)
    x_zero, weight_zero = input_at(b.root, 2), input_at(b.root, 3)
    if b.root.op_type == "MatMulInteger":
        left = centered(b, x, optional(b, per_row, x_zero), dtype)
        return b.MatMul(left, centered(b, weight, optional(b, per_column, weight_zero), dtype))
    if weight_zero is not None:
        weight_zero = broadcast(b, weight_zero, QuantParams(weight_zero, axis=0), weight, dtype)
    image = centered(b, x, optional(b, scalar, x_zero), dtype)
    return b.Conv(image, centered(b, weight, weight_zero, dtype), **b.root.attributes)


def _as_int32(b: Builder, real: Value) -> list[Value]:
    """The root's output. A reader that only casts it back to float32 gets the float itself."""
    for reader in filter(casts_to_float, b.root.outputs[0].consumers()):
        if reader.graph is b.root.graph:
            b.also_replace(reader.outputs[0], real)
    return [b.Cast(real, to=DataType.INT32)]


def _sums_fit_float(node: Node) -> bool:
    """Whether no input can carry a partial sum past 2^24."""
    weight, zero_point = operand(node, 1), input_at(node, 3)
    if not (shape := dims(weight)):
        return False
    is_conv = node.op_type == "ConvInteger"
    summed = tuple(range(1, len(shape))) if is_conv else (max(len(shape) - 2, 0),)
    limit = _LAST_CONSECUTIVE_FLOAT // _WIDEST_DIFFERENCE
    terms = product(shape[axis] for axis in summed)
    if isinstance(terms, int) and terms * _WIDEST_DIFFERENCE <= limit:
        return True
    codes, offset = Const.of(weight), Const.of(zero_point)
    if codes is None or (zero_point is not None and offset is None):
        return False
    steps = codes.array.astype(np.int16)
    if offset:
        per_channel = is_conv and not is_single(zero_point)
        steps -= offset.array.reshape(-1, *[1] * len(summed)) if per_channel else offset.array
    return bool(np.abs(steps).sum(summed).max(initial=0) <= limit)
