"""Layer and instance normalization, written out as arithmetic."""

from math import prod

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import integers, operand
from qpasses.graph.sizes import Dims, dims, rank
from qpasses.graph.structure import is_read_once, sole_user
from qpasses.rewrite import ROUNDING, Builder, Const, Pattern, either, require, rule
from qpasses_rules.common.numbers import number, once, scalar
from qpasses_rules.simplify.growth import SMALL_BYTES
from qpasses_rules.simplify.layers import stored

_FIRST_OPSET_WITH_LAYER_NORM = 17


def _standardized(op: Pattern, x: Pattern) -> Pattern:
    """Match `(x - mean) / sqrt(variance + epsilon)`, if nothing else reads the statistics."""

    def mean(of: Pattern, name: str) -> Pattern:
        return once(op.ReduceMean(of, keepdims=1, _allow_other_inputs=True), name)

    centred = x - mean(x, "mean")
    variance = mean(either(op.Pow(centred, scalar(2)), centred * centred), "variance")
    deviation = once(op.Sqrt(variance + scalar(name="epsilon")))
    return either(centred / deviation, centred * once(op.Reciprocal(deviation)))


@rule(_standardized, numerics=ROUNDING)
def fuse_layer_norm(b: Builder, x: Value, mean: Node, variance: Node, epsilon: Const) -> Value:
    """Replace the arithmetic of a layer normalization by the operator, from opset 17 on."""
    b.require_opset(_FIRST_OPSET_WITH_LAYER_NORM, "LayerNormalization")
    axis = _first_axis(b, x, mean, variance)
    sizes = tuple(size for size in (dims(x) or ())[axis:] if isinstance(size, int) and size)
    require(len(sizes) == -axis, "the normalized sizes are dynamic")
    require(_has_gain(b.root, sizes) or prod(sizes) * 4 <= SMALL_BYTES, "the gain would be large")
    gain = b.constant(np.ones(sizes), x.dtype)
    return b.LayerNormalization(x, gain, axis=axis, epsilon=number(epsilon.value))


@rule(_standardized, numerics=ROUNDING)
def fuse_instance_norm(b: Builder, x: Value, mean: Node, variance: Node, epsilon: Const) -> Value:
    """Replace the arithmetic that standardizes each channel by an InstanceNormalization.

    Over static sizes it is a layer normalization too, which runtimes recognise and run faster.
    """
    shape, axis = dims(x) or (), _first_axis(b, x, mean, variance)
    require(len(shape[:axis]) == 2 and isinstance(shape[1], int), "it is not one per known channel")
    require(not all(isinstance(size, int) for size in shape[axis:]), "it is a layer normalization")
    gain, bias = (b.constant(np.full(shape[1], fill), x.dtype) for fill in (1, 0))
    return b.InstanceNormalization(x, gain, bias, epsilon=number(epsilon.value))


def _first_axis(b: Builder, x: Value, mean: Node, variance: Node) -> int:
    """Give the first of the axes that both statistics are taken over, counted from the back."""
    axes = _axes_from_back(mean)
    trailing = axes and axes == _axes_from_back(variance) == list(range(-len(axes), 0))
    same_shape = dims(b.root.outputs[0]) == dims(x)
    require(trailing and same_shape, "it does not standardize trailing axes")
    require(x.dtype in (DataType.FLOAT, DataType.FLOAT16), "runtimes have no kernel for the type")
    return axes[0]


def _axes_from_back(mean: Node) -> list[int]:
    count = rank(operand(mean)) or 0
    return sorted(axis - count if axis >= 0 else axis for axis in integers(mean, "axes") or ())


def _has_gain(node: Node, sizes: Dims) -> bool:
    """Say whether a constant with one factor per element follows, as in a layer normalization."""
    reader = sole_user(node.outputs[0])
    factors = map(Const.of, reader.inputs if reader and reader.op_type == "Mul" else ())
    return any(factor and factor.shape == sizes for factor in factors)


def _layer_norm(op: Pattern, x: Pattern, gain: Pattern, bias: Pattern) -> Pattern:
    return op.LayerNormalization(x, gain, bias, _outputs=["norm"])


@rule(
    lambda op, x, gain, bias, constant: _layer_norm(op, x, gain, bias) * constant,
    lambda op, x, gain, bias, constant: _layer_norm(op, x, gain, bias) + constant,
    numerics=ROUNDING,
)
def arithmetic_into_layer_norm(
    b: Builder, x: Value, gain: Const, bias: Const | None, norm: Node, constant: Const
) -> Value:
    """Fold a constant factor or term per element into a LayerNormalization."""
    is_alone = len(norm.outputs) == 1 and is_read_once(norm.outputs[0])
    require(is_alone, "the normalization has other readers")
    require(constant.shape in ((), gain.shape), "the constant has another shape than the gain")
    factors, numbers = gain.array.astype(np.float64), constant.array.astype(np.float64)
    terms = bias.array.astype(np.float64) if bias else None
    with np.errstate(all="ignore"):
        if b.root.op_type == "Mul":
            factors, terms = factors * numbers, None if terms is None else terms * numbers
        else:
            terms = (np.zeros_like(factors) if terms is None else terms) + numbers
    parameters = (stored(b, array, gain.dtype) for array in (factors, terms) if array is not None)
    return b.like(norm, x, *parameters)
