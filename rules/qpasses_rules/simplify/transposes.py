"""Transposes that move nothing, and chains of them."""

from onnx_ir import Node, Value

from qpasses.graph.layout import permutation
from qpasses.graph.sizes import dims
from qpasses.rewrite import EXACT, Builder, known, require, rule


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
