"""The way back: a float operator between DQ and Q as ONNX's own integer operator."""

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import input_at, operand
from qpasses.graph.sizes import rank
from qpasses.graph.structure import sole_user
from qpasses.options import Options
from qpasses.rewrite import (
    ONE_STEP,
    Builder,
    Const,
    Dequantized,
    QuantParams,
    known,
    require,
    rule,
)

_INT8, _UINT8 = DataType.INT8, DataType.UINT8
_WITH_KERNELS = {(_UINT8, _UINT8, _UINT8), (_UINT8, _INT8, _UINT8), (_INT8, _INT8, _INT8)}
_SAME_SCALE = 2.0**-22
"""Quantizers multiply the two scales in float32 or in double."""


def _asked(options: Options) -> bool:
    return options.qlinear


@rule(
    lambda op, x, w: op.QuantizeLinear(
        op.Conv(x, w, _allow_other_inputs=True, _outputs=["conv"]), _allow_other_inputs=True
    ),
    numerics=ONE_STEP,
    when=_asked,
)
def qdq_to_qlinear_conv(b: Builder, x: Dequantized, w: Dequantized, conv: Node) -> Value:
    """Conv between DQ and Q is QLinearConv.

    The kernel sums integers and scales once, so a result near a tie may round the other way.
    """
    inputs = _qlinear_inputs(b, conv, x, w, channel_axis=0)
    if (bias := input_at(conv, 2)) is not None:
        inputs.append(known(_bias_codes(bias, x, w), "the bias is not int32 at the sums' scale"))
    return b.QLinearConv(*inputs, **conv.attributes)


@rule(
    lambda op, x, w: op.QuantizeLinear(
        op.MatMul(x, w, _outputs=["matmul"]), _allow_other_inputs=True
    ),
    numerics=ONE_STEP,
    when=_asked,
)
def qdq_to_qlinear_matmul(b: Builder, x: Dequantized, w: Dequantized, matmul: Node) -> Value:
    """MatMul between DQ and Q is QLinearMatMul.

    The kernel sums integers and scales once, so a result near a tie may round the other way.
    """
    columns = 1 if rank(w.codes) == 2 else None
    return b.QLinearMatMul(*_qlinear_inputs(b, matmul, x, w, channel_axis=columns))


def _qlinear_inputs(
    b: Builder, product: Node, x: Dequantized, w: Dequantized, channel_axis: int | None
) -> list[Value]:
    y, y_type = QuantParams.of(b.root), b.root.outputs[0].dtype
    require(sole_user(product.outputs[0]), "the float result has another reader")
    require((x.codes.dtype, w.codes.dtype, y_type) in _WITH_KERNELS, "no kernel takes these types")
    require(x.params.per_tensor and y.per_tensor, "an activation is not quantized per tensor")
    require(_runs_along(w, channel_axis), "the weight is not quantized per output channel")
    floats = {x.value.dtype, *(params.scale.dtype for params in (x.params, w.params, y))}
    require(floats == {DataType.FLOAT}, "the scales are not float32")
    return [
        *(x.codes, *_stated(b, x.params, x.codes.dtype)),
        *(w.codes, *_stated(b, w.params, w.codes.dtype)),
        *_stated(b, y, y_type),
    ]


def _stated(b: Builder, params: QuantParams, codes: DataType | None) -> tuple[Value, Value]:
    """The scale, and the zero point that a QLinear operator may not leave out."""
    return params.scale, params.zero_point or b.constant(0, codes)


def _runs_along(w: Dequantized, axis: int | None) -> bool:
    axes = rank(w.codes)
    is_per_axis = bool(axes and not w.params.block_size and w.params.axis % axes == axis)
    return w.params.per_tensor or is_per_axis


def _bias_codes(bias: Value, x: Dequantized, w: Dequantized) -> Value | None:
    quantized = Dequantized.of(bias)
    if quantized is None or quantized.codes.dtype != DataType.INT32:
        return None
    own, left, right = (Const.of(one.params.scale) for one in (quantized, x, w))
    offset = quantized.params.constant_zero_point
    if not (own and left and right) or offset is None or offset.any():
        return None
    matches = np.allclose(own.array, left.array * right.array, rtol=_SAME_SCALE, atol=0)
    return operand(quantized.node) if matches else None
