"""Objections that several targets share. Each reads on from the node: "node 'a' (Op) is ..."."""

from onnx_ir import Node

from qpasses.graph.operators import operand, signature_of
from qpasses.graph.quantization import DEQUANTIZE, QUANTIZE
from qpasses.graph.sizes import dims, rank
from qpasses.rewrite import Objection
from qpasses_rules.targets.shared.conditions import objects_to


def standard_only(node: Node) -> str | None:
    """Any operator or form that the model's opset of `ai.onnx` does not define."""
    if node.domain:
        return "is not an ai.onnx operator"
    return _beyond_the_schema(node) if signature_of(node) else f"is not in opset {node.version}"


def _beyond_the_schema(node: Node) -> str | None:
    """Forms that onnxruntime runs and ONNX does not define."""
    if node.op_type == "STFT" and rank(operand(node)) == 2:
        return "has a signal with no axis for its real and imaginary parts"
    if node.op_type in QUANTIZE + DEQUANTIZE and (node.version or 0) < 13:
        length, *_ = dims(operand(node, 1)) or (1,)
        if isinstance(length, int) and length > 1:
            return "has a scale per axis before opset 13"
    return None


def without(*operators: str, reason: str) -> Objection:
    return objects_to(operators, lambda _: True, reason)


no_integer_products = without(
    "ConvInteger", "MatMulInteger", "QLinearConv", "QLinearMatMul", reason="multiplies integers"
)
