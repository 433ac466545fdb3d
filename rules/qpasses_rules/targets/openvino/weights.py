"""Weights whose scales OpenVINO would apply along the wrong axis."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import attribute, operand, producer
from qpasses.graph.quantization import DEQUANTIZE
from qpasses.graph.sizes import rank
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
from qpasses_rules.qdq.broadcast import broadcast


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
