"""The fused operators that come with MatMulNBits in a language model."""

from collections.abc import Sequence

import numpy as np
from onnx_ir import DataType, Value

from qpasses.graph.operators import attribute, input_at, operand
from qpasses.graph.sizes import rank
from qpasses.ops import MICROSOFT
from qpasses.rewrite import ROUNDING, Builder, any_of, known, lowering, require
from qpasses_rules.lowering.heads import (
    SWAP_HEADS_AND_SEQUENCE,
    attend,
    length_of,
    merge_heads,
    split_heads,
    width_of,
)


@lowering(any_of(f"{MICROSOFT}.RotaryEmbedding"), numerics=ROUNDING)
def lower_rotary_embedding(b: Builder, x: Value) -> Value:
    """RotaryEmbedding turns pairs of each head's channels by the angles of their position.

    A single position id is that of the first token.
    """
    require(not attribute(b.root, "is_packed_batching"), "its batch is packed")
    b.ignore("num_heads")  # Unless only part of a head turns, the tables' width gives it.
    positions, cos, sin = (operand(b.root, at) for at in (1, 2, 3))
    turned = attribute(b.root, "rotary_embedding_dim")
    is_split = known(rank(x), "the rank is unknown") == 4
    count = attribute(b.root, "num_heads") if turned else width_of(x) // (2 * width_of(cos))
    heads = x if is_split else split_heads(b, x, count)
    if known(rank(positions), "the rank is unknown") < 2:
        positions = b.Add(b.Reshape(positions, [1, 1]), b.Range(0, length_of(b, heads), 1))
    pairs = turned // 2 if turned else width_of(cos)
    rotated = _rotate(b, heads, positions, (cos, sin), pairs, attribute(b.root, "interleaved"))
    return rotated if is_split else merge_heads(b, rotated, width_of(x))


@lowering(any_of(f"{MICROSOFT}.GroupQueryAttention"), numerics=ROUNDING)
def lower_group_query_attention(b: Builder) -> Sequence[Value]:
    """GroupQueryAttention is causal attention in which several heads share their keys and values.

    Each sequence has a length of its own. Its new keys follow its old ones in the cache, and
    zeros follow those.
    """
    require(attribute(b.root, "smooth_softmax") != 1, "its softmax has a sink")
    # These mean something only beside an input or a flag that is looked at, or refused.
    b.ignore("rotary_interleaved", "cos_cache", "sin_cache", "qk_norm_epsilon")
    query, keys, values = _projections(b)
    count, total = length_of(b, query), _int64(b, 6, [])
    ends = b.Add(_int64(b, 5, [-1, 1]), 1)
    # A first prompt is padded on the right, so it starts at 0 wherever it ends.
    starts = b.Where(b.Equal(count, total), 0, b.Sub(ends, count))
    positions = b.Add(starts, b.Range(0, count, 1))
    if attribute(b.root, "do_rotary"):
        tables = operand(b.root, 7), operand(b.root, 8)
        layout = width_of(tables[0]), attribute(b.root, "rotary_interleaved")
        query, keys = (_rotate(b, heads, positions, tables, *layout) for heads in (query, keys))
    keys = _cached(b, input_at(b.root, 3), keys, starts, total)
    values = _cached(b, input_at(b.root, 4), values, starts, total)
    heads, shared = attribute(b.root, "num_heads"), attribute(b.root, "kv_num_heads")
    group = np.arange(heads) * shared // heads
    own_keys, own_values = (b.Gather(heads, group, axis=1) for heads in (keys, values))
    hidden = _hidden(b, positions, ends, keys)
    return attend(b, query, own_keys, own_values, [hidden]), keys, values


def _rotate(
    b: Builder, x: Value, positions: Value, tables: Sequence[Value], pairs: int, interleaved: bool
) -> Value:
    """A pair is two neighbours if interleaved, else one channel from each half."""
    cos, sin = (b.Unsqueeze(b.Gather(table, positions), axes=[1]) for table in tables)
    if width_of(cos) > pairs:
        cos, sin = (b.Slice(angles, [0], [pairs], [3]) for angles in (cos, sin))
    channels = np.arange(2 * pairs)
    halves = channels.reshape(pairs, 2).T if interleaved else channels.reshape(2, pairs)
    first, second = (b.Gather(x, half, axis=3) for half in halves)
    parts = [
        b.Sub(b.Mul(first, cos), b.Mul(second, sin)),
        b.Add(b.Mul(second, cos), b.Mul(first, sin)),
    ]
    if (rest := np.arange(2 * pairs, width_of(x))).size:
        parts.append(b.Gather(x, rest, axis=3))
    rotated = b.Concat(*parts, axis=3)
    return b.Gather(rotated, np.argsort([*halves.flat, *rest]), axis=3) if interleaved else rotated


def _projections(b: Builder) -> Sequence[Value]:
    """Queries, keys and values by head. Without a second input, the first holds all three."""
    counts = [attribute(b.root, name) for name in ("num_heads", "kv_num_heads", "kv_num_heads")]
    if input_at(b.root, 1) is None:
        packed = split_heads(b, operand(b.root), sum(counts))
        return b.multi("Split", 3, packed, split=counts, axis=1)
    return [split_heads(b, operand(b.root, at), count) for at, count in enumerate(counts)]


def _int64(b: Builder, position: int, shape: list[int]) -> Value:
    return b.Reshape(b.Cast(operand(b.root, position), to=DataType.INT64), shape)


def _cached(b: Builder, past: Value | None, new: Value, starts: Value, total: Value) -> Value:
    """The cache with the new entries from each sequence's start on. It never shrinks."""
    stored = b.constant(0, DataType.INT64) if past is None else length_of(b, past)
    both = new if past is None else b.Concat(past, new, axis=2)
    with_zeros = b.Pad(b.Transpose(both, perm=SWAP_HEADS_AND_SEQUENCE), [0, 0, 0, 0, 0, 1, 0, 0])
    slots = b.Range(0, b.Max(total, stored), 1)
    from_new = b.Add(b.Min(b.Sub(slots, starts), length_of(b, new)), stored)
    sources = b.Unsqueeze(b.Where(b.Less(slots, starts), slots, from_new), axes=[2])
    cache = b.Transpose(b.GatherND(with_zeros, sources, batch_dims=1), perm=SWAP_HEADS_AND_SEQUENCE)
    return b.Reshape(cache, [0, 0, 0, width_of(new)])


def _hidden(b: Builder, positions: Value, ends: Value, keys: Value) -> Value:
    """What to add to the scores: a query sees the keys up to its own, or a window of them."""
    dtype = keys.dtype or DataType.FLOAT
    latest = b.Unsqueeze(b.Min(positions, b.Sub(ends, 1)), axes=[1, 3])
    age = b.Sub(latest, b.Range(0, length_of(b, keys), 1))
    visible = b.Greater(age, -1)
    if (window := attribute(b.root, "local_window_size", -1)) >= 0:
        visible = b.And(visible, b.Less(age, window))
    return b.Where(visible, b.constant(0, dtype), b.constant(dtype.min, dtype))
