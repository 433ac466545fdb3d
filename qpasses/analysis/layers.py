"""The matmuls and convolutions of a model, and which of them onnxruntime runs in integers."""

from __future__ import annotations

from dataclasses import dataclass

from onnx_ir import Graph, Node, Value

from qpasses.analysis.units import dequantizer, fuses
from qpasses.graph.operators import MICROSOFT, operand, operator
from qpasses.graph.structure import walk

_FUSIBLE = frozenset({"Conv", "Gemm", "MatMul"})
_FLOAT = _FUSIBLE | {
    "ConvTranspose",
    *(f"{MICROSOFT}.{name}" for name in ("Attention", "FusedConv", "FusedGemm", "FusedMatMul")),
}
_WEIGHT_ONLY = frozenset({f"{MICROSOFT}.MatMulBnb4", f"{MICROSOFT}.MatMulNBits"})
# The integer kernels, each with the position of its weight.
_INTEGER = {
    "ConvInteger": 1,
    "MatMulInteger": 1,
    "QLinearConv": 3,
    "QLinearMatMul": 3,
    f"{MICROSOFT}.DynamicQuantizeMatMul": 1,
    f"{MICROSOFT}.MatMulIntegerToFloat": 1,
    f"{MICROSOFT}.QAttention": 1,
    f"{MICROSOFT}.QGemm": 3,
    f"{MICROSOFT}.QLinearConv": 3,
}
INTEGER_KERNELS = frozenset(name.rpartition(".")[2] for name in _INTEGER)


@dataclass(frozen=True)
class Layer:
    node: Node
    name: str
    quantized: bool
    """Both operands are quantized, so an integer kernel could compute it."""
    quantized_weight: bool
    integer: bool
    """onnxruntime's CPU provider, with default options on x86-64, runs it in an integer kernel."""

    @classmethod
    def of(cls, node: Node) -> Layer | None:
        kind, name = operator(node), node.name or ""
        if kind in _INTEGER:
            return cls(node, name, quantized=True, quantized_weight=True, integer=True)
        if kind in _WEIGHT_ONLY:
            return cls(node, name, quantized=False, quantized_weight=True, integer=False)
        if kind not in _FLOAT:
            return None
        x, w = (dequantizer(operand(node, position)) is not None for position in range(2))
        return cls(node, name, x and w, w, integer=kind in _FUSIBLE and fuses(node))

    @property
    def weight(self) -> Value:
        """The second operand, which in attention is an activation."""
        return operand(self.node, weight_position(self.node) or 1)


def layers(graph: Graph) -> list[Layer]:
    """In the order they run, subgraphs included. Types and shapes must have been inferred."""
    return [layer for node in walk(graph) if (layer := Layer.of(node))]


def weight_position(node: Node) -> int | None:
    """Which input is the weight; None if the node is no matmul or convolution."""
    kind = operator(node)
    return 1 if kind in _FLOAT or kind in _WEIGHT_ONLY else _INTEGER.get(kind)
