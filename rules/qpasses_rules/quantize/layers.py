"""The float layers that can be quantized, as the rules and the planner both see them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from math import inf, prod
from typing import Any, Protocol, Self, TypeVar

import numpy as np
from onnx_ir import DataType, LazyTensor, Node, Shape, Tensor, Value

from qpasses.graph.clamps import clamp_bounds
from qpasses.graph.layout import RESHAPING, permutation
from qpasses.graph.operators import attribute, input_at, operand, operator, producer
from qpasses.graph.sizes import rank, static_dims, static_size
from qpasses.graph.structure import is_read_once
from qpasses.ops import MICROSOFT
from qpasses.quantization.problem import PLAN, Tap, name_of_result
from qpasses.rewrite import Array, Builder, Const, Dequantized

CONVOLUTIONS = ("Conv", "ConvTranspose")
CARRIERS = ("Add", "AveragePool", "Concat", "MaxPool")
"""They have no weight, and are quantized only to save a trip through float."""
GATING = ("GlobalAveragePool", "Mul")
"""Carriers of SiLU and squeeze-and-excite, for targets that run them quickly or have no float."""
ACTIVATIONS = ("BatchNormalization", "HardSwish", "Sigmoid")
"""Carriers that onnxruntime alone gains by, since other runtimes fuse them into the layer."""
_WITH_PARAMETERS = (*CONVOLUTIONS, "BatchNormalization")
CLAMPS = ("Clip", "Relu")

_WORKERS = {"Gemm": "MatMul", "HardSwish": "Mul"}
"""The operators that do the work of others, once those are quantized."""
_DERIVING = ("Cast", "Identity", "Transpose", *RESHAPING)
_FLOATS = {DataType.BFLOAT16, DataType.DOUBLE, DataType.FLOAT, DataType.FLOAT16}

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
    name, kinds = layer.name, (layer.op_type, _WORKERS.get(layer.op_type))
    worker = [node for node in b.nodes if node.op_type in kinds or node.domain == MICROSOFT][-1]
    for node in b.nodes:
        node.name = name if node is worker else b.fresh_name(f"{name}/{node.op_type}")
    b.root.name = b.nodes[-1].name  # The editor hands the root's name to the last node.


def swap_last_axes(b: Builder, x: Value, axes: int) -> Value:
    return b.Transpose(x, perm=[*range(axes - 2), axes - 1, axes - 2])


def float_constant(value: Value | None) -> Const | None:
    """Give a float32 weight, also where it is cast or rearranged on its way to the layer.

    Folding leaves those nodes if their result would take more room, as it may while it is float.
    """
    constant = _derived_constant(value)
    return constant if constant and constant.dtype == DataType.FLOAT and constant.size else None


def _derived_constant(value: Value | None) -> Const | None:
    if value is None or (node := producer(value, *_DERIVING)) is None:
        return Const.of(value)
    source, shape, dtype = _derived_constant(operand(node)), static_dims(value), value.dtype
    if source is None or shape is None or dtype is None or not {source.dtype, dtype} <= _FLOATS:
        return None

    def read() -> Tensor[Array]:
        array = source.tensor.numpy().astype(dtype.numpy(), copy=False)
        is_transpose = node.op_type == "Transpose"
        return Tensor(array.transpose(permutation(node)) if is_transpose else array.reshape(shape))

    # Layers share a weight by its value, and each branch of an If may have a Cast of its own.
    shared = source.value if node.op_type in ("Cast", "Identity") else value
    return Const(shared, LazyTensor(read, dtype, Shape(shape)))


@dataclass(frozen=True, eq=False)
class Linear:
    """A MatMul or Gemm of an activation and a stored matrix, on either side."""

    node: Node
    stored: Const
    is_transposed: bool
    """The stored matrix has a column for each input channel."""
    is_left: bool = False
    """The weight is the first operand."""

    @classmethod
    def of(cls, node: Node) -> Linear | None:
        if operator(node) not in ("MatMul", "Gemm"):
            return None
        is_left = float_constant(operand(node)) is not None
        x, weight = node.inputs[1::-1] if is_left else node.inputs[:2]
        transpose = producer(weight, "Transpose")
        is_swapped = transpose is not None and permutation(transpose) == [1, 0]
        stored = float_constant(operand(transpose) if transpose and is_swapped else weight)
        if stored is None or len(stored.shape) < 2 or prod(stored.shape[:-2]) > 1:
            return None
        if float_constant(x) or Dequantized.of(x):
            return None
        has_axes = len(stored.shape) > 2
        if node.op_type == "MatMul" and (is_left or has_axes) and (rank(x) or 0) <= has_axes:
            return None
        is_swapped ^= bool(attribute(node, "transA" if is_left else "transB"))
        return cls(node, stored, is_swapped != is_left, is_left)

    @property
    def x(self) -> Value:
        return operand(self.node, int(self.is_left))

    @property
    def reads_columns(self) -> bool:
        """Whether the activation has its channels on the axis before the last."""
        is_swapped = bool(attribute(self.node, "transB" if self.is_left else "transA"))
        return is_swapped != self.writes_columns

    @property
    def writes_columns(self) -> bool:
        return self.is_left and rank(self.x) != 1

    @property
    def tap(self) -> Tap:
        return Tap(self.x, (rank(self.x) or 2) - 2 if self.reads_columns else -1, self.shape[0])

    @property
    def transposed_width(self) -> int:
        """The elements of each row that are moved, since the integer kernels take rows alone."""
        return self.reads_columns * self.shape[0] + self.writes_columns * self.shape[1]

    @property
    def added_axes(self) -> int:
        """How many leading axes of size 1 the result gets from the weight."""
        return max(len(self.stored.shape) - max(rank(self.x) or 0, 2), 0)

    @property
    def shape(self) -> tuple[int, ...]:
        """The input channels and the columns."""
        return self.stored.shape[:-3:-1] if self.is_transposed else self.stored.shape[-2:]

    def weight(self, columns: slice = slice(None)) -> Array:
        matrix = self.stored.tensor.numpy().reshape(self.stored.shape[-2:])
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
        kinds = *CONVOLUTIONS, *CARRIERS, *GATING, *ACTIVATIONS
        if operator(node) not in kinds or len(node.outputs) > 1:
            return None
        is_stored = all(map(float_constant, cls(node, node).parameters))
        result = node.outputs[0]
        is_image = operator(node) in CONVOLUTIONS or (rank(result) or 0) > 2
        if not is_stored or result.dtype != DataType.FLOAT or not is_image:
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
        count = 1 if self.node.op_type in _WITH_PARAMETERS else None
        return [value for value in self.node.inputs[:count] if value]

    @property
    def parameters(self) -> list[Value]:
        return [value for value in self.node.inputs[len(self.inputs) :] if value]

    @property
    def result(self) -> Value:
        return self.last.outputs[0]

    @property
    def bounds(self) -> tuple[float, float]:
        return (self.last is not self.node and clamp_bounds(self.last)) or (-inf, inf)

    @property
    def groups(self) -> int:
        return int(attribute(self.node, "group", 1))

    @property
    def weight(self) -> Const:
        weight = float_constant(operand(self.node, 1))
        assert weight is not None
        return weight

    @property
    def layouts(self) -> dict[Value, tuple[int, int]]:
        """The rank and the channels of each image, or 0 if unknown. A weight tells both."""
        if not self.is_convolution:
            images = *self.inputs, self.result
            return {x: (rank(x) or 0, static_size(x, 1) or 0) for x in images}
        (first, second, *_), axes = self.weight.shape, len(self.weight.shape)
        sides = [(axes, second * self.groups), (axes, first)]
        sides = sides if self.node.op_type == "Conv" else sides[::-1]
        return dict(zip([*self.inputs, self.result], sides, strict=True))

    def filters(self) -> Array:
        """Give the weight by group, output channel, input channel and tap."""
        first, second, *taps = self.weight.shape
        grouped = self.weight.array.reshape(self.groups, first // self.groups, second, prod(taps))
        return grouped if self.node.op_type == "Conv" else grouped.swapaxes(1, 2)

    def as_weight(self, filters: Array) -> Array:
        """Undo `filters`. The number of input channels may have changed."""
        grouped = filters if self.node.op_type == "Conv" else filters.swapaxes(1, 2)
        return grouped.reshape(-1, grouped.shape[2], *self.weight.shape[2:])
