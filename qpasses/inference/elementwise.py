"""Operators that work element by element, with the arithmetic that shapes go through."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from qpasses.graph.contents import contents
from qpasses.graph.operators import attribute, operand
from qpasses.graph.quantization import DEQUANTIZE, QUANTIZE, code_type
from qpasses.graph.sizes import Dim, Dims, dims, exact_quotient, is_nonnegative
from qpasses.inference.facts import Fact, infers
from qpasses.inference.symbols import Symbols

_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")


def _equal(left: Dim, right: Dim) -> Dim | None:
    if left == right:
        return 1
    return 0 if is_nonnegative(left - right - 1) or is_nonnegative(right - left - 1) else None


_ARITHMETIC: dict[str, Callable[..., Dim | None]] = {
    "Add": lambda left, right: left + right,
    "Sub": lambda left, right: left - right,
    "Mul": lambda left, right: left * right,
    "Div": exact_quotient,
    "Equal": _equal,
    "Where": lambda choice, yes, no: {1: yes, 0: no}.get(choice),
}


@infers(
    "Abs", "Atan", "BatchNormalization", "Ceil", "Clip", "Cos", "CumSum", "Elu", "Erf", "Exp",
    "Floor", "Gelu", "HardSigmoid", "HardSwish", "InstanceNormalization", "LayerNormalization",
    "LeakyRelu", "Log", "LogSoftmax", "Neg", "Not", "Reciprocal", "Relu", "Round", "ScatterND",
    "Sigmoid", "Sin", "Softmax", "Softplus", "Sqrt", "Tanh",
)  # fmt: skip
def like_input(node: ir.Node, symbols: Symbols) -> Fact | None:
    x = operand(node)
    return Fact(x.dtype, dims(x)) if len(node.outputs) == 1 else None


@infers("Identity")
def identity(node: ir.Node, symbols: Symbols) -> Fact:
    x = operand(node)
    return Fact(x.type, dims(x), contents(x))


@infers("Cast")
def cast(node: ir.Node, symbols: Symbols) -> Fact:
    x, dtype = operand(node), ir.DataType(attribute(node, "to"))
    return Fact(dtype, dims(x), contents(x) if dtype in (ir.DataType.INT64, x.dtype) else None)


@infers(*_ARITHMETIC, *_COMPARISONS, "And", "Max", "Min", "Mod", "Or", "Pow", "Sum", "Xor")
def broadcasting(node: ir.Node, symbols: Symbols) -> Fact:
    typed = operand(node, 1 if node.op_type == "Where" else 0)
    dtype = ir.DataType.BOOL if node.op_type in _COMPARISONS else typed.dtype
    shapes = [shape for value in node.inputs if (shape := dims(value)) is not None]
    if len(shapes) < len(node.inputs):
        return Fact(dtype)
    shape = symbols.broadcast(*shapes)
    followed = typed.dtype == ir.DataType.INT64 and len(shape) <= 1
    return Fact(dtype, shape, _computed_contents(node) if followed else None)


def _computed_contents(node: ir.Node) -> Dims | None:
    operands = [known for value in node.inputs if (known := contents(value))]
    if node.op_type not in _ARITHMETIC or len(operands) < len(node.inputs):
        return None
    length = max(map(len, operands))
    stretched = (known * length if len(known) == 1 else known for known in operands)
    results = [_ARITHMETIC[node.op_type](*elements) for elements in zip(*stretched, strict=True)]
    known = tuple(size for size in results if size is not None and _fits_int64(size))
    return known if len(known) == length else None


def _fits_int64(size: Dim) -> bool:
    return not isinstance(size, int) or -(2**63) <= size < 2**63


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
