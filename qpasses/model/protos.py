"""How graphs nest in protobuf messages."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeAlias

import onnx

Body: TypeAlias = onnx.GraphProto | onnx.FunctionProto

_GRAPH, _GRAPHS = onnx.AttributeProto.GRAPH, onnx.AttributeProto.GRAPHS


def subgraphs_of(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    found: list[onnx.GraphProto] = []
    for stated in node.attribute[:]:
        if (kind := stated.type) == _GRAPH and not stated.ref_attr_name:
            found.append(stated.g)
        elif kind == _GRAPHS:
            found.extend(stated.graphs)
    return found


def bodies(*outermost: Body) -> Iterator[Body]:
    """Yield these and all nested graphs. Each may be edited before its nodes are entered."""
    for body in outermost:
        yield body
        for node in body.node[:]:
            if inner := subgraphs_of(node):
                yield from bodies(*inner)
