"""Transposes that move nothing, chains of them, and Reshapes that fold a batch around a node."""

from onnx_ir import Node, Value

from qpasses.graph.contents import contents
from qpasses.graph.layout import permutation
from qpasses.graph.operators import operand
from qpasses.graph.sizes import Dims, dims, product
from qpasses.graph.structure import is_read_once
from qpasses.rewrite import EXACT, ROUNDING, Builder, Const, known, require, rule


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
