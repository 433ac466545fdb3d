"""Quantized matmuls as pointwise convolutions, which OpenVINO runs in integers on any x86.

Without VNNI its integer matmul is slower than its float one, and its integer convolution nearly
twice as quick. With VNNI the two are level, but for the Transposes.
"""

from __future__ import annotations

from collections.abc import Container
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import attribute, input_at, operand, operator, producer
from qpasses.graph.quantization import Quantized, QuantParams
from qpasses.graph.sizes import dims, rank, static_size
from qpasses.graph.structure import sole_user, use_count
from qpasses.rewrite import ROUNDING, Array, Builder, Const, Dequantized, Editor, graph_pass
from qpasses_rules.common.saturation import PROVABLY_SAFE, may_saturate
from qpasses_rules.targets.openvino.post_ops import POST_OPS, misapplies
from qpasses_rules.targets.shared.conditions import QUANTIZERS, stored

_SWAP = [0, 2, 1]


@graph_pass(
    numerics=ROUNDING,
    when=lambda options: PROVABLY_SAFE(options) and may_saturate(options),
    options=[PROVABLY_SAFE],
)
def matmuls_as_convolutions(editor: Editor) -> None:
    """Run each int8 matmul as a Conv over its rows, after `quantize` without `--cpu vnni`.

    What lies between two such layers, as in a feed-forward block, stays channels first.
    """
    for node in reversed(editor.nodes()):  # A later layer takes in those that only it reads.
        if node.graph is not None and _Layer.of(node):
            inner, root = _feeding(node), node
            while (add := sole_user(root.outputs[0])) and _is_bias(add):
                root = add
            editor.rewrite(root, partial(_as_convolutions, inner), [*inner, root])


def _is_bias(node: Node) -> bool:
    return operator(node) == "Add" and len(_activations(node)) == 1 and _keeps_rows(node)


class _Layer(NamedTuple):
    """A MatMul or Gemm of codes and stored int8 codes."""

    x: Dequantized
    weight: Dequantized
    filters: Array
    bias: Const | None

    @classmethod
    def of(cls, node: Node) -> _Layer | None:
        if operator(node) not in ("Gemm", "MatMul") or attribute(node, "transA"):
            return None
        x, weight = map(Dequantized.of, node.inputs[:2])
        if not (x and weight and x.params.per_tensor and (codes := Const.of(weight.codes))):
            return None
        is_turned, params = bool(attribute(node, "transB")), weight.params
        is_by_column = params.per_tensor or not (params.block_size or params.axis % 2 == is_turned)
        is_matrix = codes.dtype == DataType.INT8 and len(codes.shape) == 2 and is_by_column
        bias = Const.of(addend := input_at(node, 2))
        is_plain = attribute(node, "alpha", 1) == attribute(node, "beta", 1) == 1
        is_plain &= addend is None or bool(bias and _is_by_channel(bias))
        if not (is_matrix and is_plain and (rank(x.value) or 0) > 1):
            return None
        return cls(x, weight, (codes.array if is_turned else codes.array.T)[..., None], bias)


def _is_by_channel(constant: Const) -> bool:
    return constant.shape in ((), (constant.size,))


def _feeding(layer: Node) -> list[Node]:
    """List the layer, and the nodes back to earlier ones if those serve nothing else."""
    nodes = [layer]
    for node in nodes:
        if node is layer or not _Layer.of(node):
            for source in map(Value.producer, _activations(node)):
                if source is None or source.graph is not layer.graph or not _keeps_rows(source):
                    return [layer]
                nodes += [source] * (source not in nodes)
    members = {*nodes, *(rotation[0] for rotation in map(_rotation, nodes) if rotation)}
    for value in (node.outputs[0] for node in nodes[1:]):
        if sum(use.node in members for use in value.uses()) < use_count(value):
            return [layer]
    rows = {(dims(node.outputs[0]) or ())[:-1] for node in nodes if _Layer.of(node)}
    return nodes if len(rows) == 1 and None not in rows.pop() else [layer]


def _activations(node: Node) -> list[Value]:
    if _Layer.of(node):
        return [operand(node)]
    if rotation := _rotation(node):
        return [operand(rotation[0])]
    return [x for x in node.inputs if x and not Const.of(x)]


def _keeps_rows(node: Node) -> bool:
    """Tell whether it treats each row alike and apart from the others."""
    if _Layer.of(node) or _rotation(node):
        return True
    constants = list(filter(None, map(Const.of, node.inputs)))
    is_by_channel = all(map(_is_by_channel, constants))
    is_by_axis = operator(node) in QUANTIZERS and not QuantParams.of(node).per_tensor
    is_alike = operator(node) in POST_OPS and is_by_channel and not is_by_axis
    return is_alike and bool(_activations(node))


def _rotation(reshape: Node) -> tuple[Node, Const] | None:
    """Give the first Reshape and the matrix, if this one ends a mixing of blocks of channels."""
    mix = producer(operand(reshape), "MatMul") if operator(reshape) == "Reshape" else None
    split = producer(operand(mix), "Reshape") if mix else None
    if not (mix and split and (matrix := Const.of(operand(mix, 1))) and len(matrix.shape) == 2):
        return None
    channels, shape = static_size(x := operand(split), -1), dims(x) or (None,)
    is_in_blocks = channels and channels % matrix.shape[0] == 0 and len(set(matrix.shape)) == 1
    is_restored = None not in shape and dims(reshape.outputs[0]) == shape
    return (split, matrix) if is_in_blocks and is_restored else None


def _as_convolutions(inner: Container[Node], b: Builder) -> Value:
    leading = list[Value]()

    @cache
    def image(value: Value) -> Value:
        """Build the value as [1, channels, rows]."""
        if constant := Const.of(value):
            return b.constant(constant.array[:, None]) if constant.size > 1 else value
        node = value.producer()
        assert node is not None
        if rotation := _rotation(node):
            x, matrix = operand(rotation[0]), rotation[1]
            groups = (static_size(x, -1) or 0) // matrix.shape[0]
            return b.Conv(image(x), np.tile(matrix.array.T, (groups, 1))[..., None], group=groups)
        if layer := _Layer.of(node):
            x = image(layer.x.value) if layer.x.node in inner else first(layer)
            filters = b.like(
                layer.weight.node, layer.filters, *layer.weight.node.inputs[1:], axis=0
            )
            y = b.Conv(x, filters)
            return b.Add(y, image(layer.bias.value)) if layer.bias else y
        inputs = [x and image(x) for x in node.inputs]
        if misapplies(node.op_type, inputs):
            inputs = [x if stored(x) else b.Max(-np.inf, x) for x in inputs if x]
        return b.like(node, *inputs)

    def first(layer: _Layer) -> Value:
        """No Conv takes a length of 0, so where there are no rows it gets an empty batch."""
        # OpenVINO keeps to codes only if nothing else reads them, and they move once dequantized.
        real = quantized.source if (quantized := Quantized.of(layer.x.codes)) else layer.x.codes
        leading.append(b.Slice(b.Shape(real), [0], [-1]))
        count, depth = b.ReduceProd(leading[-1]), layer.filters.shape[1]
        shape = b.Concat(b.Min(count, [1]), b.Max(count, [1]), [depth], axis=0)
        return b.Transpose(b.Reshape(layer.x.value, shape, allowzero=1), perm=_SWAP)

    rows = b.Transpose(image(result := b.root.outputs[0]), perm=_SWAP)
    shape = b.Concat(leading[0], [static_size(result, -1) or -1], axis=0)
    return b.Reshape(rows, shape, allowzero=1)
