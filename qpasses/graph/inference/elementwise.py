"""Operators that work element by element, or at least keep their input's shape."""

from __future__ import annotations

import onnx_ir as ir

from qpasses.graph.contents import TRACKED_TYPES, contents
from qpasses.graph.elementwise import BROADCASTING, COMPARISONS, UNARY
from qpasses.graph.inference.arithmetic import computed_contents, fits
from qpasses.graph.inference.facts import infers
from qpasses.graph.inference.symbols import Symbols
from qpasses.graph.operators import attribute, operand
from qpasses.graph.quantization import DEQUANTIZE, QUANTIZE, code_type
from qpasses.graph.sizes import dims
from qpasses.ops import Fact


@infers(
    "BatchNormalization", "Clip", "CumSum", "InstanceNormalization", "LayerNormalization",
    "LogSoftmax", "PRelu", "ScatterElements", "ScatterND", "Softmax", "Trilu",
)  # fmt: skip
def like_input(node: ir.Node, symbols: Symbols) -> Fact | None:
    x = operand(node)
    return Fact(x.dtype, dims(x)) if len(node.outputs) == 1 else None


@infers(*UNARY)
def unary(node: ir.Node, symbols: Symbols) -> Fact:
    x = operand(node)
    return Fact(x.dtype, dims(x), computed_contents(node, x.dtype, symbols))


@infers("Identity")
def identity(node: ir.Node, symbols: Symbols) -> Fact:
    x = operand(node)
    return Fact(x.type, dims(x), contents(x))


@infers("Cast")
def cast(node: ir.Node, symbols: Symbols) -> Fact:
    x, dtype = operand(node), ir.DataType(attribute(node, "to"))
    elements = contents(x) if dtype in TRACKED_TYPES else None
    unchanged = elements is not None and all(fits(size, dtype) for size in elements)
    return Fact(dtype, dims(x), elements if unchanged else None)


@infers(*BROADCASTING)
def broadcasting(node: ir.Node, symbols: Symbols) -> Fact:
    typed = operand(node, 1 if node.op_type == "Where" else 0)
    dtype = ir.DataType.BOOL if node.op_type in COMPARISONS else typed.dtype
    shapes = [shape for value in node.inputs if (shape := dims(value)) is not None]
    # Before opset 7 an attribute says how the operands line up.
    if len(shapes) < len(node.inputs) or "broadcast" in node.attributes:
        return Fact(dtype)
    shape = symbols.broadcast(*shapes)
    return Fact(dtype, shape, computed_contents(node, dtype, symbols) if len(shape) <= 1 else None)


@infers(*QUANTIZE)
def quantize(node: ir.Node, symbols: Symbols) -> Fact:
    return Fact(code_type(node), dims(operand(node)))


@infers(*DEQUANTIZE)
def dequantize(node: ir.Node, symbols: Symbols) -> Fact:
    stated = attribute(node, "output_dtype")
    return Fact(ir.DataType(stated) if stated else operand(node, 1).dtype, dims(operand(node)))


@infers("DynamicQuantizeLinear")
def dynamic_quantize(node: ir.Node, symbols: Symbols) -> list[Fact]:
    codes = Fact(ir.DataType.UINT8, dims(operand(node)))
    return [codes, Fact(ir.DataType.FLOAT, ()), Fact(ir.DataType.UINT8, ())]
