"""Changes of layout that elementwise operators, or their operands, can absorb."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
from onnx_ir import Node, Value

from qpasses.graph.elementwise import BROADCASTING, UNARY
from qpasses.graph.layout import RESHAPING, Reshaped, permutation
from qpasses.graph.operators import operand, operator, producer
from qpasses.graph.sizes import dims, static_dims
from qpasses.graph.structure import is_read_once
from qpasses.rewrite import EXACT, Builder, Const, Editor, any_of, graph_pass, known, require, rule
from qpasses_rules.common.shapes import keeps_shape
from qpasses_rules.simplify.growth import is_cheap_to_replace

_ELEMENTWISE = frozenset({*UNARY, *BROADCASTING, "Cast", "Clip"})
_MAX_DEPTH = 8


@dataclass(frozen=True)
class Elementwise:
    """A value that is computed element by element, for one reader."""

    value: Value
    node: Node

    @classmethod
    def of(cls, value: Value) -> Self | None:
        node = value.producer()
        if node is None or node.op_type not in _ELEMENTWISE or node.domain:
            return None
        return cls(value, node) if is_read_once(value) and dims(value) is not None else None


def _recomputed(
    b: Builder, value: Value, absorb: Callable[[Value], Value | None], depth: int = 0
) -> Value | None:
    """Give the same arithmetic on operands that `absorb` supplies, if it supplies them all."""
    if (absorbed := absorb(value)) is not None:
        return absorbed
    if depth == _MAX_DEPTH or (step := Elementwise.of(value)) is None:
        return None
    operands = list(step.node.inputs)
    for position, old in enumerate(operands[:1] if step.node.op_type == "Clip" else operands):
        if old is not None and dims(old) != ():
            operands[position] = _recomputed(b, old, absorb, depth + 1)
            if operands[position] is None:
                return None
    return b.like(step.node, *operands)


@rule(lambda op, x: op.Transpose(x), numerics=EXACT)
def cancel_transposes_across_arithmetic(b: Builder, x: Elementwise) -> Value:
    """Cancel a Transpose against its inverse on the far side of elementwise operators.

    Constant operands are transposed here and now.
    """
    perm = permutation(b.root) or []

    def absorb(value: Value) -> Value | None:
        if (constant := Const.of(value)) and is_cheap_to_replace(constant):
            return b.constant(np.array(constant.array, ndmin=len(perm)).transpose(perm))
        inverse = producer(value, "Transpose")
        cancels = inverse and permutation(inverse) == np.argsort(perm).tolist()
        return operand(inverse) if inverse and cancels else None

    return known(_recomputed(b, x.value, absorb), "some operand would need a Transpose")


@rule(any_of(*RESHAPING), numerics=EXACT)
def reshape_operands_instead(b: Builder, x: Elementwise) -> Value:
    """Reshape the constants that elementwise operators start from, instead of their result.

    An operand that was itself reshaped from the wanted shape is read as it was.
    """
    before, after = dims(x.value), dims(b.root.outputs[0])
    require(before and after is not None, "the result is a scalar or of unknown shape")

    def absorb(value: Value) -> Value | None:
        if dims(value) != before:
            return None
        shape = static_dims(b.root.outputs[0])
        if (constant := Const.of(value)) and is_cheap_to_replace(constant) and shape is not None:
            return b.constant(constant.array.reshape(shape))
        reshaped = Reshaped.of(value)
        return reshaped.source if reshaped and dims(reshaped.source) == after else None

    result = _recomputed(b, x.value, absorb)
    fitting = result if result is not None and dims(result) == after else None
    return known(fitting, "some operand would need a Reshape")


@graph_pass(numerics=EXACT)
def drop_implied_expand(editor: Editor) -> None:
    """Remove an Expand ahead of an operator that would broadcast to the same shape anyway."""
    for expand in [node for node in editor.nodes() if operator(node) == "Expand"]:
        for reader in expand.successors():
            if reader.graph is not None and operator(reader) in BROADCASTING:
                editor.rewrite(reader, partial(_unexpanded, expand))


def _unexpanded(expand: Node, b: Builder) -> Value:
    inputs = (operand(expand) if value in expand.outputs else value for value in b.root.inputs)
    result = b.like_root(*inputs)
    require(keeps_shape(b, result), "the Expand may shape the result")
    return result
