"""The query, key and value projections of a decoder as one matmul."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.graph.caches import extends_cache
from qpasses.graph.operators import attribute, input_at, named_input, operand, operator
from qpasses.graph.sizes import static_dims
from qpasses.graph.structure import sole_user, use_count
from qpasses.ops import MICROSOFT
from qpasses.rewrite import ROUNDING, Array, Builder, Const, Editor, graph_pass

_WEIGHT, _SCALES, _ZERO_POINTS, _GROUPS, _BIAS = range(1, 6)
_SHARED_ATTRIBUTES = ("K", "bits", "block_size", "accuracy_level")
_QUERY_KEY_VALUE = 3


@dataclass(frozen=True)
class _Projection:
    """A MatMulNBits of constants that are its own, with the bias that it or an Add gives it."""

    node: Node
    result: Value
    bias: Const | None

    @classmethod
    def of(cls, node: Node) -> Self | None:
        if operator(node) != f"{MICROSOFT}.MatMulNBits" or input_at(node, _GROUPS):
            return None
        is_plain = set(node.attributes) <= {"N", *_SHARED_ATTRIBUTES}
        is_stored = all(map(Const.of, filter(None, node.inputs[_WEIGHT:])))
        if not is_plain or not is_stored or use_count(operand(node, _WEIGHT)) > 1:
            return None
        product, bias = node.outputs[0], Const.of(input_at(node, _BIAS))
        if not bias and (add := sole_user(product)) and operator(add) == "Add":
            for addend in filter(None, map(Const.of, add.inputs)):
                if addend.shape == (attribute(node, "N"),) and add.graph is node.graph:
                    return cls(node, add.outputs[0], addend)
        return cls(node, product, bias)

    @property
    def columns(self) -> int:
        return int(attribute(self.node, "N"))

    @property
    def kind(self) -> Hashable:
        """What two projections must have in common to be merged."""
        node, zero_points = self.node, input_at(self.node, _ZERO_POINTS)
        attributes = [attribute(node, name) for name in _SHARED_ATTRIBUTES]
        return node.graph, operand(node), zero_points and zero_points.dtype, *attributes

    def by_column(self, position: int) -> Array | None:
        constant = Const.of(input_at(self.node, position))
        return constant.array.reshape(self.columns, -1) if constant else None


@graph_pass(numerics=ROUNDING)
def merge_packed_projections(editor: Editor) -> None:
    """Run three MatMulNBits of one input as one and split the result, in a model with a cache.

    For a single token each call has a cost of its own that the narrow key and value projections
    do not repay. Two wide projections gain nothing, nor do the 8-bit integer kernels.
    """
    siblings: dict[Hashable, list[_Projection]] = defaultdict(list)
    nodes = editor.nodes()
    for projection in filter(None, map(_Projection.of, nodes)):
        siblings[projection.kind].append(projection)
    groups = [group for group in siblings.values() if len(group) >= _QUERY_KEY_VALUE]
    if groups and any(map(_extends_cache, nodes)):
        for group in groups:
            editor.rewrite(group[0].node, partial(_merged, group), [part.node for part in group])


def _extends_cache(node: Node) -> bool:
    return extends_cache(node) or named_input(node, "past_key") is not None


def _merged(group: Sequence[_Projection], b: Builder) -> list[Value]:
    def joined(position: int) -> Array | None:
        parts = [rows for part in group if (rows := part.by_column(position)) is not None]
        if not parts:
            return None
        first = operand(b.root, position)
        return np.concatenate(parts).reshape(-1, *(static_dims(first) or ())[1:])

    widths, bias = [part.columns for part in group], None
    if any(part.bias for part in group):
        dtype = (operand(b.root).dtype or DataType.FLOAT).numpy()
        biases = [part.bias.array if part.bias else np.zeros(part.columns, dtype) for part in group]
        bias = np.concatenate(biases)
    stored = [joined(position) for position in (_WEIGHT, _SCALES, _ZERO_POINTS)]
    product = b.like_root(operand(b.root), *stored, None, bias, N=sum(widths))
    for part, result in zip(
        group, b.multi("Split", len(group), product, split=widths, axis=-1), strict=True
    ):
        b.also_replace(part.result, result)
    return []
