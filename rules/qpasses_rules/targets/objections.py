"""Objections that several targets share. Each reads on from the node: "node 'a' (Op) is ..."."""

from onnx_ir import Node

from qpasses.graph.operators import operator, signature_of
from qpasses.rewrite import Objection


def standard_only(node: Node) -> str | None:
    if node.domain:
        return "is not an ai.onnx operator"
    return None if signature_of(node) else f"is not in opset {node.version}"


def without(*operators: str, reason: str) -> Objection:
    refused = frozenset(operators)
    return lambda node: reason if operator(node) in refused else None


no_integer_products = without(
    "ConvInteger", "MatMulInteger", "QLinearConv", "QLinearMatMul", reason="multiplies integers"
)
