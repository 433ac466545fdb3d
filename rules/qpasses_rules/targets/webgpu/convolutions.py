"""Convolutions that the provider computes wrongly, when it reads their channels in threes."""

from onnx_ir import Node, Value

from qpasses.graph.operators import attribute, operand
from qpasses.graph.sizes import static_dims
from qpasses.rewrite import ROUNDING, Builder, any_of, lowering

_VECTOR = 4


def reads_threes(conv: Node) -> bool:
    """Tell whether filters come in fours, and more than three channels only in threes."""
    match static_dims(operand(conv, 1)):
        case (filters, channels, *kernel) if attribute(conv, "group") == 1:
            is_matmul = {*kernel, *attribute(conv, "strides", ())} == {1}
            is_matmul &= not any(attribute(conv, "pads", ()))
            in_threes = channels > 3 and channels % 3 == 0 and channels % _VECTOR != 0
            return in_threes and filters % _VECTOR == 0 and not is_matmul
    return False


@lowering(any_of("Conv"), numerics=ROUNDING)
def pad_channels_to_fours(b: Builder, x: Value) -> Value:
    """Add channels of zeros to a Conv's input and weight, until they come in fours."""
    weight = operand(b.root, 1)
    shape = static_dims(weight) or ()
    pads = [0] * (2 * len(shape))
    pads[len(shape) + 1] = -shape[1] % _VECTOR
    return b.like_root(b.Pad(x, pads=pads), b.Pad(weight, pads=pads), *b.root.inputs[2:])
