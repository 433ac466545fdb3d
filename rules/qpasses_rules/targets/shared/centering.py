"""For runtimes whose normalization loses digits to a large mean."""

from onnx_ir import Node, Value

from qpasses.graph.operators import operand, producer
from qpasses.graph.sizes import rank
from qpasses.rewrite import ROUNDING, Builder, any_of, known, lowering, require
from qpasses_rules.targets.shared.conditions import objects_to


def _is_off_center(norm: Node) -> bool:
    difference = producer(operand(norm), "Sub")
    return not (difference and producer(operand(difference, 1), "ReduceMean"))


no_large_mean = objects_to(
    "InstanceNormalization", _is_off_center, "loses the variance to a large mean"
)


@lowering(any_of("InstanceNormalization"), numerics=ROUNDING)
def center_before_normalizing(b: Builder, x: Value) -> Value:
    """Take the mean away before an InstanceNormalization.

    OpenCV and WebGPU take the squared mean from the mean square, which cancels if it is large.
    tract adds up a long signal in float32, one element after another.
    """
    require(_is_off_center(b.root), "a mean is taken away already")
    mean = b.ReduceMean(x, axes=[*range(2, known(rank(x), "the rank is unknown"))])
    return b.like_root(b.Sub(x, mean), *b.root.inputs[1:])
