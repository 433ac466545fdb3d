"""Attention that appends to a key-value cache, as one MultiHeadAttention.

A token's step is too small to hide the cost of calling twenty kernels in each layer. This one
takes any mask as a bias, and reads each head's cache right after it has copied it. It has no
notion of grouped queries, so the queries of a group become further rows of their key head.
GroupQueryAttention reads the cache once for each query head, and measures slower.
"""

from dataclasses import dataclass
from math import inf, isfinite
from typing import Self

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.graph.caches import BATCH, HEADS, LENGTH, SIZE, extends_cache
from qpasses.graph.operators import attribute, operand, producer
from qpasses.graph.sizes import dims, same_dims, static_size
from qpasses.ops import MICROSOFT
from qpasses.rewrite import (
    EXACT,
    ROUNDING,
    Builder,
    Pattern,
    SubPattern,
    either,
    known,
    require,
    rule,
    skipping,
    where,
)
from qpasses_rules.common.numbers import factor_of, number, once, scalar, scaled
from qpasses_rules.targets.onnxruntime.decoders.heads import (
    LAST_TWO_SWAPPED,
    RepeatedHeads,
    size_of,
    swap_heads_and_tokens,
)

_FEWEST_SHARED_HEADS = 3
"""The kernel gives a head to one thread. With fewer, a prompt would leave most threads idle."""
_REGROUPED = [0, 1, 3, 2, 4]
_ABSORBING = -1e30
"""Adding a score to a number below this leaves that number."""


@dataclass(frozen=True)
class Cache:
    """The keys or values of all tokens, perhaps repeated for the queries of a group."""

    value: Value
    past: Value
    new: Value
    present: Value

    @classmethod
    def of(cls, value: Value) -> Self | None:
        present = repeated.heads if (repeated := RepeatedHeads.of(value)) else value
        append = present.producer()
        if append is None or not extends_cache(append):
            return None
        return cls(value, operand(append), operand(append, 1), present)


class Scores(SubPattern):
    """The scaled product of queries and cached keys."""

    queries: Value
    keys: Cache

    @staticmethod
    def pattern(op: Pattern, queries: Pattern, keys: Pattern) -> Pattern:
        transposed = op.Transpose(scaled(keys), perm=LAST_TWO_SWAPPED)
        return once(scaled(once(op.MatMul(scaled(queries), scaled(transposed)))))


class Weights(SubPattern):
    """The Softmax of masked scores, perhaps with zeros for a row that is hidden altogether."""

    scores: Scores
    softmax: Node

    @staticmethod
    def pattern(op: Pattern, scores: Pattern) -> Pattern:
        def masked(x: Pattern) -> Pattern:
            mask, hidden = where(bool), where(lambda value: (number(value) or 0) < _ABSORBING)
            return once(either(x + mask, op.Where(mask, x, hidden), op.Where(mask, hidden, x)))

        weights = op.Softmax(skipping(masked, scores), _outputs=["softmax"])
        guard = op.Where(op.IsNaN(weights), scalar(0), weights)
        return either(guard, op.ThresholdedRelu(once(weights), alpha=0.0), weights)

    @property
    def is_guarded(self) -> bool:
        return self.value.producer() is not self.softmax

    @property
    def steps(self) -> list[Node]:
        """The nodes that mask the scores, in order."""
        nodes = list(self.scores.value.consumers())
        while nodes[-1] is not self.softmax:
            nodes += nodes[-1].successors()
        return nodes[:-1]

    def mask(self, b: Builder) -> Value | None:
        """Give all that is added to the scores, by masking a zero in the same steps."""
        masked, mask = self.scores.value, None
        for step in self.steps:
            if mask is None and step.op_type == "Add":
                mask = next(x for x in step.inputs if x is not masked)
            else:
                inner = mask or np.float32(0)
                mask = b.like(step, *(inner if x is masked else x for x in step.inputs))
            masked = step.outputs[0]
        return mask


@rule(lambda op, cache: op.Shape(where(Value.is_graph_output, cache)), numerics=EXACT)
def measure_cache_by_parts(b: Builder, cache: Cache) -> Value:
    """Work out the shape of an extended cache from its parts, so that the mask can precede it."""
    sizes = [size_of(b, cache.new, axis) for axis in (BATCH, HEADS, LENGTH, SIZE)]
    sizes[LENGTH] = b.Add(size_of(b, cache.past, LENGTH), sizes[LENGTH])
    asked = sizes[attribute(b.root, "start", 0) : attribute(b.root, "end")]
    return b.Concat(*asked, axis=0) if asked else b.constant([], DataType.INT64)


