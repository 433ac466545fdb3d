"""What all attention shares. Split into heads, a tensor is [batch, heads, sequence, head size]."""

import math
from collections.abc import Sequence

from onnx_ir import Value

from qpasses.graph.operators import attribute
from qpasses.graph.sizes import static_size
from qpasses.rewrite import Builder, known
from qpasses_rules.common.biases import plus

SWAP_HEADS_AND_SEQUENCE = [0, 2, 1, 3]


def attend(
    b: Builder, query: Value, keys: Value, values: Value, biases: Sequence[Value | None]
) -> Value:
    """`softmax(query @ keys.T * scale + biases) @ values`, with the heads merged again."""
    scale = attribute(b.root, "scale") or 1 / math.sqrt(width_of(query))
    scores = b.Mul(b.MatMul(query, b.Transpose(keys, perm=[0, 1, 3, 2])), scale)
    if cap := attribute(b.root, "softcap"):
        scores = b.Mul(b.Tanh(b.Div(scores, cap)), cap)
    for bias in biases:
        scores = plus(b, scores, bias)
    attended = b.MatMul(b.Softmax(scores, axis=3), values)
    return merge_heads(b, attended, attribute(b.root, "num_heads") * width_of(values))


def split_heads(b: Builder, x: Value, heads: int | None = None) -> Value:
    count = heads or attribute(b.root, "num_heads")
    split = b.Reshape(x, [0, 0, count, width_of(x) // count])
    return b.Transpose(split, perm=SWAP_HEADS_AND_SEQUENCE)


def merge_heads(b: Builder, x: Value, width: int) -> Value:
    return b.Reshape(b.Transpose(x, perm=SWAP_HEADS_AND_SEQUENCE), [0, 0, width])


def width_of(x: Value) -> int:
    return known(static_size(x, -1), "the hidden size is unknown")


def length_of(b: Builder, x: Value) -> Value:
    return b.Gather(b.Shape(x), 2)
