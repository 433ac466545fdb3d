"""Rotary position embedding as one operator."""

from collections.abc import Callable

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.graph.caches import BATCH, HEADS, LENGTH, SIZE, growing_caches
from qpasses.graph.operators import attribute, operand, producer
from qpasses.graph.quantization import is_single
from qpasses.graph.sizes import dims, rank, static_size
from qpasses.graph.slices import windows
from qpasses.graph.structure import sole_user
from qpasses.ops import MICROSOFT
from qpasses.rewrite import (
    EXACT,
    ROUNDING,
    Builder,
    Const,
    Pattern,
    SubPattern,
    either,
    require,
    rule,
)
from qpasses_rules.common.numbers import once
from qpasses_rules.targets.onnxruntime.decoders.heads import (
    HEADS_AND_TOKENS_SWAPPED,
    size_of,
    swap_heads_and_tokens,
)

_ROTARY = f"{MICROSOFT}.RotaryEmbedding"


class Rotation(SubPattern):
    """Heads in which each pair `(a, b)` has become `(a * cos - b * sin, b * cos + a * sin)`.

    A pair has an element in each half of the head or, if interleaved, is two neighbours. Either
    the formula is written as it stands, or as `x * cos + (-b, a) * sin` with each angle twice.
    """

    x: Value
    cos: Value
    sin: Value
    first: Value
    second: Value
    joined: Value
    paired: Value

    @staticmethod
    def pattern(op: Pattern, x: Pattern, cos: Pattern, sin: Pattern, shape: Pattern) -> Pattern:
        def halves(a: Pattern, b: Pattern) -> Pattern:
            return either(op.Concat(a, b, _outputs=["joined"]), name="paired")

        def neighbours(a: Pattern, b: Pattern) -> Pattern:
            columns = (op.Unsqueeze(part, _allow_other_inputs=True) for part in (a, b))
            return op.Reshape(op.Concat(*columns, _outputs=["joined"]), shape, _outputs=["paired"])

        def spellings(a: Pattern, b: Pattern, join: Callable[..., Pattern]) -> list[Pattern]:
            doubled = once(x * cos) + once(join(op.Neg(b), a) * sin)
            return [doubled, join(once(a * cos - b * sin), once(b * cos + a * sin))]

        names = ["first", "second"]
        first, second = op.Split(x, _allow_other_inputs=True, _outputs=names)
        even, odd = (op.Slice(x, _allow_other_inputs=True, _outputs=[name]) for name in names)
        return either(*spellings(first, second, halves), *spellings(even, odd, neighbours))

    @property
    def is_interleaved(self) -> bool:
        return self.joined is not self.paired

    @property
    def has_angles_twice(self) -> bool:
        return self.paired is not self.value

    @property
    def pairs_all(self) -> bool:
        """Tell whether the parts are what the pattern takes them for."""
        size, join = static_size(self.x, SIZE), self.joined.producer()
        if not size or size % 2 or join is None or static_size(self.paired, -1) != size:
            return False
        if not self.is_interleaved:
            return static_size(self.first, SIZE) == static_size(self.second, SIZE) == size // 2
        *outer, _ = dims(self.paired) or (0,)
        is_stacked = all(dims(column) == (*outer, size // 2, 1) for column in join.inputs)
        alternate = _alternates(self.first, 0, size) and _alternates(self.second, 1, size)
        return is_stacked and alternate and static_size(self.joined, -1) == 2


def _alternates(part: Value, start: int, size: int) -> bool:
    """Tell whether the part is every other element of each head."""
    cut = part.producer()
    match windows(cut) if cut else None:
        case [window] if window.axis == SIZE and window.is_constant:
            return window.picks(size) == range(start, size, 2)
    return False


def _last_step(op: Pattern, x: Pattern, y: Pattern) -> Pattern:
    return either(x + y, op.Concat(x, y), op.Reshape(x, y), name="rotation")


@rule(_last_step, numerics=ROUNDING)
def fuse_rotary_embedding(b: Builder, rotation: Rotation) -> list[Value]:
    """Turn the rotation of pairs by a cosine and a sine into RotaryEmbedding.

    The kernel looks its angles up in a table by position. Here the table is the model's own cosines
    and sines for this run, a row for each token, so any positions and any scaling of them hold.
    All layers share it. The kernel also copies the rest of a head that turns only in part.
    """
    x, angles, is_interleaved = rotation.x, [rotation.cos, rotation.sin], rotation.is_interleaved
    is_float = x.dtype in (DataType.FLOAT, DataType.FLOAT16)
    require(is_float and rank(x) == 4, "it is not a float32 or float16 tensor of heads")
    require(rotation.pairs_all, "the heads are not cut in half")
    size, is_twice = static_size(x, SIZE) or 0, rotation.has_angles_twice
    axis = _heads_axis(x, rotation.cos, rotation.sin, size if is_twice else size // 2)
    are_paired = not is_twice or all(_repeats(table, is_interleaved) for table in angles)
    require(are_paired, "the halves may turn by different angles")

    heads = static_size(x, axis)
    x, result = _whole_heads(x, rotation.value) if heads else (x, rotation.value)
    is_partial = x is not rotation.x
    if axis != HEADS:
        x, *angles = (swap_heads_and_tokens(b, part) for part in (x, *angles))
    if is_twice:
        end, step = (size, 2) if is_interleaved else (size // 2, 1)
        angles = [b.Slice(table, [0], [end], [-1], [step]) for table in angles]
    one_head = _one_head(b, x)
    angles = [b.Expand(table, one_head) for table in angles]
    if not growing_caches(b.model.graph):  # There, broadcast keys would outnumber the values.
        x = b.Expand(x, _one_head(b, angles[0]))
    partial = {"num_heads": heads, "rotary_embedding_dim": size} if is_partial else {}
    y = b.op(_ROTARY, x, *_lookup(b, x, angles), interleaved=is_interleaved or None, **partial)
    b.also_replace(result, y if axis == HEADS else swap_heads_and_tokens(b, y))
    return []


def _between_swaps(op: Pattern, x: Pattern) -> Pattern:
    heads = op.Transpose(x, perm=HEADS_AND_TOKENS_SWAPPED)
    rotated = op.RotaryEmbedding(
        heads, _allow_other_inputs=True, _domain=MICROSOFT, _outputs=["rotary"]
    )
    return op.Transpose(once(rotated), perm=HEADS_AND_TOKENS_SWAPPED)


@rule(_between_swaps, numerics=EXACT)
def rotate_without_transposing(b: Builder, x: Value, rotary: Node) -> Value:
    """Rotate heads where they lie side by side, instead of transposing them there and back."""
    heads, size = (static_size(x, axis) or 0 for axis in (2, 3))
    require(heads and size, "the heads have no fixed number and size")
    y = b.like(rotary, b.Reshape(x, [0, 0, heads * size]), *rotary.inputs[1:], num_heads=heads)
    return b.Reshape(y, [0, 0, heads, size])


def _heads_axis(x: Value, cos: Value, sin: Value, count: int) -> int:
    """Find the axis that the angles are broadcast over. Tokens may come before heads."""
    shape = dims(cos) or ()
    axes = [HEADS] if shape[-3:-2] in ((), (1,)) else []
    if len(shape) == 4 and shape[LENGTH] == 1 and static_size(x, LENGTH):
        axes.append(LENGTH)
    fits = 0 < len(shape) <= 4 and shape[-1] == count and dims(sin) == shape
    require(fits and axes, "the angles are not the same for every head")
    return next((axis for axis in axes if static_size(x, axis)), HEADS)


def _whole_heads(x: Value, rotated: Value) -> tuple[Value, Value]:
    """Give the heads of which `x` is the first part, before and after; or else the arguments."""
    cut, join = producer(x, "Split"), sole_user(rotated)
    if cut is None or join is None or join.op_type != "Concat" or join.graph is not cut.graph:
        return x, rotated
    is_rejoined = cut.outputs[0] is x and list(join.inputs) == [rotated, *cut.outputs[1:]]
    is_last = attribute(cut, "axis") % 4 == attribute(join, "axis") % 4 == SIZE
    return (operand(cut), join.outputs[0]) if is_rejoined and is_last else (x, rotated)


def _one_head(b: Builder, heads: Value) -> Value:
    return b.Concat(size_of(b, heads, BATCH), [1], size_of(b, heads, LENGTH), [1], axis=0)


def _lookup(b: Builder, x: Value, angles: list[Value]) -> list[Value]:
    """Number the tokens, and make a table of their cosines and one of their sines."""
    batch, length = (size_of(b, x, axis) for axis in (BATCH, LENGTH))
    sequences, places = (b.Range(0, b.Squeeze(count, axes=[0]), 1) for count in (batch, length))
    positions = b.Add(b.Mul(b.Unsqueeze(sequences, axes=[1]), length), places)
    # The kernel wants as many rows as the length, even for an empty batch.
    spare_rows = b.Concat([0, 0], length, [0], axis=0)
    return [positions, *(b.Pad(b.Flatten(table, axis=SIZE), spare_rows) for table in angles)]


def _repeats(value: Value, is_interleaved: bool) -> bool:
    """Tell whether the two elements of each pair on the last axis are certainly equal."""
    size = static_size(value, -1)
    if size is None or size % 2:
        return False
    if constant := Const.of(value):
        pairs = constant.array.reshape(-1, 2, 1 if is_interleaved else size // 2)
        return np.array_equal(pairs[:, 0], pairs[:, 1])
    if joined := producer(value, "Concat"):
        is_last = attribute(joined, "axis") in (-1, (rank(value) or 0) - 1)
        is_twice = len(joined.inputs) == 2 and joined.inputs[0] is joined.inputs[1]
        return is_last and is_twice and (size == 2 or not is_interleaved)
    if node := producer(value, "Cast", "Cos", "Mul", "Sin"):
        return all(is_single(x) or _repeats(x, is_interleaved) for x in filter(None, node.inputs))
    if (node := producer(value, "Expand", "Tile")) and static_size(operand(node), -1) == 1:
        return True
    node = producer(value, "Expand", "Gather", "Reshape", "Slice", "Squeeze", "Unsqueeze")
    if node is None:
        return False
    joins_pairs = (
        is_interleaved and node.op_type == "Reshape" and static_size(operand(node), -1) == 2
    )
    return (joins_pairs or _keeps_rows(node, size)) and _repeats(operand(node), is_interleaved)


def _keeps_rows(node: Node, size: int) -> bool:
    """Tell whether each row of the result, along the last axis, is a whole row of the input."""
    last = (rank(operand(node)) or 0) - 1
    if static_size(operand(node), last) != size:
        return False
    if node.op_type == "Slice":
        cuts = windows(node)
        return cuts is not None and all(cut.axis != last for cut in cuts)
    return node.op_type != "Gather" or attribute(node, "axis") not in (-1, last)