@rule(lambda op, weights, values: op.MatMul(once(weights), values), numerics=ROUNDING)
def fuse_cached_attention(b: Builder, weights: Weights, values: Cache) -> Value:
    """Turn masked attention, with the appending to its cache, into MultiHeadAttention."""
    queries, keys = weights.scores.queries, weights.scores.keys
    require(queries.dtype == DataType.FLOAT, "the type is not float32")
    require(attribute(weights.softmax, "axis") in (-1, 3), "the Softmax is not over the keys")
    sizes = _grouping(queries, keys, values)
    shared, group, size = known(sizes, "queries, keys and values may differ in shape")
    require(group == 1 or shared >= _FEWEST_SHARED_HEADS, "there are too few key heads")
    scale = factor_of(weights.scores.nodes)
    require(2**-60 < scale < 2**60, "the scale is not a positive number")
    require(_precedes_caches(weights, values, b.root), "an operand is computed from the cache")

    query, key, value = (swap_heads_and_tokens(b, x) for x in (queries, keys.new, values.new))
    length, width = size_of(b, query, 1), shared * size
    total = b.Add(size_of(b, keys.past, LENGTH), size_of(b, key, 1))
    bias, is_live = _bias(b, weights, group, length, total)
    bias = bias and _for_each_head_of_a_batch(b, bias, shared)
    if group > 1:
        query = b.Transpose(b.Reshape(query, [0, 0, shared, group, size]), perm=_REGROUPED)
    query = b.Reshape(query, b.Concat([0], b.Mul(length, group), [width], axis=0))
    key, value = (b.Reshape(x, [0, 0, width]) for x in (key, value))
    context, *presents = b.multi(
        f"{MICROSOFT}.MultiHeadAttention", 3, query, key, value, None, None, bias,
        keys.past, values.past, num_heads=shared, scale=scale,
    )  # fmt: skip
    for cache, present in zip((keys, values), presents, strict=True):
        b.also_replace(cache.present, present)
    if is_live is not None:
        context = b.Mul(context, is_live)
    if group > 1:
        groups = b.Reshape(context, b.Concat([0], length, [group, shared, size], axis=0))
        context = b.Transpose(groups, perm=_REGROUPED)
    return swap_heads_and_tokens(b, b.Reshape(context, [0, 0, shared * group, size]))


def _grouping(queries: Value, keys: Cache, values: Cache) -> tuple[int, int, int] | None:
    """Give the number of key heads, of query heads for each, and the size of a head."""
    match dims(queries), dims(keys.new):
        case (batch, int(count), _, int(size)), (key_batch, int(shared), _, key_size) if (
            (key_batch, key_size) == (batch, size)
            and same_dims(keys.new, values.new)
            and static_size(keys.value, HEADS) == static_size(values.value, HEADS) == count
            and count * size > 0
        ):
            return shared, count // shared, size
    return None


def _precedes_caches(weights: Weights, values: Cache, root: Node) -> bool:
    """Tell whether all operands can be computed before the node that extends both caches."""
    scores = weights.scores
    masks = (x for step in weights.steps for x in filter(None, step.inputs))
    operands = {x for x in masks if x.producer() not in weights.nodes}
    operands |= {scores.queries, scores.keys.new, values.new}
    pending = [scores.keys.present, values.present]
    if pending[0] is pending[1] or any(present.graph is not root.graph for present in pending):
        return False
    reached = {root}
    while pending and (value := pending.pop()) not in operands:
        readers = set(value.consumers()) - reached
        reached |= readers
        pending += [result for reader in readers for result in reader.outputs]
    return value not in operands


def _bias(
    b: Builder, weights: Weights, group: int, length: Value, total: Value
) -> tuple[Value | None, Value | None]:
    """Give the mask with a row for each of the kernel's queries, and 1 or 0 to multiply each by.

    The kernel gives NaN for a row that is hidden altogether. Where the model guards against that,
    the row is let see everything and then zeroed. All layers share these nodes.
    """
    if (mask := weights.mask(b)) is None:
        return None, None
    bias = b.Expand(mask, b.Concat([1, 1], length, total, axis=0))
    is_guarded = weights.is_guarded and not _is_finite(mask)
    before, after = dims(weights.scores.value) or (), dims(weights.value) or ()
    fixed = {axis for axis, size in enumerate(after) if isinstance(size, int)}
    fits = len(after) == 4 and all(before[axis] != 1 or after[axis] == 1 for axis in fixed)
    require(fits, "the mask is larger than the scores")
    is_shared = static_size(bias, HEADS) == 1
    require(is_shared or (group == 1 and not is_guarded), "each head has a mask of its own")
    if group > 1:
        rows = b.Concat([0, 1], b.Mul(length, group), total, axis=0)
        bias = b.Reshape(b.Tile(bias, [1, 1, 1, group]), rows)
    if not is_guarded:
        return bias, None
    is_live = b.Greater(b.ReduceMax(bias, axes=[-1]), -inf)
    return b.Where(is_live, bias, 0), b.Cast(b.Squeeze(is_live, axes=[HEADS]), to=DataType.FLOAT)


def _for_each_head_of_a_batch(b: Builder, bias: Value, heads: int) -> Value:
    """Repeat the bias for each head if it has a batch: onnxruntime 1.20 would read past its end."""
    if 1 in (heads, static_size(bias, BATCH)) or static_size(bias, HEADS) == heads:
        return bias
    count = b.Where(b.Greater(size_of(b, bias, BATCH), 1), [heads], [1])
    return b.Expand(bias, b.Concat([1], count, [1, 1], axis=0))


def _is_finite(mask: Value) -> bool:
    choice = producer(mask, "Where")
    numbers = [number(x) for x in choice.inputs[1:]] if choice else [None]
    return all(x is not None and isfinite(x) for x in numbers)
