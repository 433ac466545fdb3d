"""onnxruntime's own operators, which ONNX has no schemas for."""

from __future__ import annotations

import onnx_ir as ir

from qpasses.graph.operators import MICROSOFT, attribute, operand
from qpasses.graph.sizes import dims
from qpasses.inference.facts import Fact, infers
from qpasses.inference.layers import matmul_dims
from qpasses.inference.symbols import Symbols


def _microsoft(*op_types: str) -> list[str]:
    return [f"{MICROSOFT}.{op_type}" for op_type in op_types]


@infers(
    *_microsoft("BiasGelu", "FastGelu", "Gelu", "QuickGelu", "SkipLayerNormalization"),
    *_microsoft("QLinearLeakyRelu", "QLinearSigmoid", "QLinearSoftmax"),
)
def like_input(node: ir.Node, symbols: Symbols) -> Fact:
    return Fact(operand(node).dtype, dims(operand(node)))


@infers(*_microsoft("DynamicQuantizeMatMul", "MatMulIntegerToFloat"))
def integer_matmul(node: ir.Node, symbols: Symbols) -> Fact:
    shape = matmul_dims(dims(operand(node)), dims(operand(node, 1)), symbols)
    return Fact(operand(node, 2).dtype, shape)


@infers(*_microsoft("MatMulNBits"))
def matmul_n_bits(node: ir.Node, symbols: Symbols) -> Fact:
    rows = dims(operand(node))
    return Fact(operand(node).dtype, None if rows is None else (*rows[:-1], attribute(node, "N")))
