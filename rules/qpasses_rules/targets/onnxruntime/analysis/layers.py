"""The matmuls and convolutions of a model, and which of them onnxruntime runs in integers."""

from __future__ import annotations

from dataclasses import dataclass

from onnx_ir import Graph, Node, Value

from qpasses.graph.operators import definition, operand, operator, weight_position
from qpasses.graph.structure import walk
from qpasses.ops import Trait, operators
from qpasses_rules.targets.onnxruntime.analysis.node_units import dequantizer, fuses

_FUSIBLE = frozenset({"Conv", "Gemm", "MatMul"})
_LAYER = Trait.MATMUL | Trait.CONVOLUTION
INTEGER_KERNELS = frozenset(
    one.name.rpartition(".")[2] for one in operators(Trait.INTEGER) if one.has(_LAYER)
)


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
        if not (described := definition(node)).has(_LAYER):
            return None
        if described.quantized:
            integer = described.has(Trait.INTEGER)
            return cls(node, name, quantized=integer, quantized_weight=True, integer=integer)
        x, w = (dequantizer(operand(node, position)) is not None for position in range(2))
        return cls(node, name, x and w, w, integer=kind in _FUSIBLE and fuses(node))

    @property
    def weight(self) -> Value:
        """The second operand, which in attention is an activation."""
        return operand(self.node, weight_position(self.node) or 1)


def layers(graph: Graph) -> list[Layer]:
    """In the order they run, subgraphs included. Types and shapes must have been inferred."""
    return [layer for node in walk(graph) if (layer := Layer.of(node))]
