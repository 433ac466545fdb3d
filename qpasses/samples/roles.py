"""What a value is for, judged by the nodes that it reaches."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import numpy as np
from onnx.helper import tensor_dtype_to_np_dtype

from qpasses.base.arrays import Array
from qpasses.ops import Role, Trait, operators
from qpasses.runtime.program import Node, Program, once_per_node
from qpasses.runtime.tensors import load

_MAX_USES = 200


class Quantizer(NamedTuple):
    """The quantizer that a value feeds."""

    scale: Array
    zero_point: Array
    axis: int


@dataclass
class Usage:
    role: Role = Role.DATA
    rows: int | None = None
    """Of the smallest table that an index reaches, if known."""
    grid: Quantizer | None = None
    sizes: dict[int, int] = field(default_factory=dict)
    """By axis: the size that a weight demands."""
    choices: list[Any] = field(default_factory=list)
    """The categories that an encoder knows, or the numbers that the value is compared with."""
    marks: list[float] = field(default_factory=list)
    """The numbers at which a comparison or a clamp of it changes its mind."""
    grows_along: int | None = None
    """The axis on which a Concat adds to it, as to a cache."""


class _Use(NamedTuple):
    node: Node
    position: int
    program: Program


_KEEPS_SHAPE = frozenset({
    "Cast", "CastLike", "Clip", "DequantizeLinear", "DynamicQuantizeLinear", "Identity",
    "QuantizeLinear", "Relu",
})  # fmt: skip
_MOVEMENT = frozenset({"Cast", "CastLike", *(one.name for one in operators(Trait.MOVES_DATA))})
_KEEPS_NUMBERS = _MOVEMENT | {"Clip", "Max", "MaxPool", "Min", "Relu", "ArrayFeatureExtractor"}
_SCALING = frozenset({"Mul", "Sub"})
_CATEGORIES = (
    "cats_int64s", "cats_strings", "int64_vocabulary", "keys_int64s", "keys_strings",
    "string_vocabulary",
)  # fmt: skip
_COMPARISONS = frozenset({"Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
_THRESHOLDS = _COMPARISONS | {"Clip", "Equal", "Max", "Min", "Shrink", "ThresholdedRelu"}
_THRESHOLD_ATTRIBUTES = ("alpha", "lambd", "max", "min", "nodes_values", "threshold")
_MAX_MARKS = 4096
"""A larger constant is a mask or a table."""


def usage_of(name: str, program: Program, is_float: bool) -> Usage:
    usage = Usage()
    for use in _uses(name, program, _KEEPS_NUMBERS if is_float else _KEEPS_NUMBERS | {"Add"}):
        usage.role = max(usage.role, _role(use, is_float))
        if rows := _rows(use):
            usage.rows = min(rows, usage.rows or rows)
        usage.choices += (one for one in _choices(use) if one not in usage.choices)
        usage.marks += marks_of(use.node, use.program)
        usage.grid = usage.grid or _quantizer(use)
    for use in _uses(name, program, _KEEPS_SHAPE):
        usage.sizes = _sizes(use) | usage.sizes
        if use.node.op == "Concat" and use.position < len(use.node.inputs) - 1:
            usage.grows_along = use.node.attribute("axis")
    if usage.role < Role.MASK:
        usage.role = _named_role(name, is_float) or usage.role
    return usage


@once_per_node
def marks_of(node: Node, program: Program) -> list[float]:
    """List the numbers that the node compares a value with. IsNaN compares it with NaN."""
    if node.op == "IsNaN" or (node.op == "Equal" and len(node.reads) == 1):
        return [np.nan]
    if node.op == "IsInf":
        return [np.inf, -np.inf]
    if node.op not in _THRESHOLDS and node.proto.domain != "ai.onnx.ml":
        return []
    tensors = [
        *(stated.t for stated in node.proto.attribute),
        *map(program.constants.get, node.reads),
    ]
    small = (t for t in tensors if t is not None and t.data_type and prod(t.dims) <= _MAX_MARKS)
    arrays = [load(tensor, program.folder) for tensor in small]
    for stated in node.proto.attribute:
        if stated.name in _THRESHOLD_ATTRIBUTES:
            arrays.append(np.array([*stated.floats] or [stated.f]))
    numbers = (array.ravel().tolist() for array in arrays if array.dtype.kind in "fiu")
    return [number for some in numbers for number in some]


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


def _role(use: _Use, is_float: bool) -> Role:
    node, position = use.node, use.position
    if not is_float:
        if node.op in _COMPARISONS and _counts_up(node.inputs[1 - position], use.program):
            return Role.LENGTH
        if (node.op, position) == ("Sub", 1) and _is_one(node.inputs[0], use.program):
            return Role.MASK
    role = node.definition.role_positions.get(position, Role.DATA)
    return Role.DATA if role == Role.QUANTIZED and not is_float else role


def _named_role(name: str, is_float: bool) -> Role | None:
    if "mask" in name.lower():
        return Role.MASK
    if not is_float and re.search(r"len(gth)?s?$", name.lower()):
        return Role.LENGTH
    return None


def _is_one(name: str, program: Program) -> bool:
    return static_shape(name, program) in ((), (1,)) and bool(program.array(name) == 1)


def _counts_up(name: str, program: Program) -> bool:
    while (node := program.producers.get(name)) is not None and node.op in _MOVEMENT:
        name = node.inputs[0]
    return node is not None and node.op == "Range"


def _rows(use: _Use) -> int | None:
    node, program = use.node, use.program
    if node.op == "OneHot" and use.position == 0:
        depth = program.array(node.inputs[1])
        return None if depth is None else int(depth.item())
    if (table := node.definition.table_positions.get(use.position)) is None:
        return None
    shape = static_shape(node.input(table), program) or ()
    axis: int = node.attribute("axis", node.attribute("gather_axis", 0))
    return shape[axis] if -len(shape) <= axis < len(shape) else None


def _choices(use: _Use) -> list[Any]:
    node = use.node
    if node.op == "Equal":
        other = use.program.array(node.inputs[1 - use.position])
        return (
            [other.item()]
            if other is not None and other.size == 1 and other.dtype.kind in "iO"
            else []
        )
    listed = (node.attribute(name, ()) for name in _CATEGORIES if node.proto.domain == "ai.onnx.ml")
    return [
        one.decode(errors="replace") if isinstance(one, bytes) else one
        for some in listed
        for one in some
    ]


def _quantizer(use: _Use) -> Quantizer | None:
    node, program = use.node, use.program
    if (node.op, use.position) != ("QuantizeLinear", 0):
        return None
    scale, zero_point = program.array(node.inputs[1]), program.array(node.input(2))
    if scale is None or not scale.size:
        return None
    if zero_point is None or zero_point.size != scale.size:
        stated = node.attribute("output_dtype")
        zero_point = np.zeros(scale.shape, tensor_dtype_to_np_dtype(stated) if stated else np.uint8)
    return Quantizer(
        scale.ravel().astype(np.float64), zero_point.ravel(), node.attribute("axis", 1)
    )


def _sizes(use: _Use) -> dict[int, int]:
    node = use.node
    if use.position != 0:
        return {}
    if node.op == "MatMulNBits":
        return {-1: node.attribute("K")}
    described = node.definition
    weight = static_shape(node.input(described.find(described.weight)), use.program) or ()
    if len(weight) < 2 or not all(weight):
        return {}
    if node.op.endswith("Gemm"):
        return {1 - node.attribute("transA", 0): weight[node.attribute("transB", 0)]}
    if node.op == "ConvTranspose":
        return {1: weight[0]}
    if described.has(Trait.CONVOLUTION) and not node.attribute("channels_last"):
        return {1: weight[1] * node.attribute("group", 1)}
    is_transposed = any(one.name.startswith("trans") and one.i for one in node.proto.attribute)
    return {-1: weight[-2]} if described.has(Trait.MATMUL) and not is_transposed else {}
