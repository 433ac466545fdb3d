"""The way back: a float operator between DQ and Q as ONNX's own integer operator."""

from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import input_at
from qpasses.graph.structure import sole_user
from qpasses.rewrite import (
    ONE_STEP,
    Builder,
    Dequantized,
    QuantParams,
    known,
    require,
    rule,
)
from qpasses_rules.common.options import QLINEAR
from qpasses_rules.targets.onnxruntime.analysis.node_units import has_kernel_bias, has_kernel_layout

_INT8, _UINT8 = DataType.INT8, DataType.UINT8
_WITH_KERNELS = {(_UINT8, _UINT8, _UINT8), (_UINT8, _INT8, _UINT8), (_INT8, _INT8, _INT8)}


@rule(
    lambda op, x, w: op.QuantizeLinear(
        op.Conv(x, w, _allow_other_inputs=True, _outputs=["conv"]), _allow_other_inputs=True
    ),
    numerics=ONE_STEP,
    when=QLINEAR,
)
def qdq_to_qlinear_conv(b: Builder, x: Dequantized, w: Dequantized, conv: Node) -> Value:
    """Conv between DQ and Q is QLinearConv.

    The kernel sums integers and scales once, so a result near a tie may round the other way.
    """
    inputs = _qlinear_inputs(b, conv, x, w)
    if (bias := input_at(conv, 2)) is not None:
        quantized = Dequantized.of(bias) if has_kernel_bias(conv) else None
        inputs.append(known(quantized, "the bias is not int32 at the sums' scale").codes)
    return b.QLinearConv(*inputs, **conv.attributes)


@rule(
    lambda op, x, w: op.QuantizeLinear(
        op.MatMul(x, w, _outputs=["matmul"]), _allow_other_inputs=True
    ),
    numerics=ONE_STEP,
    when=QLINEAR,
)
def qdq_to_qlinear_matmul(b: Builder, x: Dequantized, w: Dequantized, matmul: Node) -> Value:
    """MatMul between DQ and Q is QLinearMatMul.

    The kernel sums integers and scales once, so a result near a tie may round the other way.
    """
    return b.QLinearMatMul(*_qlinear_inputs(b, matmul, x, w))


def _qlinear_inputs(b: Builder, product: Node, x: Dequantized, w: Dequantized) -> list[Value]:
    y, y_type = QuantParams.of(b.root), b.root.outputs[0].dtype
    require(sole_user(product.outputs[0]), "the float result has another reader")
    require((x.codes.dtype, w.codes.dtype, y_type) in _WITH_KERNELS, "no kernel takes these types")
    require(x.params.per_tensor and y.per_tensor, "an activation is not quantized per tensor")
    require(has_kernel_layout(product), "the weight is not quantized per output channel")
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
