"""Layers rearranged so that a runtime's own optimizer does not mistake them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.graph.contents import contents
from qpasses.graph.operators import attribute, operand, producer
from qpasses.graph.quantization import DEQUANTIZE
from qpasses.graph.sizes import dims, rank
from qpasses.rewrite import (
    EXACT,
    ROUNDING,
    Builder,
    Const,
    QuantParams,
    any_of,
    known,
    lowering,
    require,
)
from qpasses_rules.common.pools import has_whole_windows
from qpasses_rules.qdq.broadcast import broadcast
from qpasses_rules.targets.shared.conditions import origin


@dataclass(frozen=True)
class InnerScale:
    """A weight with a scale for each position along the axis that its layer sums over."""

    unscaled: Value
    scale: Const
    transposed: bool

    @classmethod
    def at(cls, layer: Node) -> InnerScale | None:
        weight, transposed = matrix_of(layer)
        if (product := producer(weight, "Mul")) is None or rank(weight) != 2:
            return None
        for position in range(2):
            unscaled, scale = operand(product, position), Const.of(operand(product, 1 - position))
            if scale and scale.size > 1 and _is_cast_constant(unscaled):
                outer_size = (1, *scale.shape)[-2 if transposed else -1]
                if outer_size == 1 and unscaled.shape == weight.shape:
                    return cls(unscaled, scale, transposed)
        return None


def matrix_of(layer: Node) -> tuple[Value, bool]:
    """The second operand of a MatMul or Gemm, before any Transpose, and whether it is [N, K]."""
    weight, transposed = operand(layer, 1), bool(attribute(layer, "transB"))
    turn = producer(weight, "Transpose")
    if turn and tuple(attribute(turn, "perm", (1, 0))) == (1, 0):
        return operand(turn), not transposed
    return weight, transposed


def _is_cast_constant(value: Value) -> bool:
    if shift := producer(value, "Sub"):
        value = operand(shift)
    return (cast := producer(value, "Cast")) is not None and Const.of(operand(cast)) is not None


@lowering(any_of("Gemm", "MatMul"), numerics=ROUNDING)
def scale_input_instead_of_weight(b: Builder, x: Value) -> Value:
    """Move a weight's scale to the input, where it varies along the axis that is summed over.

    `x @ (w * s[:, None])` is `(x * s) @ w`. OpenVINO takes every scale of a compressed weight
    for one of an output channel, and so miscomputes the first.
    """
    found = known(InnerScale.at(b.root), "the weight is not scaled along the summed axis")
    factors = found.scale.array.reshape((-1, 1) if attribute(b.root, "transA") else -1)
    turned = found.transposed != bool(attribute(b.root, "transB"))
    weight = b.Transpose(found.unscaled, perm=[1, 0]) if turned else found.unscaled
    return b.like_root(b.Mul(x, factors), weight, *b.root.inputs[2:])


@lowering(any_of(*DEQUANTIZE), numerics=EXACT)
def spread_blocks(b: Builder, x: Const) -> Value:
    """Dequantize a blocked weight from 8 bits, with a scale gathered for every element.

    OpenVINO takes any other form for blocks that evenly divide the summed axis.
    """
    params = QuantParams.of(b.root)
    require(params.block_size and x.dtype.is_integer(), "the weight is not blocked integers")
    require(x.dtype != DataType.INT32, "the codes are int32")
    real = b.Cast(x.array.astype(np.int8) if x.dtype.bitwidth < 8 else x, to=DataType.FLOAT)
    if params.zero_point is not None:
        real = b.Sub(real, broadcast(b, params.zero_point, params, x.value, DataType.FLOAT))
    real = b.Mul(real, broadcast(b, params.scale, params, x.value, DataType.FLOAT))
    return b.cast(real, b.root.outputs[0].dtype or DataType.FLOAT)


@lowering(any_of("AveragePool"), numerics=ROUNDING)
def average_by_convolution(b: Builder, x: Value) -> Value:
    """An AveragePool that counts its padding is a depthwise Conv with equal weights.

    OpenVINO pools codes, and pads them with 0 rather than with the zero point.
    """
    require(has_whole_windows(b.root), "some windows count fewer elements")
    channels = (dims(x) or (None, None))[1]
    require(isinstance(channels, int), "the number of channels is not fixed")
    kernel = attribute(b.root, "kernel_shape")
    weight = b.constant(np.full((channels, 1, *kernel), 1 / np.prod(kernel)), x.dtype)
    layout = {name: attribute(b.root, name) for name in ("dilations", "pads", "strides")}
    return b.Conv(x, weight, group=channels, auto_pad=b.root.attributes.get("auto_pad"), **layout)


@lowering(any_of("Flatten"), numerics=EXACT)
def flatten_by_reshape(b: Builder, x: Value) -> Value:
    """Spell a Flatten out as a Reshape. In a Flatten, tract cannot multiply two free sizes."""
    axes, cut = range(known(rank(x), "the rank is unknown")), attribute(b.root, "axis")
    shape = b.Shape(x)
    sides = [[b.Gather(shape, [axis]) for axis in side] for side in (axes[:cut], axes[cut:])]
    sizes = [reduce(b.Mul, side) if side else b.constant([1], DataType.INT64) for side in sides]
    return b.Reshape(x, b.Concat(*sizes, axis=0), allowzero=1 if b.opset >= 14 else None)


def scales_positions(product: Node) -> bool:
    """Whether a Mul takes positions from a Range times a free size, to index a flattened tensor."""
    positions = origin(operand(product), ("Reshape", "Unsqueeze"), "Range")
    size = contents(operand(product, 1))
    is_free = size is not None and len(size) == 1 and not isinstance(size[0], int)
    return is_free and positions is not None and contents(operand(positions)) == (0,)


@lowering(any_of("Mul"), numerics=EXACT)
def multiply_positions_in_double(b: Builder, x: Value) -> Value:
    """Multiply positions by a size in double, which holds the offset of any element exactly.

    tract takes a size for a symbol, and tries to evaluate it as it simplifies the product.
    """
    require(scales_positions(b.root), "it does not multiply positions by a size")
    product = b.Mul(*(b.Cast(one, to=DataType.DOUBLE) for one in b.root.inputs))
    return b.Cast(product, to=x.dtype)


@lowering(any_of("MaxPool"), numerics=EXACT)
def shield_max_pool(b: Builder, x: Value) -> Sequence[Value]:
    """Have a float MaxPool read `Max(-inf, x)`, which is `x`.

    OpenCV follows first inputs back from the pool, and if it meets a DequantizeLinear, however far
    away, expects codes. The constant ends that search.
    """
    require(x.dtype is not None and x.dtype.is_floating_point(), "the pool reads codes")
    return b.multi("MaxPool", len(b.root.outputs), b.Max(-np.inf, x), **b.root.attributes)


@lowering(lambda op, x, pads, fill: op.Pad(x, pads, fill, _allow_other_inputs=True), numerics=EXACT)
def pad_in_float(b: Builder, x: Value, pads: Value, fill: Value) -> Value:
    """Pad int8 codes as floats. OpenCV pads int8 with the wrong value when that is negative."""
    require(x.dtype == DataType.INT8, "the type is not int8")
    wide, wide_fill = (b.cast(value, DataType.FLOAT) for value in (x, fill))
    return b.cast(b.like_root(wide, pads, wide_fill, *b.root.inputs[3:]), DataType.INT8)


@lowering(any_of(*DEQUANTIZE), numerics=EXACT)
def float_bias(b: Builder, x: Const) -> Value:
    """Store an int32 bias as the floats that it stands for, which take no more room."""
    params = QuantParams.of(b.root)
    is_vector = x.size == max(x.shape, default=1) and not params.block_size
    require(x.dtype == DataType.INT32 and is_vector, "the codes are not a vector of int32")
    scale = known(params.constant_scale, "the parameters are not constant")
    zero_point = known(params.constant_zero_point, "the parameters are not constant")
    steps = (x.array.reshape(-1) - zero_point).astype(np.float32)
    return b.constant((steps * scale.astype(np.float32)).reshape(x.shape), b.root.outputs[0].dtype)
