"""Describe an operator in Einsum's notation: the axes that share a label go together."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple, TypeAlias

from onnx_ir import Node

from qpasses.graph.elementwise import BROADCASTING, UNARY
from qpasses.graph.layout import REDUCTIONS, permutation
from qpasses.graph.operators import attribute, definition, integers, operand, weight_position
from qpasses.graph.quantization import QuantParams
from qpasses.graph.sizes import dims, rank
from qpasses.graph.slices import windows
from qpasses.ops import MICROSOFT, Trait

Labels: TypeAlias = Sequence[Hashable]

_ELEMENTWISE = frozenset({
    *UNARY, *BROADCASTING, "BiasGelu", "Cast", "Clip", "DynamicQuantizeLinear", "FastGelu",
    "Identity", "IsNaN", "PRelu", "QLinearAdd", "QLinearMul", "QLinearSigmoid", "QuickGelu",
})  # fmt: skip
_NORMALIZATIONS = frozenset({
    "LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization",
    "SkipLayerNormalization", "SkipSimplifiedLayerNormalization",
})  # fmt: skip
_SINGLE_AXIS_SOFTMAX = 13
_SUMMED = "summed"


class Subscripts(NamedTuple):
    inputs: dict[int, Labels]
    """By position. An input that is left out is a setting, such as `axes`."""
    output: Labels
    mixed: Collection[Hashable] = ()
    """The labels along which positions meet or move, besides those that the output lacks."""


def subscripts(node: Node) -> Subscripts | None:
    """Label the axes of a node's inputs and results; None if the operator is not understood."""
    ranks = {at: rank(value) for at, value in enumerate(node.inputs) if value}
    count, name = rank(node.outputs[0]), node.op_type
    if count is None or None in ranks.values() or node.domain not in ("", MICROSOFT):
        return None
    inputs: dict[int, Labels] = {at: range(-(own or 0), 0) for at, own in ranks.items()}
    output, data = range(-count, 0), list(range(-(ranks.get(0) or 0), 0))
    if name in _ELEMENTWISE:
        return Subscripts(inputs, output)
    if name == "Einsum":
        return _einsum(attribute(node, "equation"))
    if definition(node).has(Trait.MATMUL) and "Attention" not in name:
        return _product(node, inputs, output)
    if name in ("QuantizeLinear", "DequantizeLinear"):
        return Subscripts({0: data}, output) if QuantParams.of(node).per_tensor else None
    if name == "RotaryEmbedding" and node.domain and (count, ranks[1]) == (4, 2):
        return Subscripts({0: data, 1: [data[0], data[2]]}, output, [-1])
    if name == "Expand":
        return Subscripts({0: data}, output)
    if name == "Transpose" and (order := permutation(node)):
        return Subscripts({0: data}, [data[axis] for axis in order])
    if name == "Slice" and (taken := windows(node)) is not None:
        return Subscripts({0: data}, output, [data[window.axis] for window in taken])
    axes = [attribute(node, "axis")] if name == "ArgMax" else integers(node, "axes")
    if name in ("ArgMax", *REDUCTIONS) and axes:
        mixed = [data[axis] for axis in axes]
        left = [label for label in data if label not in mixed or attribute(node, "keepdims")]
        return Subscripts({0: data}, left, mixed)
    if not data:
        return None
    axis = data[attribute(node, "axis", -1)]
    if name in _NORMALIZATIONS or (
        name == "Softmax" and (node.version or 0) < _SINGLE_AXIS_SOFTMAX
    ):
        return Subscripts(inputs, output, range(axis, 0))
    if name in ("Concat", "Softmax", "Split"):
        return Subscripts(inputs if name == "Concat" else {0: data}, output, [axis])
    if name == "GatherElements":
        table, codes = (dims(operand(node, at)) or () for at in (0, 1))
        is_lookup = axis == -1 and table[:-1] == codes[:-1]
        return Subscripts({0: [*data[:-1], _SUMMED], 1: data}, output) if is_lookup else None
    if name == "Gather":
        at, indices = data.index(axis), [("index", label) for label in inputs[1]]
        return Subscripts({0: data, 1: indices}, [*data[:at], *indices, *data[at + 1 :]])
    return None


def _einsum(equation: str) -> Subscripts | None:
    terms, arrow, result = equation.replace(" ", "").partition("->")
    inputs: dict[int, Labels] = dict(enumerate(terms.split(",")))
    is_plain = arrow and "." not in terms and all(len({*x}) == len(x) for x in inputs.values())
    return Subscripts(inputs, result) if is_plain else None


def _product(node: Node, inputs: dict[int, Labels], output: Labels) -> Subscripts | None:
    """Scales and a bias broadcast against the result."""
    right = weight_position(node) or 1
    is_shuffled = attribute(node, "transBatchA") or attribute(node, "transBatchB")
    if is_shuffled or min(len(inputs[0]), len(inputs[right])) < 2:
        return None
    for at, flag, last in ((0, "transA", (-2, _SUMMED)), (right, "transB", (_SUMMED, -1))):
        inputs[at] = [*inputs[at][:-2], *(last[::-1] if attribute(node, flag) else last)]
    if attribute(node, "N") is not None:  # Blocks of weights, whose axes are not the product's.
        return Subscripts({0: inputs[0]}, output)
    return Subscripts(inputs, output)
