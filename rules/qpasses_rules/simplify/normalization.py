"""Layer and instance normalization, written out as arithmetic."""

from dataclasses import dataclass
from math import prod
from typing import Self

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import attribute, input_at, integers, operand, producer, signature_of
from qpasses.graph.sizes import Dims, dims, rank
from qpasses.graph.structure import is_read_once, sole_user
from qpasses.rewrite import ROUNDING, Builder, Const, known, require, rule
from qpasses_rules.common.numbers import is_number, number_and_other
from qpasses_rules.simplify.growth import SMALL_BYTES
from qpasses_rules.simplify.weights import stored

_FIRST_OPSET_WITH_LAYER_NORM = 17


@dataclass(frozen=True)
class Standardized:
    """`(x - mean) / sqrt(variance + epsilon)` over the axes from `axis` on, in float."""

    value: Value
    x: Value
    axis: int
    """Counted from the back."""
    epsilon: float

    @classmethod
    def of(cls, value: Value) -> Self | None:
        quotient = producer(value, "Div")
        if quotient is None or value.dtype not in (DataType.FLOAT, DataType.FLOAT16):
            return None
        centring, root = producer(quotient.inputs[0], "Sub"), producer(quotient.inputs[1], "Sqrt")
        if centring is None or root is None:
            return None
        epsilon, variance = number_and_other(operand(root), "Add")
        mean, spread = producer(centring.inputs[1], "ReduceMean"), producer(variance, "ReduceMean")
        if epsilon is None or mean is None or spread is None:
            return None
        x, axis = operand(centring), _first_trailing_axis(mean)
        if operand(mean) is not x or axis is None or axis != _first_trailing_axis(spread):
            return None
        if not _is_square(operand(spread), of=centring.outputs[0]) or dims(value) != dims(x):
            return None
        # Whatever else reads the statistics would have them computed a second time.
        is_whole = all(is_read_once(node.outputs[0]) for node in (mean, spread, root))
        return cls(value, x, axis, epsilon) if is_whole else None

    @property
    def sizes(self) -> Dims:
        """Of the axes that are normalized; empty if the shape is unknown."""
        return (dims(self.x) or ())[self.axis :]


def _first_trailing_axis(mean: Node) -> int | None:
    axes, count = integers(mean, "axes"), rank(operand(mean)) or 0
    from_back = sorted(axis - count if axis >= 0 else axis for axis in axes or ())
    trailing = from_back and from_back == list(range(-len(from_back), 0))
    return from_back[0] if trailing and attribute(mean, "keepdims") else None


def _is_square(value: Value, of: Value) -> bool:
    if power := producer(value, "Pow"):
        return power.inputs[0] is of and is_number(power.inputs[1], 2)
    product = producer(value, "Mul")
    return product is not None and tuple(product.inputs) == (of, of)


def _standardized(b: Builder) -> Standardized:
    return known(Standardized.of(b.root.outputs[0]), "it does not standardize trailing axes")


def _has_gain(found: Standardized) -> bool:
    """Whether a constant with one factor per element follows, as in a layer normalization."""
    reader = sole_user(found.value)
    factors = map(Const.of, reader.inputs if reader and reader.op_type == "Mul" else ())
    return any(factor and factor.shape == found.sizes for factor in factors)


@rule(lambda op, x, mean, v: op.Div(op.Sub(x, mean), op.Sqrt(v)), numerics=ROUNDING)
def fuse_layer_norm(b: Builder) -> Value:
    """Replace the arithmetic of a layer normalization by the operator, from opset 17 on."""
    b.require_opset(_FIRST_OPSET_WITH_LAYER_NORM, "LayerNormalization")
    found = _standardized(b)
    sizes = [size for size in found.sizes if isinstance(size, int) and size]
    require(len(sizes) == -found.axis, "the normalized sizes are dynamic")
    require(_has_gain(found) or prod(sizes) * 4 <= SMALL_BYTES, "the gain would be large")
    gain = b.constant(np.ones(sizes), found.x.dtype)
    return b.LayerNormalization(found.x, gain, axis=found.axis, epsilon=found.epsilon)


@rule(lambda op, x, mean, v: op.Div(op.Sub(x, mean), op.Sqrt(v)), numerics=ROUNDING)
def fuse_instance_norm(b: Builder) -> Value:
    """Replace the arithmetic that standardizes each channel by an InstanceNormalization.

    Over static sizes it is a layer normalization too, which runtimes recognise and run faster.
    """
    found = _standardized(b)
    leading = (dims(found.x) or ())[: found.axis]
    require(len(leading) == 2 and isinstance(leading[1], int), "it is not one per known channel")
    require(not all(isinstance(size, int) for size in found.sizes), "it is a layer normalization")
    gain, bias = (b.constant(np.full(leading[1], fill), found.x.dtype) for fill in (1, 0))
    return b.InstanceNormalization(found.x, gain, bias, epsilon=found.epsilon)


@dataclass(frozen=True)
class Normalized:
    """The only result of a LayerNormalization with a constant gain and bias."""

    value: Value
    node: Node
    gain: Const
    bias: Const | None

    @classmethod
    def of(cls, value: Value) -> Self | None:
        node = producer(value, "LayerNormalization")
        if node is None or len(node.outputs) > 1 or signature_of(node) is None:
            return None
        gain, bias = Const.of(node.inputs[1]), Const.of(input_at(node, 2))
        return cls(value, node, gain, bias) if gain and (bias or not input_at(node, 2)) else None


@rule(
    lambda op, norm, constant: op.Mul(norm, constant),
    lambda op, norm, constant: op.Add(norm, constant),
    numerics=ROUNDING,
)
def arithmetic_into_layer_norm(b: Builder, norm: Normalized, constant: Const) -> Value:
    """Fold a constant factor or term per element into a LayerNormalization."""
    require(is_read_once(norm.value), "the normalization has other readers")
    require(constant.shape in ((), norm.gain.shape), "the constant has another shape than the gain")
    gain, numbers = norm.gain.array.astype(np.float64), constant.array.astype(np.float64)
    bias = norm.bias.array.astype(np.float64) if norm.bias else None
    with np.errstate(all="ignore"):
        if b.root.op_type == "Mul":
            gain, bias = gain * numbers, None if bias is None else bias * numbers
        else:
            bias = (np.zeros_like(gain) if bias is None else bias) + numbers
    parameters = (stored(b, one, norm.gain.dtype) for one in (gain, bias) if one is not None)
    return b.like(norm.node, operand(norm.node), *parameters)
