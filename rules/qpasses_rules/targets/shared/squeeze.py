"""A Squeeze without axes, whose rank a runtime cannot tell as it loads the model."""

from onnx_ir import Node, Value

from qpasses.graph.inference.symbols import at_least
from qpasses.graph.operators import integers
from qpasses.graph.sizes import dims
from qpasses.rewrite import EXACT, Builder, any_of, known, lowering, require


def omits_axes(squeeze: Node) -> bool:
    return integers(squeeze, "axes") == []


@lowering(any_of("Squeeze"), numerics=EXACT)
def state_squeeze_axes(b: Builder, x: Value) -> Value:
    """Name the axes of size 1 that a Squeeze without axes removes."""
    require(omits_axes(b.root), "the axes are given")
    shape = known(dims(x), "the rank is unknown")
    is_settled = all(isinstance(size, int) or at_least(size, 2) for size in shape)
    require(is_settled, "a free size would go whenever it is 1; pin it with --input-shape")
    axes = [axis for axis, size in enumerate(shape) if size == 1]
    return b.Squeeze(x, axes=axes) if axes else x
