"""What a value is for, judged by the nodes that it reaches."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from onnx.helper import tensor_dtype_to_np_dtype

from qpasses.graph.constants import Array
from qpasses.validation.operators import MOVEMENT, TABLES
from qpasses.validation.program import Node, Program

_MAX_USES = 200


class Kind(IntEnum):
    """Of two kinds that a value is used as, the later one decides what it may hold."""

    DATA = 0
    FACTOR = 1
    CODES = 2
    QUANTIZED = 3
    POSITIVE = 4
    COUNT = 5
    MASK = 6
    LENGTH = 7
    LAST_POSITION = 8
    INDEX = 9


class Grid(NamedTuple):
    """The quantizer that a value feeds."""

    scale: Array
    zero_point: Array
    axis: int


@dataclass
class Role:
    kind: Kind = Kind.DATA
    rows: int | None = None
    """Of the smallest table that an index reaches, if known."""
    grid: Grid | None = None
    sizes: dict[int, int] = field(default_factory=dict)
    """By axis: the size that a weight demands."""


class _Use(NamedTuple):
    node: Node
    position: int
    program: Program


_KEEPS_SHAPE = frozenset({
    "Cast", "CastLike", "Clip", "DequantizeLinear", "DynamicQuantizeLinear", "Identity",
    "QuantizeLinear", "Relu",
})  # fmt: skip
_KEEPS_NUMBERS = MOVEMENT | {"Clip", "Max", "MaxPool", "Min", "Relu"}
_SCALING = frozenset({"Mul", "Sub"})
_KINDS: dict[Kind, dict[str, tuple[int, ...]]] = {
    Kind.FACTOR: {"Mul": (0, 1)},
    Kind.CODES: {"DequantizeLinear": (0,)},
    Kind.POSITIVE: {
        "Div": (1,), "Mod": (1,), "Reciprocal": (0,), "Sqrt": (0,), "Log": (0,), "Resize": (2,),
        "QuantizeLinear": (1,), "DequantizeLinear": (1,), "BatchNormalization": (4,),
        "QLinearMatMul": (1, 4, 6), "QLinearConv": (1, 4, 6), "MatMulIntegerToFloat": (2, 3),
    },
    Kind.COUNT: {
        "ConstantOfShape": (0,), "Expand": (1,), "Loop": (0,), "Pad": (1,), "Range": (1, 2),
        "Reshape": (1,), "Resize": (3,), "Slice": (2, 4), "Tile": (1,), "TopK": (1,), "Pow": (1,),
    },
    Kind.MASK: {
        "Attention": (3,), "QAttention": (5,), "MultiHeadAttention": (4,),
        "EmbedLayerNormalization": (7,), "QEmbedLayerNormalization": (7,),
    },
    Kind.LENGTH: {
        "GRU": (4,), "LSTM": (4,), "RNN": (4,), "DynamicQuantizeLSTM": (4,),
        "ReverseSequence": (1,), "GroupQueryAttention": (6,),
    },
    Kind.LAST_POSITION: {"GroupQueryAttention": (5,)},
}  # fmt: skip
_WEIGHT_AT = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3, "MatMul": 1, "MatMulInteger": 1}
_COMPARISONS = frozenset({"Greater", "GreaterOrEqual", "Less", "LessOrEqual"})


def role_of(name: str, program: Program, is_float: bool) -> Role:
    role = Role()
    for use in _uses(name, program, _KEEPS_NUMBERS if is_float else _KEEPS_NUMBERS | {"Add"}):
        role.kind = max(role.kind, _kind(use, is_float))
        if rows := _rows(use):
            role.rows = min(rows, role.rows or rows)
        role.grid = role.grid or _grid(use)
    for use in _uses(name, program, _KEEPS_SHAPE):
        role.sizes = _sizes(use) | role.sizes
    if role.kind < Kind.MASK:
        role.kind = _named_kind(name, is_float) or role.kind
    return role


def static_shape(name: str, program: Program) -> tuple[int, ...] | None:
    """The shape of a constant or an input, seen through nodes that keep it. 0 where unknown."""
    while (node := program.producers.get(name)) is not None:
        if node.op == "Transpose" and (shape := static_shape(node.inputs[0], program)):
            order = node.attribute("perm") or reversed(range(len(shape)))
            return tuple(shape[axis] for axis in order)
        if node.op not in _KEEPS_SHAPE and not (name in program.static and node.op in _SCALING):
            return None
        name = node.inputs[0]
    if (tensor := program.constants.get(name, program.defaults.get(name))) is not None:
        return tuple(tensor.dims)
    if name in program.inputs:
        return tuple(max(size.dim_value, 0) for size in program.inputs[name].tensor_type.shape.dim)
    return static_shape(name, program.outer) if program.outer else None


def _uses(name: str, program: Program, through: frozenset[str]) -> Iterator[_Use]:
    """The nearest uses of the value, and of what these operators make of it."""
    pending, seen = deque([(name, program)]), set[Node]()
    while pending and len(seen) < _MAX_USES:
        name, program = pending.popleft()
        for node in program.readers.get(name, ()):
            pending += ((name, program.body(node, body)) for body in node.bodies)
            for position in (at for at, one in enumerate(node.inputs) if one == name):
                yield _Use(node, position, program)
                is_data = position == 0 or node.op in ("Add", "Concat", "Max", "Min")
                if node.op in through and is_data and node not in seen:
                    seen.add(node)
                    results = node.writes if node.op == "Split" else node.writes[:1]
                    pending += ((result, program) for result in results)


def _kind(use: _Use, is_float: bool) -> Kind:
    node, position = use.node, use.position
    if position in TABLES.get(node.op, ()) or (node.op, position) == ("OneHot", 0):
        return Kind.INDEX
    if (node.op, position) == ("QuantizeLinear", 0) and is_float:
        return Kind.QUANTIZED
    if not is_float:
        if node.op in _COMPARISONS and _counts_up(node.inputs[1 - position], use.program):
            return Kind.LENGTH
        if (node.op, position) == ("Sub", 1) and _is_one(node.inputs[0], use.program):
            return Kind.MASK
    kinds = (kind for kind, operators in _KINDS.items() if position in operators.get(node.op, ()))
    return next(kinds, Kind.DATA)


def _named_kind(name: str, is_float: bool) -> Kind | None:
    if "mask" in name.lower():
        return Kind.MASK
    if not is_float and re.search(r"len(gth)?s?$", name.lower()):
        return Kind.LENGTH
    return None


def _is_one(name: str, program: Program) -> bool:
    return static_shape(name, program) in ((), (1,)) and bool(program.array(name) == 1)


def _counts_up(name: str, program: Program) -> bool:
    while (node := program.producers.get(name)) is not None and node.op in MOVEMENT:
        name = node.inputs[0]
    return node is not None and node.op == "Range"


def _rows(use: _Use) -> int | None:
    node, program = use.node, use.program
    if node.op == "OneHot" and use.position == 0:
        depth = program.array(node.inputs[1])
        return None if depth is None else int(depth.item())
    if (table := TABLES.get(node.op, {}).get(use.position)) is None:
        return None
    shape = static_shape(node.input(table), program) or ()
    axis: int = node.attribute("axis", node.attribute("gather_axis", 0))
    return shape[axis] if -len(shape) <= axis < len(shape) else None


def _grid(use: _Use) -> Grid | None:
    node, program = use.node, use.program
    if (node.op, use.position) != ("QuantizeLinear", 0):
        return None
    scale, zero_point = program.array(node.inputs[1]), program.array(node.input(2))
    if scale is None or not scale.size:
        return None
    if zero_point is None or zero_point.size != scale.size:
        stated = node.attribute("output_dtype")
        zero_point = np.zeros(scale.shape, tensor_dtype_to_np_dtype(stated) if stated else np.uint8)
    return Grid(scale.ravel().astype(np.float64), zero_point.ravel(), node.attribute("axis", 1))


def _sizes(use: _Use) -> dict[int, int]:
    node = use.node
    if use.position != 0:
        return {}
    if node.op == "MatMulNBits":
        return {-1: node.attribute("K")}
    weight = static_shape(node.input(_WEIGHT_AT.get(node.op, 1)), use.program) or ()
    if len(weight) < 2 or not all(weight):
        return {}
    if node.op == "Gemm":
        return {1 - node.attribute("transA", 0): weight[node.attribute("transB", 0)]}
    if node.op not in _WEIGHT_AT:
        return {}
    return {1: weight[1] * node.attribute("group", 1)} if "Conv" in node.op else {-1: weight[-2]}
