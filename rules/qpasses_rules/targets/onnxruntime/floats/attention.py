"""Attention as one operator."""

from math import prod
from typing import Self

from onnx_ir import DataType, Node, Value

from qpasses.graph.layout import permutation
from qpasses.graph.operators import attribute
from qpasses.graph.sizes import Dims, dims
from qpasses.graph.structure import use_count
from qpasses.ops import MICROSOFT
from qpasses.rewrite import ROUNDING, Builder, Pattern, SubPattern, known, require, rule
from qpasses_rules.common.numbers import Scaled

_HEADS_FIRST = [0, 2, 1, 3]
_KEYS_LAST = [0, 2, 3, 1]

# Below this many keys the scores stay in cache anyway, and the fused kernel gains nothing.
_LONG = 256


class Heads(SubPattern):
    """A `[batch, length, heads, size]` tensor, perhaps scaled, that is transposed for a MatMul."""

    source: Scaled

    @staticmethod
    def pattern(op: Pattern, source: Pattern) -> Pattern:
        return op.Transpose(source)

    @classmethod
    def within(cls, operand: Scaled, perm: list[int]) -> Self:
        heads = cls.of(operand.x)
        fits = heads and permutation(heads.nodes[0]) == perm
        return known(heads if fits else None, "an operand is not split into heads")

    def holds(self) -> bool:
        return len(self.shape) == 4 and all(isinstance(size, int) for size in self.shape[2:])

    @property
    def shape(self) -> Dims:
        return dims(self.source.x) or ()

    def merged(self, b: Builder) -> Value:
        return b.Reshape(self.source.x, [0, 0, self.shape[2] * self.shape[3]])


class Product(SubPattern):
    """The product of queries and keys, each perhaps scaled."""

    queries: Scaled
    keys: Scaled

    @staticmethod
    def pattern(op: Pattern, queries: Pattern, keys: Pattern) -> Pattern:
        return op.MatMul(queries, keys)


def _attention(op: Pattern, scores: Pattern, values: Pattern) -> Pattern:
    weights = op.Softmax(scores, _outputs=["softmax"])
    return op.Transpose(op.MatMul(weights, values, _outputs=["context"]), perm=_HEADS_FIRST)


@rule(_attention, numerics=ROUNDING)
def fuse_attention(
    b: Builder, scores: Scaled, values: Scaled, softmax: Node, context: Value
) -> Value:
    """Turn attention that has no mask into MultiHeadAttention.

    Its kernel works through the keys in blocks and never stores the whole matrix of scores. With
    a mask it does store them, and is no faster than the separate operators.
    """
    require(context.dtype == DataType.FLOAT, "the type is not float32")
    require(attribute(softmax, "axis") in (-1, 3), "the Softmax is not over the keys")
    product = known(Product.of(scores.x), "the scores are not a scaled product")
    inner = product.value, scores.value, softmax.outputs[0], context
    require(all(use_count(value) == 1 for value in inner), "the scores have another reader")
    q = Heads.within(product.queries, _HEADS_FIRST)
    k = Heads.within(product.keys, _KEYS_LAST)
    v = Heads.within(values, _HEADS_FIRST)
    require(q.shape[::2] == k.shape[::2] == v.shape[::2], "the batch or the heads may broadcast")
    require(not isinstance(k.shape[1], int) or k.shape[1] >= _LONG, "there are few keys")
    scaled = scores, product.queries, product.keys, q.source, k.source
    scale = prod((part.factor for part in scaled), start=1.0)
    require(2**-60 < scale < 2**60, "the scale is not a positive number")
    merged = [heads.merged(b) for heads in (q, k, v)]
    y = b.op(f"{MICROSOFT}.MultiHeadAttention", *merged, num_heads=q.shape[2], scale=scale)
    y = b.Reshape(y, [0, 0, *v.shape[2:]])
    gain = values.factor * v.source.factor
    return y if gain == 1 else b.Mul(y, gain)
