"""How a model is quantized: the style of its operators, and the kinds of its quantized tensors."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from onnx_ir import DataType, Graph, Node, Value

from qpasses.graph.constants import Const
from qpasses.graph.operators import attribute, input_at, operand, producer, quantized_inputs
from qpasses.graph.quantization import QUANTIZE, is_single
from qpasses.graph.structure import walk
from qpasses.ops import QuantizedInput

_PACKED = ("GatherBlockQuantized", "MatMulNBits")
_CONVERSIONS = ("BitwiseXor", "Cast", "Gather", "Identity", "Reshape", "Transpose")


class Kind(NamedTuple):
    role: str
    """`weight`, `bias` or `activation`."""
    type: str
    granularity: str | None
    """None where the operator does not show it."""
    symmetric: bool


def styles(graph: Graph) -> list[str]:
    """Any of `dynamic`, `Q/DQ` and `QOperator`; else `weight-only`; empty for a float model."""
    found = {style for node in walk(graph) if (style := _style(node))}
    return sorted(found) or (["weight-only"] if kinds(graph) else [])


def kinds(graph: Graph) -> Counter[Kind]:
    """How many quantized tensors there are of each kind."""
    by_tensor: dict[Value, Kind] = {}
    for node in walk(graph):
        for codes, inputs in quantized_inputs(node):
            by_tensor.setdefault(_stored_codes(codes) or codes, _kind(node, codes, inputs))
    for node in walk(graph):
        if kind := _cast_weight(node):
            by_tensor.setdefault(_stored_codes(operand(node)) or operand(node), kind)
    return Counter(by_tensor.values())


def _cast_weight(node: Node) -> Kind | None:
    """A weight whose dequantization is spelled out as Cast, perhaps Sub, and Mul."""
    stored = Const.of(operand(node)) if node.op_type == "Cast" else None
    if stored is None or len(stored.shape) < 2 or stored.dtype in (DataType.BOOL, DataType.STRING):
        return None
    users = node.outputs[0].consumers()
    subtractions = [user for user in users if user.op_type == "Sub"]
    is_zero_point = any(operand(user, 1) is node.outputs[0] for user in subtractions)
    if stored.dtype.bitwidth > 8 or is_zero_point:
        return None
    return Kind("weight", stored.dtype.name.lower(), None, symmetric=not subtractions)


def _style(node: Node) -> str | None:
    if node.op_type.startswith("DynamicQuantize"):
        return "dynamic"
    if node.op_type.startswith("QLinear") or node.op_type == "QGemm":
        return "QOperator"
    if node.op_type == "DequantizeLinear" and (source := _quantizer_of(operand(node))):
        is_static = Const.of(operand(source, 1)) is not None
        return None if Const.of(operand(source)) else "Q/DQ" if is_static else "dynamic"
    return None


def _quantizer_of(codes: Value) -> Node | None:
    """PyTorch exports an idle Cast within each pair."""
    cast = producer(codes, "Cast")
    return producer(operand(cast) if cast else codes, *QUANTIZE)


def _kind(node: Node, codes: Value, inputs: QuantizedInput) -> Kind:
    dtype, zero_point = codes.dtype or DataType.UNDEFINED, input_at(node, inputs.zero_point)
    stored_role = "bias" if dtype == DataType.INT32 else "weight"
    role = stored_role if _stored_codes(codes) else "activation"
    if node.op_type == "MatMulBnb4":
        codebook = "nf4" if attribute(node, "quant_type") else "fp4"
        return Kind(role, codebook, _granularity(node, None), symmetric=True)
    if node.op_type in _PACKED and dtype == DataType.UINT8:
        blocks = f"blocks of {attribute(node, 'block_size', 128)}"
        return Kind(role, f"uint{attribute(node, 'bits', 4)}", blocks, zero_point is None)
    scale = input_at(node, inputs.scale)
    granularity = _granularity(node, scale or zero_point)
    return Kind(role, dtype.name.lower(), granularity, _is_midpoint(zero_point, dtype))


def _stored_codes(codes: Value) -> Value | None:
    """Find the constant that the codes are picked, rearranged, converted or quantized from."""
    while source := producer(codes, *QUANTIZE, *_CONVERSIONS):
        codes = operand(source)
    return codes if codes.is_initializer() else None


def _granularity(node: Node, parameter: Value | None) -> str | None:
    if block_size := attribute(node, "block_size"):
        return f"blocks of {block_size}"
    if parameter is None:
        return None
    return "per tensor" if is_single(parameter) else "per channel"


def _is_midpoint(zero_point: Value | None, dtype: DataType) -> bool:
    middle = 2 ** (dtype.bitwidth - 1) if dtype.name.startswith("UINT") else 0
    if zero_point is None:
        return middle == 0
    return (constant := Const.of(zero_point)) is not None and constant.is_all(middle)
