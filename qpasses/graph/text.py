"""Nodes as short lines of text, for cases, traces and the rule catalogue."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import onnx_ir as ir

from qpasses.graph.constants import is_constant
from qpasses.graph.operators import operator

_MAX_SHOWN_ELEMENTS = 8

Namer = Callable[[ir.Value], str]


def _own_name(value: ir.Value) -> str:
    return value.name or ""


def node_lines(nodes: Iterable[ir.Node], name: Namer = _own_name) -> list[str]:
    """Give a line per node, with small constants in place and subgraphs indented below."""
    lines = []
    for node in nodes:
        inputs = ", ".join(operand_text(value, name) for value in node.inputs)
        plain = [attr for attr in node.attributes.values() if attr.type != ir.AttributeType.GRAPH]
        stated = ", ".join(sorted(f"{attr.name}={attribute_text(attr)}" for attr in plain))
        call = f"{operator(node)}<{stated}>" if stated else operator(node)
        lines.append(f"{', '.join(map(name, node.outputs))} = {call}({inputs})")
        for attr in node.attributes.values():
            if attr.type == ir.AttributeType.GRAPH:
                body = node_lines(attr.value, name)
                results = ", ".join(operand_text(value, name) for value in attr.value.outputs)
                lines += [f"  {attr.name} -> {results}:", *(f"    {line}" for line in body)]
    return lines


def operand_text(value: ir.Value | None, name: Namer = _own_name) -> str:
    if value is None:
        return '""'
    return _tensor(value.const_value) if value.const_value and is_constant(value) else name(value)


def _tensor(tensor: ir.TensorProtocol) -> str:
    shape = tensor.shape.numpy()
    kind = tensor.dtype.name.lower() + (f"[{','.join(map(str, shape))}]" if shape else "")
    if tensor.size > _MAX_SHOWN_ELEMENTS:
        return kind
    return f"{kind} {{{', '.join(map(_element, tensor.numpy().reshape(-1).tolist()))}}}"


def _element(element: object) -> str:
    return f"{element:.6g}" if isinstance(element, float) else repr(element)


def attribute_text(stated: ir.Attr) -> str:
    if stated.type == ir.AttributeType.TENSOR:
        return _tensor(stated.value)
    if stated.name in ("to", "output_dtype") and stated.value:
        return ir.DataType(stated.value).name.lower()
    if isinstance(stated.value, list | tuple):
        return f"[{', '.join(map(_element, stated.value))}]"
    return _element(stated.value)
