"""The matmuls and convolutions of a model, and which of them onnxruntime runs in integers."""

from __future__ import annotations

from dataclasses import dataclass

from onnx_ir import DataType, Graph, Node, Value

from qpasses.graph.constants import Const
from qpasses.graph.operators import (
    attribute,
    definition,
    named_input,
    operand,
    operator,
    producer,
    weight_position,
)
from qpasses.graph.structure import walk
from qpasses.ops import Trait, operators
from qpasses_rules.targets.onnxruntime.analysis.node_units import dequantizer, fuses

_FUSIBLE = frozenset({"Conv", "Gemm", "MatMul"})
_LAYER = Trait.MATMUL | Trait.CONVOLUTION
_INT8_ACCURACY = 4
_KERNEL_BLOCKS = (16, 32, 64, 128, 256)
INTEGER_KERNELS = frozenset(
    described.name.rpartition(".")[2]
    for described in operators(Trait.INTEGER)
    if described.has(_LAYER)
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
            integer = described.has(Trait.INTEGER) or quantizes_in_blocks(node)
            return cls(node, name, quantized=integer, quantized_weight=True, integer=integer)
        x, w = (dequantizer(operand(node, position)) is not None for position in range(2))
        is_stored_narrow = w or _is_dequantized_by_arithmetic(operand(node, 1))
        return cls(node, name, x and w, is_stored_narrow, integer=kind in _FUSIBLE and fuses(node))

    @property
    def weight(self) -> Value:
        """The second operand, which in attention is an activation."""
        return operand(self.node, weight_position(self.node) or 1)


def quantizes_in_blocks(node: Node) -> bool:
    """Tell whether it is a MatMulNBits that rounds its input to int8, for an integer kernel."""
    if node.op_type != "MatMulNBits" or attribute(node, "accuracy_level") != _INT8_ACCURACY:
        return False
    zero_points = named_input(node, "zero_points")
    return (
        attribute(node, "bits") in (4, 8)
        and attribute(node, "block_size") in _KERNEL_BLOCKS
        and named_input(node, "g_idx") is None
        and (zero_points is None or zero_points.dtype == DataType.UINT8)
    )


def _is_dequantized_by_arithmetic(weight: Value) -> bool:
    while node := producer(weight, "Cast", "Mul", "Reshape", "Sub", "Transpose"):
        weight = operand(node)
    stored = Const.of(weight)
    return stored is not None and stored.dtype.is_integer() and stored.dtype.bitwidth <= 8


def layers(graph: Graph) -> list[Layer]:
    """In the order they run, subgraphs included. Types and shapes must have been inferred."""
    return [layer for node in walk(graph) if (layer := Layer.of(node))]
