"""Rotary position embedding as one operator."""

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
    """`x * cos + turned * sin`, where each pair `(a, b)` of `x` is `(-b, a)` in `turned`.

    A pair has an element in each half of the head or, if interleaved, is two neighbours.
    """

    x: Value
    cos: Value
    sin: Value
    turned: Value
    first: Value
    second: Value
    joined: Node

    @staticmethod
    def pattern(op: Pattern, x: Pattern, cos: Pattern, sin: Pattern, shape: Pattern) -> Pattern:
        def column(part: Pattern) -> Pattern:
            return op.Unsqueeze(part, _allow_other_inputs=True)

        first, second = op.Split(x, _allow_other_inputs=True, _outputs=["first", "second"])
        even, odd = (
            op.Slice(x, _allow_other_inputs=True, _outputs=[n]) for n in ("first", "second")
        )
        turned = either(
            op.Concat(op.Neg(second), first, _outputs=["joined"]),
            op.Reshape(op.Concat(column(op.Neg(odd)), column(even), _outputs=["joined"]), shape),
            name="turned",
        )
        return once(x * cos) + once(turned * sin)

    @property
    def is_interleaved(self) -> bool:
        return self.joined.outputs[0] is not self.turned

    @property
    def pairs_all(self) -> bool:
        """Tell whether the parts are what the pattern takes them for."""
        *outer, size = dims(self.x) or (0,)
        if not isinstance(size, int) or size % 2 or dims(self.turned) != dims(self.x):
            return False
        half = (*outer, size // 2)
        if not self.is_interleaved:
            return dims(self.first) == dims(self.second) == half
        is_stacked = all(dims(part) == (*half, 1) for part in self.joined.inputs)
        alternate = _alternates(self.first, 0, size) and _alternates(self.second, 1, size)
        return is_stacked and alternate and dims(self.joined.outputs[0]) == (*half, 2)


def _alternates(part: Value, start: int, size: int) -> bool:
    """Tell whether the part is every other element of each head."""
    cut = part.producer()
    match windows(cut) if cut else None:
        case [window] if window.axis == SIZE and window.is_constant:
            return window.picks(size) == range(start, size, 2)
    return False


@rule(lambda op, along, across: op.Add(along, across, _outputs=["rotation"]), numerics=ROUNDING)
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
    size, axis = static_size(x, SIZE) or 0, _heads_axis(x, *angles)
    are_paired = all(_repeats(table, is_interleaved) for table in angles)
    require(are_paired, "the halves may turn by different angles")

    heads = static_size(x, axis)
    x, result = _whole_heads(x, rotation.value) if heads else (x, rotation.value)
    is_partial = x is not rotation.x
    if axis != HEADS:
        x, *angles = (swap_heads_and_tokens(b, part) for part in (x, *angles))
    end, step = (size, 2) if is_interleaved else (size // 2, 1)
    one_head = _one_head(b, x)
    angles = [b.Expand(b.Slice(table, [0], [end], [-1], [step]), one_head) for table in angles]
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


def _heads_axis(x: Value, cos: Value, sin: Value) -> int:
    """Find the axis that the angles are broadcast over. Tokens may come before heads."""
    shape = dims(cos) or ()
    axes = [HEADS] if shape[-3:-2] in ((), (1,)) else []
    if len(shape) == 4 and shape[LENGTH] == 1 and static_size(x, LENGTH):
        axes.append(LENGTH)
    fits = 0 < len(shape) <= 4 and shape[-1] == static_size(x, SIZE) and dims(sin) == shape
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
