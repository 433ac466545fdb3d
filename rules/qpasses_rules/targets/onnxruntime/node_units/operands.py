"""What the rules for quantized Conv, Gemm and MatMul share."""

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import operand
from qpasses.rewrite import Array, Builder, Const, Dequantized
from qpasses.rewrite.matching import PatternFunction
from qpasses_rules.lowering.quantizers import dequantize_by_arithmetic
from qpasses_rules.targets.onnxruntime.analysis.node_units import (
    EIGHT_BIT,
    dequantizer,
    has_kernel_layout,
)

LAYERS = ("Conv", "Gemm", "MatMul")


def any_layer(*op_types: str) -> list[PatternFunction]:
    """Patterns for a node of any of these operators, with operands `x` and `w`."""

    def single(op_type: str) -> PatternFunction:
        return lambda op, x, w: getattr(op, op_type)(x, w, _allow_other_inputs=True)

    return [single(op_type) for op_type in op_types]


def suits_a_kernel(node: Node) -> bool:
    """Whether the layer's operands are 8-bit, with float32 scales laid out as kernels take them."""
    operands = [dequantizer(operand(node, position)) for position in range(2)]
    return has_kernel_layout(node) and all(
        real and real.codes.dtype in EIGHT_BIT and real.value.dtype == DataType.FLOAT
        for real in operands
    )


def in_arithmetic(b: Builder, real: Dequantized) -> Value:
    """The same value from Cast, Sub and Mul, which onnxruntime folds and does not fuse."""
    computed = dequantize_by_arithmetic(b, real.codes, real.params)
    return b.cast(computed, real.value.dtype or DataType.FLOAT)


def constant_bias(bias: Value | None) -> Array | None:
    """In float64, be it absent, stored in float or quantized."""
    if bias is None:
        return np.zeros(())
    real = Dequantized.of(bias)
    if (stored := Const.of(real.codes if real else bias)) is None or len(stored.shape) > 1:
        return None
    numbers = stored.array.astype(np.float64)
    if real is None:
        return numbers
    scale, zero_point = real.params.constant_scale, real.params.constant_zero_point
    if scale is None or zero_point is None or real.params.block_size:
        return None
    return np.asarray((numbers - zero_point) * scale)
