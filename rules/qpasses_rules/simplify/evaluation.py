"""The operators that numpy computes bit for bit as onnxruntime does."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from onnx_ir import DataType, Node

from qpasses.graph.layout import RESHAPING
from qpasses.graph.operators import attribute
from qpasses.graph.sizes import dims, static_size
from qpasses.graph.slices import sliced, windows
from qpasses.rewrite import Array, Const

Evaluator: TypeAlias = Callable[..., Any]
"""From a node and its input arrays to its result; None leaves it to the runtime."""


def _shape(node: Node) -> Any:
    return dims(node.outputs[0])


def _reshape(node: Node, x: Array, *_: Array) -> Array:
    return x.reshape(_shape(node))


def _slice(node: Node, x: Array, *_: Array) -> Array | None:
    taken = windows(node)
    return None if taken is None else sliced(x, taken)


def _split(node: Node, x: Array, *_: Array) -> list[Array]:
    axis = attribute(node, "axis")
    lengths: list[Any] = [static_size(value, axis) for value in node.outputs]
    return np.split(x, np.cumsum(lengths)[:-1], axis)


def _fill(node: Node, _: Array) -> Array:
    fill = attribute(node, "value")
    return np.full(_shape(node), np.float32(0) if fill is None else fill.numpy().reshape(()))


def cast(node: Node, x: Array) -> Array | None:
    to = DataType(attribute(node, "to")).numpy()
    if not _is_plain(x.dtype) or not _is_plain(to):
        return None
    result = x.astype(to)
    # What a float outside an integer type becomes depends on the processor.
    in_range = x.dtype.kind != "f" or to.kind not in "iu" or (result == np.trunc(x)).all()
    return result if in_range else None


def _range(node: Node, start: Array, limit: Array, step: Array) -> Array | None:
    if start.dtype.kind != "i":
        return None
    return np.array(range(int(start), int(limit), int(step)), start.dtype)


def _divide(node: Node, left: Array, right: Array) -> Any:
    if left.dtype.kind == "f":
        return left / right
    return (left - np.fmod(left, right)) // right if right.all() else None


def _is_plain(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biu" or dtype in (np.float32, np.float64)


def _on_plain_types(evaluate: Evaluator) -> Evaluator:
    return lambda node, *arrays: evaluate(node, *arrays) if _is_plain(arrays[0].dtype) else None


def _ufunc(function: np.ufunc) -> Evaluator:
    return _on_plain_types(lambda node, *arrays: function(*arrays))


MOVEMENT: dict[str, Evaluator] = {
    **dict.fromkeys(RESHAPING, _reshape),
    "Concat": lambda node, *parts: np.concatenate(parts, attribute(node, "axis")),
    "ConstantOfShape": _fill,
    "Expand": lambda node, x, _: np.broadcast_to(x, _shape(node)),
    "Gather": lambda node, x, indices: x.take(indices, attribute(node, "axis")),
    "Slice": _slice,
    "Split": _split,
    "Tile": lambda node, x, repeats: np.tile(x, repeats),
    "Transpose": lambda node, x: x.transpose(attribute(node, "perm")),
    "Where": lambda node, choice, yes, no: np.where(choice, yes, no),
}

# IEEE 754 leaves one right answer for each of these, which it does not for Exp, Pow or a sum.
_UFUNCS: dict[str, np.ufunc] = {
    "Abs": np.abs, "Add": np.add, "And": np.logical_and, "Ceil": np.ceil, "Equal": np.equal,
    "Floor": np.floor, "Greater": np.greater, "GreaterOrEqual": np.greater_equal, "Less": np.less,
    "LessOrEqual": np.less_equal, "Mul": np.multiply, "Neg": np.negative, "Not": np.logical_not,
    "Or": np.logical_or, "Round": np.rint, "Sqrt": np.sqrt, "Sub": np.subtract,
    "Xor": np.logical_xor,
}  # fmt: skip

_EVALUATORS: dict[str, Evaluator] = {
    **MOVEMENT,
    **{op_type: _ufunc(function) for op_type, function in _UFUNCS.items()},
    "Cast": cast,
    "Div": _on_plain_types(_divide),
    "Range": _range,
}


def evaluate(node: Node) -> list[Array] | None:
    """Compute a node on constants, of known shapes; None if numpy cannot be trusted."""
    if (evaluator := _EVALUATORS.get(node.op_type)) is None or "broadcast" in node.attributes:
        return None
    operands = filter(None, map(Const.of, node.inputs))
    try:
        with np.errstate(all="ignore"):
            found = evaluator(node, *(constant.array for constant in operands))
    except (IndexError, TypeError, ValueError):
        return None  # The node cannot run; it may sit in a branch that is never taken.
    return found if found is None or isinstance(found, list) else [np.asarray(found)]
