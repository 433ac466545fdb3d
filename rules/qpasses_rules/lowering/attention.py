"""onnxruntime's attention operators, and their masks."""

from collections.abc import Sequence

from onnx_ir import DataType, Value

from qpasses.graph.operators import attribute, input_at, operand
from qpasses.graph.sizes import dims, exact_quotient, rank
from qpasses.ops import MICROSOFT
from qpasses.rewrite import ROUNDING, Builder, any_of, known, lowering, require
from qpasses_rules.common.biases import plus
from qpasses_rules.lowering.heads import attend, length_of, split_heads, width_of
from qpasses_rules.lowering.in_integers import scaled_product
from qpasses_rules.lowering.operands import Coded


@lowering(any_of(f"{MICROSOFT}.Attention"), numerics=ROUNDING)
def lower_attention(b: Builder, x: Value) -> Sequence[Value]:
    """Attention projects its input to queries, keys and values, and attends head by head."""
    projected = plus(b, b.MatMul(x, operand(b.root, 1)), input_at(b.root, 2))
    mask, past, bias = (input_at(b.root, position) for position in (3, 4, 5))
    return _self_attention(b, projected, mask, past, bias)


@lowering(any_of(f"{MICROSOFT}.QAttention"), numerics=ROUNDING)
def lower_quantized_attention(b: Builder, x: Value) -> Sequence[Value]:
    """QAttention is Attention whose projection is a MatMulIntegerToFloat."""
    left = Coded(x, operand(b.root, 3), input_at(b.root, 6))
    right = Coded(operand(b.root, 1), operand(b.root, 4), input_at(b.root, 7))
    projected = scaled_product(b, left, right, operand(b.root, 2))
    return _self_attention(b, projected, input_at(b.root, 5), input_at(b.root, 8), None)


@lowering(any_of(f"{MICROSOFT}.MultiHeadAttention"), numerics=ROUNDING)
def lower_multi_head_attention(b: Builder, x: Value) -> Sequence[Value]:
    """MultiHeadAttention attends with queries, keys and values that are already projected.

    Keys and values of rank 4 are already split into heads, and hold their bias.
    """
    require(input_at(b.root, 2) is not None, "keys or values are packed with another input")
    require(not any(b.root.inputs[8:]), "past and present share a buffer")
    parts = [x, operand(b.root, 1), operand(b.root, 2)]
    has_heads = known(rank(parts[1]), "the rank is unknown") == 4
    width, bias = width_of(x), input_at(b.root, 3)
    for at, end in enumerate([width] if has_heads else [width, 2 * width, 2**31]):
        share = bias and b.Slice(bias, starts=[at * width], ends=[end])
        parts[at] = split_heads(b, plus(b, parts[at], share))
    query, keys, values = parts
    mask, scores_bias, past_keys, past_values = (input_at(b.root, at) for at in range(4, 8))
    if past_keys is not None:
        keys, values = b.Concat(past_keys, keys, axis=2), b.Concat(past_values, values, axis=2)
    hidden = _hidden(b, query, keys, past_keys, mask)
    return attend(b, query, keys, values, [scores_bias, hidden]), keys, values


def _self_attention(
    b: Builder, projected: Value, mask: Value | None, past: Value | None, bias: Value | None
) -> Sequence[Value]:
    require(not attribute(b.root, "do_rotary"), "it rotates queries and keys")
    b.ignore("rotary_embedding_dim")
    require(not attribute(b.root, "past_present_share_buffer"), "past and present share a buffer")
    widths = attribute(b.root, "qkv_hidden_sizes") or [width_of(projected) // 3] * 3
    parts = b.multi("Split", 3, projected, split=list(widths), axis=2)
    query, keys, values = (split_heads(b, part) for part in parts)
    past_keys = past and b.Gather(past, 0)
    if past is not None:
        keys = b.Concat(past_keys, keys, axis=2)
        values = b.Concat(b.Gather(past, 1), values, axis=2)
    hidden = _hidden(b, query, keys, past_keys, mask)
    result = attend(b, query, keys, values, [bias, hidden])
    if len(b.root.outputs) == 1:
        return [result]
    return result, b.Concat(b.Unsqueeze(keys, axes=[0]), b.Unsqueeze(values, axes=[0]), axis=0)


def _hidden(
    b: Builder, query: Value, keys: Value, past_keys: Value | None, mask: Value | None
) -> Value | None:
    """What to add to the scores, so that padding and the future get no attention."""
    dtype = query.dtype or DataType.FLOAT
    filter_value = max(attribute(b.root, "mask_filter_value", -10000.0), float(dtype.min))
    penalty, nothing = b.constant(filter_value, dtype), b.constant(0, dtype)
    key_positions = b.Range(0, length_of(b, keys), 1)
    hidden = mask and b.Where(_visible(b, mask, query, key_positions), nothing, penalty)
    if not attribute(b.root, "unidirectional"):
        return hidden
    queries = length_of(b, query)
    positions = b.Unsqueeze(b.Range(0, queries, 1), axes=[1])
    is_later = b.Greater(key_positions, plus(b, positions, past_keys and length_of(b, past_keys)))
    # The last query sees every key, even if there are more keys than queries.
    is_future = b.And(is_later, b.Less(positions, b.Sub(queries, 1)))
    return b.Where(is_future, b.constant(dtype.min, dtype), hidden or nothing)


def _visible(b: Builder, mask: Value, query: Value, key_positions: Value) -> Value:
    """Whether each key may be seen, from a mask of ones or from where each sequence ends."""
    shape = known(dims(mask), "the rank is unknown")
    require(len(shape) <= 3, "the mask has four axes")
    if len(shape) > 1:
        return b.Unsqueeze(b.Greater(mask, 0), axes=[1, 2] if len(shape) == 2 else [1])
    batch = b.Gather(b.Shape(query), [0])
    per_sequence = (dims(query) or [None])[0]
    bounds = b.Cast(b.Reshape(mask, [-1, 1, 1, 1]), to=DataType.INT64)
    if per_sequence is not None and exact_quotient(shape[0], per_sequence) == 1:
        return b.Less(key_positions, bounds)
    # The ends may be followed by the starts, which are otherwise 0.
    padded = b.Concat(bounds, b.Mul(bounds, 0), axis=0)
    ends, starts = b.Slice(padded, [0], batch), b.Slice(padded, batch, b.Mul(batch, 2))
    return b.And(b.Less(key_positions, ends), b.Not(b.Less(key_positions, starts)))
