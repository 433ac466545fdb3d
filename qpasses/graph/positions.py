"""Which operators treat each position along an axis apart from the others."""

from __future__ import annotations

import onnx_ir as ir

from qpasses.graph.elementwise import BROADCASTING, UNARY
from qpasses.graph.layout import permutation
from qpasses.graph.operators import attribute, integers, operand, operator, weight_position
from qpasses.graph.quantization import DEQUANTIZE, QUANTIZE, QuantParams
from qpasses.graph.sizes import dims, rank, static_size
from qpasses.ops import MICROSOFT

# DynamicQuantizeMatMul is missing on purpose: its scale depends on every position.
MATMULS = frozenset({
    "MatMul", "MatMulInteger", "QLinearMatMul", f"{MICROSOFT}.MatMulIntegerToFloat",
    f"{MICROSOFT}.MatMulNBits", f"{MICROSOFT}.MatMulBnb4",
})  # fmt: skip
_ELEMENTWISE = frozenset({*UNARY, *BROADCASTING, "Cast", "Clip", "Identity", "IsNaN"})
_NORMALIZATIONS = ("LayerNormalization", "RMSNormalization")
_SINGLE_AXIS_SOFTMAX = 13


def input_axes(node: ir.Node, axis: int) -> dict[int, int] | None:
    """Follow an axis of the result back: give its number in each input that varies along it.

    None if a position of the result may depend on other positions of the inputs.
    """
    name, result = operator(node), dims(node.outputs[0])
    inputs = {position: value for position, value in enumerate(node.inputs) if value}
    if result is None or len(node.outputs) > 1:
        return None
    from_end = axis - len(result)
    if name == "Transpose":
        return {0: order[axis]} if (order := permutation(node)) else None
    if name == "Reshape":
        is_kept = (dims(inputs[0]) or ())[: axis + 1] == result[: axis + 1]
        return {0: axis} if is_kept else None
    if name in MATMULS:
        is_packed = attribute(node, "N") is not None
        right = inputs.pop(weight_position(node) or 1)
        ranks = rank(inputs[0]) or 0, 2 if is_packed else rank(right) or 0
        if from_end != -2 or min(ranks) < 2:
            return None
        inputs = {0: inputs[0]} if is_packed else inputs
    elif name == "ReduceMean":
        axes = integers(node, "axes")
        if not axes or not attribute(node, "keepdims") or {axis, from_end} & {*axes}:
            return None
        inputs = {0: inputs[0]}
    elif not _is_apart(node, axis, len(result)):
        return None
    counts = {position: rank(value) for position, value in inputs.items()}
    if None in counts.values():
        return None
    return {
        position: count + from_end
        for position, count in counts.items()
        if count and count >= -from_end and static_size(operand(node, position), from_end) != 1
    }


def _is_apart(node: ir.Node, axis: int, count: int) -> bool:
    name = operator(node)
    if name in _NORMALIZATIONS or (
        name == "Softmax" and (node.version or 0) < _SINGLE_AXIS_SOFTMAX
    ):
        return bool(axis < attribute(node, "axis") % count)
    if name == "Softmax":
        return bool(axis != attribute(node, "axis") % count)
    if name in (*QUANTIZE, *DEQUANTIZE):
        return QuantParams.of(node).per_tensor
    return name in _ELEMENTWISE
