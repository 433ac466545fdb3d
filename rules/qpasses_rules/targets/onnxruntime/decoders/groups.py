"""Grouped-query attention, in which several query heads share one head of keys and values.

Exporters copy the whole cache once for each query of a group, on every token. Here the queries of
a group become rows of one product instead, so the cache is read once and in place. These rules
take the attention that `fuse_cached_attention` leaves, whatever lies between its two products.
"""

from onnx_ir import DataType, Node, Value

from qpasses.graph.sizes import rank, static_size
from qpasses.rewrite import (
    ROUNDING,
    Builder,
    Pattern,
    either,
    optional,
    require,
    rule,
)
from qpasses_rules.common.numbers import Scaled, number, once, scalar
from qpasses_rules.targets.onnxruntime.decoders.heads import (
    LAST_TWO_SWAPPED,
    RepeatedHeads,
    size_of,
)

_FLOATS = (DataType.FLOAT, DataType.FLOAT16)


def _grouped_product(
    b: Builder, rows: Value, shared: RepeatedHeads, matrices: Value, factor: float = 1.0
) -> Value:
    """Multiply the rows of each group of heads with the one matrix that the group shares."""
    count, groups = (static_size(heads, 1) or 0 for heads in (shared.value, shared.heads))
    require(rank(rows) == 4 and static_size(rows, 1) == count, "the heads may broadcast")
    length = size_of(b, rows, 2)  # A -1 could not stand for it in an empty batch.
    grouped = b.Reshape(rows, b.Concat([0, groups], b.Mul(length, count // groups), [0], axis=0))
    product = b.MatMul(grouped if factor == 1 else b.Mul(grouped, factor), matrices)
    return b.Reshape(product, b.Concat([0, count], length, [0], axis=0))


def _scores(op: Pattern, queries: Pattern, keys: Pattern) -> Pattern:
    def scaled(x: Pattern) -> Pattern:
        return optional(x * scalar(name="key_scale"), x)

    transposed = either(
        scaled(op.Transpose(keys, perm=LAST_TWO_SWAPPED)),
        op.Transpose(scaled(keys), perm=LAST_TWO_SWAPPED),
    )
    return op.MatMul(queries, transposed)


@rule(_scores, numerics=ROUNDING)
def group_queries_by_key_head(
    b: Builder, queries: Scaled, keys: RepeatedHeads, key_scale: Value | None
) -> Value:
    """Compute the scores of a group of query heads from one copy of their keys."""
    require(keys.value.dtype in _FLOATS, "the type is not float32 or float16")
    factor = queries.factor * (number(key_scale) or 0 if key_scale else 1)
    transposed = b.Transpose(keys.heads, perm=LAST_TWO_SWAPPED)
    return _grouped_product(b, queries.x, keys, transposed, factor)


@rule(
    lambda op, weights, values: op.MatMul(weights, optional(op.Cast(values, _outputs=["cast"]))),
    numerics=ROUNDING,
)
def group_weights_by_value_head(
    b: Builder, weights: Value, values: RepeatedHeads, cast: Node | None
) -> Value:
    """Mix the values for a group of query heads from one copy of them."""
    matrices = b.like(cast, values.heads) if cast else values.heads
    return _grouped_product(b, weights, values, matrices)


@rule(
    lambda op, queries, keys, values: op.Attention(queries, keys, values, _allow_other_inputs=True),
    numerics=ROUNDING,
)
def share_heads_in_attention(
    b: Builder, queries: Value, keys: RepeatedHeads, values: RepeatedHeads
) -> Value:
    """Give ONNX's Attention its keys and values unrepeated: it shares them among queries itself."""
    require(len(b.root.outputs) == 1 and not any(b.root.inputs[4:6]), "it has a cache of its own")
    same = static_size(keys.heads, 1) == static_size(values.heads, 1)
    require(same, "keys and values are grouped differently")
    rest = b.root.inputs[3:]
    return b.like_root(
        queries, keys.heads, values.heads, *rest, q_num_heads=None, kv_num_heads=None
    )


def _scaled_scores(op: Pattern, queries: Pattern, keys: Pattern, shape: Pattern) -> Pattern:
    transposed = op.Transpose(keys, perm=LAST_TWO_SWAPPED, _outputs=["transposed"])
    scores = once(op.Reshape(once(op.MatMul(queries, transposed)), shape, _outputs=["reshape"]))
    return either(scores * scalar(name="scale"), scores / scalar(name="scale"))


@rule(_scaled_scores, numerics=ROUNDING)
def scale_grouped_queries(
    b: Builder, queries: Value, transposed: Value, scale: Value, shape: Value, reshape: Node
) -> Value:
    """Scale the queries instead of their reshaped scores, so that the product takes the factor."""
    require(queries.dtype == DataType.FLOAT, "the type is not float32")
    return b.like(reshape, b.MatMul(b.like_root(queries, scale), transposed), shape)
