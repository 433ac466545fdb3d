"""Tensors that are split into attention heads, as `[batch, heads, length, size]`."""

from onnx_ir import Value

from qpasses.graph.caches import token_input
from qpasses.graph.layout import Reshaped
from qpasses.graph.operators import attribute, producer
from qpasses.graph.sizes import Dim, dims
from qpasses.rewrite import Builder, Pattern, SubPattern, either

HEADS_AND_TOKENS_SWAPPED = [0, 2, 1, 3]
LAST_TWO_SWAPPED = [0, 1, 3, 2]


def swap_heads_and_tokens(b: Builder, x: Value) -> Value:
    return b.Transpose(x, perm=HEADS_AND_TOKENS_SWAPPED)


def size_of(b: Builder, x: Value, axis: int) -> Value:
    """Measure an axis, as a vector of one element. The tokens serve if they have that size.

    A Shape of `x` would keep alive a Transpose that is about to cancel.
    """
    tokens, shape = token_input(b.model.graph), dims(x)
    if tokens is not None and shape and shape[axis] in (sizes := dims(tokens) or ()):
        x, axis = tokens, sizes.index(shape[axis])
    return b.Gather(b.Shape(x), [axis])


class RepeatedHeads(SubPattern):
    """`[batch, heads, length, size]`, with each head repeated for the queries of its group."""

    spread: Reshaped
    repeated: Value

    @staticmethod
    def pattern(op: Pattern, spread: Pattern, counts: Pattern, shape: Pattern) -> Pattern:
        repeated = either(op.Expand(spread, counts), op.Tile(spread, counts), name="repeated")
        return op.Reshape(repeated, shape)

    def holds(self) -> bool:
        match dims(self.heads), dims(self.spread.value), dims(self.repeated), dims(self.value):
            case (
                (batch, int(heads), length, int(size)),
                spread,
                (wide_batch, wide_heads, int(group), wide_length, wide_size),
                (last_batch, last_heads, last_length, last_size),
            ):
                return (
                    heads > 0
                    and spread == (batch, heads, 1, length, size)
                    and (wide_heads, last_heads) == (heads, heads * group)
                    and wide_size == last_size == size
                    and self._is_kept(batch, wide_batch, last_batch)
                    and self._is_kept(length, wide_length, last_length)
                )
        return False

    @property
    def heads(self) -> Value:
        return self.spread.source

    def _is_kept(self, *sizes: Dim) -> bool:
        """Tell whether an axis keeps its size through the repeat.

        An exporter may take that size from another input, such as the first layer's cache. A
        cache that has just been appended to is trusted to have the batch and length of the others.
        """
        if len(set(sizes)) == 1:
            return True
        cache = producer(self.heads, "Concat")
        is_cache = cache is not None and attribute(cache, "axis") in (2, -2)
        is_expanded = producer(self.repeated, "Expand") is not None
        return is_cache and is_expanded and not any(isinstance(size, int) for size in sizes)
