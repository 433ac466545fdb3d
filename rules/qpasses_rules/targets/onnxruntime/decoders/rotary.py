"""Rotary position embedding as one operator."""

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import attribute, operand, producer
from qpasses.graph.quantization import is_single
from qpasses.graph.sizes import dims, rank, static_size
from qpasses.graph.slices import windows
from qpasses.ops import MICROSOFT
from qpasses.rewrite import ROUNDING, Builder, Const, Pattern, require, rule
from qpasses_rules.common.numbers import once

_BATCH, _HEADS, _LENGTH, _SIZE = range(4)


def _rotation(op: Pattern, x: Pattern, cos: Pattern, sin: Pattern) -> Pattern:
    first, second = op.Split(x, _allow_other_inputs=True, _outputs=["first", "second"])
    turned = op.Concat(op.Neg(second), first, _outputs=["turned"])
    return once(x * cos) + once(turned * sin)


@rule(_rotation, numerics=ROUNDING)
def fuse_rotary_embedding(
    b: Builder, x: Value, cos: Value, sin: Value, first: Value, second: Value, turned: Node
) -> Value:
    """Turn `x * cos + concat(-second half, first half) * sin` into RotaryEmbedding.

    The kernel looks its angles up in a table by position. Here the table is the model's own cosines
    and sines for this run, a row for each token, so any positions and any scaling of them hold.
    All layers share it.
    """
    size = static_size(x, _SIZE) or 0
    require(x.dtype == DataType.FLOAT and rank(x) == 4, "it is not a float32 tensor of heads")
    is_halved = static_size(first, _SIZE) == static_size(second, _SIZE) == size / 2
    require(is_halved and attribute(turned, "axis") % 4 == _SIZE, "the heads are not cut in half")
    fits = all(_is_shared_by_heads(table, size) for table in (cos, sin))
    require(fits and dims(cos) == dims(sin), "the angles are not the same for every head")
    require(_repeats_half(cos) and _repeats_half(sin), "the halves may turn by different angles")

    one_head = _one_head(b, *_tokens(b, x))
    cos, sin = (b.Expand(b.Slice(t, [0], [size // 2], [-1]), one_head) for t in (cos, sin))
    batch, length = _tokens(b, cos)
    sequences, places = (b.Range(0, b.Squeeze(count, axes=[0]), 1) for count in (batch, length))
    positions = b.Add(b.Mul(b.Unsqueeze(sequences, axes=[1]), length), places)
    # The kernel wants as many rows as the length, even for an empty batch.
    spare_rows = b.Concat([0, 0], length, [0], axis=0)
    tables = [b.Pad(b.Reshape(table, [-1, size // 2]), spare_rows) for table in (cos, sin)]
    x = b.Expand(x, _one_head(b, batch, length))
    return b.op(f"{MICROSOFT}.RotaryEmbedding", x, positions, *tables)


def _tokens(b: Builder, heads: Value) -> list[Value]:
    """Measure the batch and the length."""
    shape = b.Shape(heads)
    return [b.Gather(shape, [axis]) for axis in (_BATCH, _LENGTH)]


def _one_head(b: Builder, batch: Value, length: Value) -> Value:
    return b.Concat(batch, [1], length, [1], axis=0)


def _is_shared_by_heads(table: Value, size: int) -> bool:
    shape = dims(table) or ()
    return 0 < len(shape) <= 4 and shape[-1] == size and shape[-3:-2] in ((), (1,))


def _repeats_half(value: Value) -> bool:
    """Tell whether the second half of the last axis certainly equals the first."""
    size = static_size(value, -1)
    if size is None or size % 2:
        return False
    if constant := Const.of(value):
        first, second = np.split(constant.array, 2, axis=-1)
        return np.array_equal(first, second)
    if joined := producer(value, "Concat"):
        is_last = attribute(joined, "axis") in (-1, (rank(value) or 0) - 1)
        return is_last and len(joined.inputs) == 2 and joined.inputs[0] is joined.inputs[1]
    if node := producer(value, "Cast", "Cos", "Mul", "Sin"):
        return all(is_single(x) or _repeats_half(x) for x in filter(None, node.inputs))
    node = producer(value, "Expand", "Gather", "Reshape", "Slice", "Squeeze", "Unsqueeze")
    return node is not None and _keeps_rows(node, size) and _repeats_half(operand(node))


def _keeps_rows(node: Node, size: int) -> bool:
    """Tell whether each row of the result, along the last axis, is a whole row of the input."""
    last = (rank(operand(node)) or 0) - 1
    if static_size(operand(node), last) != size:
        return False
    if node.op_type == "Slice":
        cuts = windows(node)
        return cuts is not None and all(cut.axis != last for cut in cuts)
    return node.op_type != "Gather" or attribute(node, "axis") not in (-1, last)
