"""Transposes that cancel, and changes of layout that the operands before them can absorb."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from onnx_ir import Node, Value

from qpasses.graph.contents import contents
from qpasses.graph.elementwise import BROADCASTING, UNARY
from qpasses.graph.layout import RESHAPING, Reshaped, permutation
from qpasses.graph.operators import operand, producer
from qpasses.graph.sizes import Dims, dims, product, static_dims
from qpasses.graph.structure import is_read_once
from qpasses.rewrite import EXACT, ROUNDING, Builder, Const, any_of, known, require, rule
from qpasses_rules.simplify.growth import is_cheap_to_replace

_ELEMENTWISE = frozenset({*UNARY, *BROADCASTING, "Cast", "Clip"})
_MAX_DEPTH = 8


@rule(lambda op, x: op.Transpose(x), numerics=EXACT)
def drop_transpose(b: Builder, x: Value) -> Value:
    """Remove a Transpose that moves no axis, or only axes of size 1 onto each other."""
    perm, shape = known(permutation(b.root), "the rank is unknown"), dims(x)
    moved = [axis for place, axis in enumerate(perm) if axis != place]
    require(all(shape and shape[axis] == 1 for axis in moved), "it moves data")
    return x


@rule(lambda op, x: op.Transpose(op.Transpose(x, _outputs=["first"])), numerics=EXACT)
def merge_transposes(b: Builder, x: Value, first: Node) -> Value:
    """Transpose once, or not at all, where two nodes did."""
    inner, outer = (known(permutation(node), "the rank is unknown") for node in (first, b.root))
    perm = [inner[axis] for axis in outer]
    return x if perm == sorted(perm) else b.Transpose(x, perm=perm)


@rule(
    lambda op, x, folded, unfolded: op.Reshape(
        op.Transpose(op.Reshape(x, folded, _outputs=["fold"]), _outputs=["transpose"]), unfolded
    ),
    numerics=EXACT,
)
def transpose_without_folding(b: Builder, x: Value, fold: Node, transpose: Node) -> Value:
    """Transpose the last axes in place, instead of folding the first ones into one and back."""
    perm, shape = permutation(transpose) or [], dims(x) or ()
    count = len(shape) - len(perm) + 1
    require(perm[:1] == [0] and count > 1, "the folded axis moves, or there is none")
    whole = [*range(count), *(axis + count - 1 for axis in perm[1:])]
    folds = _asks_for(fold, (product(shape[:count]), *shape[count:]))
    unfolds = _asks_for(b.root, tuple(shape[axis] for axis in whole))
    require(folds and unfolds, "the Reshapes do more than fold and unfold")
    return b.Transpose(x, perm=whole)


@rule(
    lambda op, x, weight, folded, unfolded: op.Reshape(
        op.MatMul(op.Reshape(x, folded, _outputs=["fold"]), weight), unfolded
    ),
    numerics=ROUNDING,
)
def matmul_without_folding(b: Builder, x: Value, weight: Const, fold: Node) -> Value:
    """Multiply a batch by a matrix as it is, instead of folding it into rows and back."""
    require(is_read_once(operand(b.root)), "the product has other readers")
    *leading, depth = dims(x) or (0,)
    folds = len(weight.shape) == 2 and _asks_for(fold, (product(leading), depth))
    unfolds = _asks_for(b.root, (*leading, *weight.shape[1:]))
    require(folds and unfolds, "the Reshapes do more than fold and unfold")
    return b.MatMul(x, weight)


def _asks_for(reshape: Node, shape: Dims) -> bool:
    asked = contents(reshape.inputs[1]) or ()
    spelled = len(asked) == len(shape) and all(
        size != 0 and size in (wanted, -1) for size, wanted in zip(asked, shape, strict=True)
    )
    return spelled or dims(reshape.outputs[0]) == shape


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
    """The same arithmetic on operands that `absorb` supplies, if it supplies them all."""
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
            padded = constant.array.reshape(
                (1,) * (len(perm) - len(constant.shape)) + constant.shape
            )
            return b.constant(padded.transpose(perm))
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
