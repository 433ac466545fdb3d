"""Reading a node through its schema, whichever opset it was written for."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

import onnx
import onnx_ir as ir

from qpasses import ops
from qpasses.graph.constants import Const

RANDOM = frozenset(described.name for described in ops.operators(ops.Trait.RANDOM))
COMMUTATIVE = frozenset({
    "Add", "And", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Equal", "Mul", "Or", "Xor",
})  # fmt: skip


@dataclass(frozen=True)
class Signature:
    """An ONNX schema, copied once out of its slow C++ accessors."""

    schema: onnx.defs.OpSchema
    inputs: tuple[str, ...]
    input_types: tuple[str, ...]
    """The type variable of each input."""
    allowed_types: dict[str, frozenset[str]]
    defaults: dict[str, Any]
    """Every attribute, with None where it has no default."""

    def type_variable(self, position: int) -> str:
        return self.input_types[min(position, len(self.input_types) - 1)]

    def accepts(self, position: int, dtype: ir.DataType) -> bool:
        variable = self.type_variable(position)
        allowed = self.allowed_types.get(variable, {variable})
        return any(f"tensor({dtype.name.lower()})" in kind for kind in allowed)


@cache
def signature(domain: str, op_type: str, opset: int | None) -> Signature | None:
    """Give an operator's signature; None if ONNX does not define it at this opset."""
    if opset is None or not onnx.defs.has(op_type, opset, domain):
        return None
    schema = onnx.defs.get_schema(op_type, opset, domain)
    return Signature(
        schema,
        inputs=tuple(formal.name for formal in schema.inputs),
        input_types=tuple(formal.type_str for formal in schema.inputs),
        allowed_types={
            constraint.type_param_str: frozenset(constraint.allowed_type_strs)
            for constraint in schema.type_constraints
        },
        defaults={
            name: ir.serde.deserialize_attribute(formal.default_value).value
            if formal.default_value.name
            else None
            for name, formal in schema.attributes.items()
        },
    )


def signature_of(node: ir.Node) -> Signature | None:
    return signature(node.domain, node.op_type, node.version)


def definition(node: ir.Node) -> ops.Operator:
    """Give the description of the node's operator, which is blank if it has none."""
    return ops.lookup(node.domain, node.op_type)


def operator(node: ir.Node) -> str:
    """Give the operator's full name: `Relu`, or `com.microsoft.Gelu`."""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def describe(node: ir.Node) -> str:
    return f"node {node.name!r} ({operator(node)})"


def producer(value: ir.Value | None, *operators: str) -> ir.Node | None:
    """Give the node that computes the value, if it is one of these operators."""
    node = value.producer() if value is not None else None
    return node if node is not None and operator(node) in operators else None


def input_at(node: ir.Node, position: int | None) -> ir.Value | None:
    """Give an optional input, whether it is left blank or left off."""
    return node.inputs[position] if position is not None and position < len(node.inputs) else None


def operand(node: ir.Node, position: int = 0) -> ir.Value:
    """Give an input that the operator requires."""
    value = node.inputs[position]
    assert value is not None
    return value


def named_input(node: ir.Node, name: str) -> ir.Value | None:
    known = signature_of(node)
    names = known.inputs if known else definition(node).input_names
    return input_at(node, names.index(name)) if name in names else None


def weight_position(node: ir.Node) -> int | None:
    """Tell which input is the weight; None if the node is no matmul or convolution."""
    return definition(node).find(definition(node).weight)


def quantized_inputs(node: ir.Node) -> list[tuple[ir.Value, ops.QuantizedInput]]:
    """List the codes that the node reads, each with where its parameters stand."""
    layout = definition(node).quantized_inputs
    return [(codes, at) for at in layout if (codes := input_at(node, at.codes))]


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    """Give the attribute's value, else the schema's default, else `default`."""
    if (stated := node.attributes.get(name)) is not None:
        return stated.value
    implied = (signature_of(node) or definition(node)).defaults.get(name)
    return default if implied is None else implied


def integers(node: ir.Node, name: str) -> list[int] | None:
    """Read a list such as `axes`, attribute or input: empty if absent, None if not constant."""
    if (value := named_input(node, name)) is None:
        return list(attribute(node, name, ()))
    constant = Const.of(value)
    return None if constant is None else constant.array.reshape(-1).tolist()


def identity_takes(value: ir.Value, opset: int) -> bool:
    """Say whether an Identity can copy the value. onnxruntime's lacks the narrowest types."""
    if isinstance(value.type, ir.OptionalType):
        return opset >= 16
    if isinstance(value.type, ir.SequenceType):
        return opset >= 14
    if value.dtype is None or value.dtype == ir.DataType.STRING:
        return True
    return value.dtype.bitwidth >= 8 and value.dtype != ir.DataType.FLOAT8E8M0
