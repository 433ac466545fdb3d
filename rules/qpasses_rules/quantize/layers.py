"""The float layers that can be quantized, as the rules and the planner both see them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from math import inf, prod
from typing import Any, Protocol, Self, TypeVar

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.graph.clamps import clamp_bounds
from qpasses.graph.operators import attribute, input_at, operand, operator, producer
from qpasses.graph.sizes import rank
from qpasses.graph.structure import is_read_once
from qpasses.ops import MICROSOFT
from qpasses.quantization.problem import PLAN, name_of_result
from qpasses.rewrite import Array, Builder, Const, Dequantized

CONVOLUTIONS = ("Conv", "ConvTranspose")
CARRIERS = ("Add", "AveragePool", "Concat", "MaxPool")
"""They have no weight, and are quantized only to save a trip through float."""
RARE_CARRIERS = ("GlobalAveragePool", "Mul")
"""These lose more than they gain, and so are for targets that have no float between layers."""
CLAMPS = ("Clip", "Relu")

UNPLANNED = "the plan leaves it as it is"


class Recipe(Protocol):
    @classmethod
    def parse(cls, plain: Mapping[str, Any]) -> Self:
        """Make a recipe of plain data, as a rule's cases give it."""


_Recipe = TypeVar("_Recipe", bound=Recipe)


def planned(b: Builder, kind: type[_Recipe]) -> _Recipe | None:
    """Give the recipe of this kind that the plan has for the root."""
    recipe = PLAN(b.options).get(name_of_result(b.root))
    if isinstance(recipe, Mapping):
        return kind.parse(recipe)
    return recipe if isinstance(recipe, kind) else None


def name_after(b: Builder, layer: Node) -> None:
    """Give the layer's name to the new node that does its work, and a share of it to the rest.

    So the report's nodes are found in the result, and a viewer or a profile shows what is whose.
    """
    name, kinds = layer.name, (layer.op_type, "MatMul" if layer.op_type == "Gemm" else None)
    worker = [node for node in b.nodes if node.op_type in kinds or node.domain == MICROSOFT][-1]
    for node in b.nodes:
        node.name = name if node is worker else b.fresh_name(f"{name}/{node.op_type}")
    b.root.name = b.nodes[-1].name  # The editor hands the root's name to the last node.


def float_constant(value: Value | None) -> Const | None:
    constant = Const.of(value)
    return constant if constant and constant.dtype == DataType.FLOAT and constant.size else None


@dataclass(frozen=True, eq=False)
class Linear:
    """A MatMul or Gemm of an activation and a stored matrix."""

    node: Node
    stored: Const
    is_transposed: bool

    @classmethod
    def of(cls, node: Node) -> Linear | None:
        if operator(node) not in ("MatMul", "Gemm") or attribute(node, "transA"):
            return None
        x, weight = operand(node), operand(node, 1)
        transpose = producer(weight, "Transpose")
        stored = float_constant(operand(transpose) if transpose else weight)
        if stored is None or len(stored.shape) != 2 or Const.of(x) or Dequantized.of(x):
            return None
        is_swapped = transpose is not None and list(attribute(transpose, "perm", [1, 0])) == [1, 0]
        return cls(node, stored, is_swapped != bool(attribute(node, "transB")))

    @property
    def x(self) -> Value:
        return operand(self.node)

    @property
    def shape(self) -> tuple[int, ...]:
        """The input channels and the columns."""
        return self.stored.shape[::-1] if self.is_transposed else self.stored.shape

    def weight(self, columns: slice = slice(None)) -> Array:
        matrix = self.stored.tensor.numpy()
        matrix = (matrix.T if self.is_transposed else matrix)[:, columns]
        return matrix if self.alpha == 1 else matrix * np.float32(self.alpha)

    @property
    def alpha(self) -> float:
        return float(attribute(self.node, "alpha", 1))

    @property
    def addend(self) -> Value | None:
        """What a Gemm adds, `beta` times."""
        return input_at(self.node, 2) if attribute(self.node, "beta") else None


@dataclass(frozen=True)
class Lookup:
    """A Gather of rows from a stored table."""

    node: Node
    table: Const

    @classmethod
    def of(cls, node: Node) -> Lookup | None:
        if operator(node) != "Gather" or attribute(node, "axis") not in (0, -2):
            return None
        table = float_constant(operand(node))
        if table is None or len(table.shape) != 2 or rank(operand(node, 1)) is None:
            return None
        return cls(node, table)


@dataclass(frozen=True)
class Unit:
    """A float32 operator on images, with the Relu or Clip that follows it."""

    node: Node
    last: Node

    @classmethod
    def starting_at(cls, node: Node) -> Unit | None:
        if operator(node) in CONVOLUTIONS:
            is_stored = all(float_constant(value) for value in node.inputs[1:] if value)
        else:
            is_stored = operator(node) in (*CARRIERS, *RARE_CARRIERS) and len(node.outputs) == 1
        result = node.outputs[0]
        if not is_stored or result.dtype != DataType.FLOAT or (rank(result) or 0) < 3:
            return None
        reader = result.consumers()[0] if is_read_once(result) else None
        has_clamp = reader and operator(reader) in CLAMPS and clamp_bounds(reader)
        unit = cls(node, reader if reader and has_clamp else node)
        return None if any(map(Const.of, unit.inputs)) else unit

    @classmethod
    def ending_at(cls, last: Node) -> Unit | None:
        first = operand(last).producer() if operator(last) in CLAMPS else last
        unit = cls.starting_at(first) if first else None
        return unit if unit and unit.last is last else None

    @property
    def is_convolution(self) -> bool:
        return self.node.op_type in CONVOLUTIONS

    @property
    def inputs(self) -> list[Value]:
        return [value for value in self.node.inputs[: 1 if self.is_convolution else None] if value]

    @property
    def result(self) -> Value:
        return self.last.outputs[0]

    @property
    def bounds(self) -> tuple[float, float]:
        return (self.last is not self.node and clamp_bounds(self.last)) or (-inf, inf)

    @property
    def groups(self) -> int:
        return int(attribute(self.node, "group", 1))

    def filters(self) -> Array:
        """Give the weight by group, output channel, input channel and tap."""
        weight = Const.of(operand(self.node, 1))
        assert weight is not None
        first, second, *taps = weight.shape
        grouped = weight.array.reshape(self.groups, first // self.groups, second, prod(taps))
        return grouped if self.node.op_type == "Conv" else grouped.swapaxes(1, 2)

    def as_weight(self, filters: Array) -> Array:
        """Undo `filters`. The number of input channels may have changed."""
        weight = Const.of(operand(self.node, 1))
        assert weight is not None
        grouped = filters if self.node.op_type == "Conv" else filters.swapaxes(1, 2)
        return grouped.reshape(-1, grouped.shape[2], *weight.shape[2:])
