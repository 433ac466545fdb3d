"""Attention as one operator."""

from dataclasses import dataclass
from typing import Self

from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import attribute, operand, producer
from qpasses.graph.sizes import Dims, dims
from qpasses.graph.structure import use_count
from qpasses.ops import MICROSOFT
from qpasses.rewrite import ROUNDING, Builder, known, require, rule
from qpasses_rules.common.numbers import number, number_and_other

_HEADS_FIRST = (0, 2, 1, 3)
_KEYS_LAST = (0, 2, 3, 1)

# Below this many keys the scores stay in cache anyway, and the fused kernel gains nothing.
_LONG = 256


def _unscaled(value: Value) -> tuple[Value, float]:
    """A value and a number whose product the given value is."""
    factor = 1.0
    while use_count(value) == 1:
        multiplier, source = number_and_other(value, "Mul")
        if (quotient := producer(value, "Div")) and (divisor := number(operand(quotient, 1))):
            multiplier, source = 1 / divisor, operand(quotient)
        if multiplier is None or source is None:
            break
        value, factor = source, factor * multiplier
    return value, factor


@dataclass(frozen=True, slots=True)
class _Heads:
    """A `[batch, length, heads, size]` tensor that is transposed and scaled for a MatMul."""

    source: Value
    shape: Dims
    factor: float

    @classmethod
    def behind(cls, value: Value, perm: tuple[int, ...]) -> Self | None:
        value, outer = _unscaled(value)
        transpose = producer(value, "Transpose")
        if transpose is None or tuple(attribute(transpose, "perm", ())) != perm:
            return None
        source, inner = _unscaled(operand(transpose))
        shape = dims(source)
        if shape is None or not all(isinstance(size, int) for size in shape[2:]):
            return None
        return cls(source, shape, outer * inner)

    def merged(self, b: Builder) -> Value:
        return b.Reshape(self.source, [0, 0, self.shape[2] * self.shape[3]])


@rule(
    lambda op, scores, values: op.Transpose(
        op.MatMul(op.Softmax(scores, _outputs=["softmax"]), values, _outputs=["context"]),
        perm=list(_HEADS_FIRST),
    ),
    numerics=ROUNDING,
)
def fuse_attention(
    b: Builder, scores: Value, values: Value, softmax: Node, context: Value
) -> Value:
    """Turn attention that has no mask into MultiHeadAttention.

    Its kernel works through the keys in blocks and never stores the whole matrix of scores. With
    a mask it does store them, and is no faster than the separate operators.
    """
    require(context.dtype == DataType.FLOAT, "the type is not float32")
    require(attribute(softmax, "axis") in (-1, 3), "the Softmax is not over the keys")
    products, factor = _unscaled(scores)
    matmul = known(producer(products, "MatMul"), "the scores are not a scaled product")
    inner = products, scores, softmax.outputs[0], context
    require(all(use_count(value) == 1 for value in inner), "the scores have another reader")
    operands = (operand(matmul), _HEADS_FIRST), (operand(matmul, 1), _KEYS_LAST)
    q, k, v = (
        known(_Heads.behind(*one), "an operand is not split into heads")
        for one in (*operands, (values, _HEADS_FIRST))
    )
    require(q.shape[::2] == k.shape[::2] == v.shape[::2], "the batch or the heads may broadcast")
    require(not isinstance(k.shape[1], int) or k.shape[1] >= _LONG, "there are few keys")
    scale = factor * q.factor * k.factor
    require(2**-60 < scale < 2**60, "the scale is not a positive number")
    merged = [one.merged(b) for one in (q, k, v)]
    y = b.op(f"{MICROSOFT}.MultiHeadAttention", *merged, num_heads=q.shape[2], scale=scale)
    y = b.Reshape(y, [0, 0, *v.shape[2:]])
    return y if v.factor == 1 else b.Mul(y, v.factor)
