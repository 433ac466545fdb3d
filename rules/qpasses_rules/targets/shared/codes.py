"""Floats in place of codes, for runtimes that take codes only in quantizers."""

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import input_at, operand, operator
from qpasses.graph.quantization import DEQUANTIZE
from qpasses.rewrite import (
    EXACT,
    Builder,
    Const,
    Quantized,
    QuantParams,
    any_of,
    known,
    lowering,
    require,
)
from qpasses_rules.qdq.regions import ties

_MOVERS = (
    "Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "MaxPool", "Reshape",
    "Pad", "Resize", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze",
)  # fmt: skip


@lowering(any_of(*DEQUANTIZE), numerics=EXACT)
def float_bias(b: Builder, x: Const) -> Value:
    """Store an int32 bias as the floats that it stands for, which take no more room."""
    params = QuantParams.of(b.root)
    is_vector = x.size == max(x.shape, default=1) and not params.block_size
    require(x.dtype == DataType.INT32 and is_vector, "the codes are not a vector of int32")
    scale = known(params.constant_scale, "the parameters are not constant")
    zero_point = known(params.constant_zero_point, "the parameters are not constant")
    steps = (x.array.reshape(-1) - zero_point).astype(np.float32)
    return b.constant((steps * scale.astype(np.float32)).reshape(x.shape), b.root.outputs[0].dtype)


@lowering(any_of(*_MOVERS), numerics=EXACT)
def move_dequantized(b: Builder) -> list[Value]:
    """Put an operator that moves 8-bit codes between a DequantizeLinear and a QuantizeLinear.

    Quantizing a dequantized code gives it back. TensorRT takes codes nowhere else, and itself
    removes the pair again.
    """
    moves_codes = ties(b.root) and operand(b.root).dtype in (DataType.INT8, DataType.UINT8)
    require(moves_codes, "the operator does not move 8-bit codes")
    neighbour = known(_quantizer_beside(b.root), "no per-tensor quantizer is next to it")
    params = QuantParams.of(neighbour)
    scale = known(Const.of(params.scale), "the parameters are not constant")
    zero_point = params.zero_point or b.constant(0, operand(b.root).dtype)
    require(
        scale.dtype == DataType.FLOAT and (scale.array > 0).all(),
        "the scale is not a positive float32",
    )
    inputs = [
        b.DequantizeLinear(value, scale, zero_point) if at in ties(b.root)[0].codes else value
        for at, value in enumerate(b.root.inputs)
    ]
    if b.root.op_type == "Pad":
        fill = input_at(b.root, 2) or b.constant(0, operand(b.root).dtype)
        inputs[2:3] = [b.DequantizeLinear(fill, scale, zero_point)]
    moved = b.multi(operator(b.root), len(b.root.outputs), *inputs, **b.root.attributes)
    return [
        b.QuantizeLinear(real, scale, zero_point) if real.dtype == DataType.FLOAT else real
        for real in moved
    ]


def _quantizer_beside(node: Node) -> Node | None:
    before = Quantized.of(operand(node))
    after = [user for user in node.outputs[0].consumers() if operator(user) in DEQUANTIZE]
    beside = [before.node] if before else after
    return next((quantizer for quantizer in beside if QuantParams.of(quantizer).per_tensor), None)
