"""What validation needs to know about operators. None is told apart by its domain."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from qpasses.execution.program import Node, Program

MOVEMENT = frozenset({
    "Cast", "CastLike", "Concat", "Expand", "Flatten", "Gather", "Identity", "Pad", "Reshape",
    "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze",
})  # fmt: skip
"""Their output holds the numbers of their data input."""

TABLES = {
    "Gather": {1: 0},
    "GatherElements": {1: 0},
    "GatherBlockQuantized": {1: 0},
    "EmbedLayerNormalization": {0: 2, 1: 4, 8: 3},
    "QEmbedLayerNormalization": {0: 2, 1: 4, 8: 3},
}
"""By operator: the position of each index input, and that of the table it reaches."""

_STEPS = frozenset({
    "ArgMax", "ArgMin", "Ceil", "Cos", "Equal", "Floor", "Greater", "GreaterOrEqual", "Hardmax",
    "Less", "LessOrEqual", "NonMaxSuppression", "Sign", "Sin", "TopK",
})  # fmt: skip
"""Besides quantizers: the last bit of their input can change their output by far more."""

_WRITES_CODES = ("QuantizeLinear", "DynamicQuantizeLinear", "QLinear", "QGemm")
_ROUNDS_TO_CODES = (*_WRITES_CODES, "DynamicQuantize", "Round")
_TAKES_SCALES = (*_ROUNDS_TO_CODES, "Dequantize", "MatMulIntegerToFloat", "QAttention", "QEmbed")


def quantizes(node: Node) -> bool:
    """Whether the node rounds to codes, be they its output or used inside it."""
    return node.op.startswith(_ROUNDS_TO_CODES)


def takes_scales(node: Node) -> bool:
    """Whether the node's float constants, its first input apart, are scales (or a bias)."""
    return node.op.startswith(_TAKES_SCALES)


def is_layer(node: Node) -> bool:
    """Whether other tools are likely to keep the node's result while changing how it is got."""
    return bool(node.proto.domain) or node.op.startswith(("Conv", "Gemm", "MatMul", "LayerNorm"))


def writes_codes(node: Node, program: Program) -> bool:
    """Whether the node ends a quantizer, be that one operator or its arithmetic spelled out."""
    if node.op == "Cast":
        dtype = ir.DataType(node.attribute("to"))
        return dtype.is_integer() and dtype.bitwidth <= 16
    if node.op == "Clip":
        source = program.producers.get(node.inputs[0])
        if source is not None and source.op == "Add":
            source = program.producers.get(source.inputs[0])
        return source is not None and source.op == "Round"
    return node.op.startswith(_WRITES_CODES)


def amplifies(node: Node) -> bool:
    """Whether rounding in an input can grow inside the node, where no code shows it."""
    hides_codes = node.op.startswith("DynamicQuantize") and node.op != "DynamicQuantizeLinear"
    return hides_codes or node.op in _STEPS or bool(node.bodies)


def quantizers_in_series(nodes: Iterable[Node], program: Program) -> int:
    depth: dict[str, int] = {}
    for node in nodes:
        own = (quantizes(node) or bool(node.bodies)) and node.writes[0] not in program.static
        deepest = max((depth.get(name, 0) for name in node.reads), default=0)
        depth.update(dict.fromkeys(node.writes, deepest + own))
    return max(depth.values(), default=0)
