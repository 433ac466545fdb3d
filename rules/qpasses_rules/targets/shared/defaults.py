"""Defaults written out, for runtimes that get them wrong."""

from onnx_ir import Value

from qpasses.graph.operators import attribute, input_at, operand
from qpasses.graph.sizes import dims, rank
from qpasses.ops import MICROSOFT
from qpasses.rewrite import EXACT, Builder, any_of, known, lowering, require


@lowering(any_of("ConvInteger"), numerics=EXACT)
def state_conv_zero_points(b: Builder) -> Value:
    """Write out the absent zero points of a ConvInteger.

    OpenVINO refuses a blank input, and MIGraphX takes an absent uint8 zero point for 128.
    """
    return with_zero_points(b)


@lowering(any_of(f"{MICROSOFT}.RotaryEmbedding"), numerics=EXACT)
def state_rotary_layout(b: Builder, x: Value) -> Value:
    """Write out the `interleaved` that OpenVINO needs, and the `num_heads` that tract does.

    Without `num_heads` whole heads are rotated, so a head is twice as wide as the cosine table.
    """
    heads = attribute(b.root, "num_heads")
    require(not heads or "interleaved" not in b.root.attributes, "the layout is given")
    if not heads and rank(x) != 4:
        width, half = ((dims(value) or [None])[-1] for value in (x, operand(b.root, 2)))
        fixed = width // (2 * half) if isinstance(width, int) and isinstance(half, int) else None
        heads = known(fixed, "the size of a head is not fixed")
    interleaved = attribute(b.root, "interleaved", 0)
    return b.like_root(*b.root.inputs, interleaved=interleaved, num_heads=heads)


def with_zero_points(b: Builder) -> Value:
    operands = operand(b.root, 0), operand(b.root, 1)
    given = input_at(b.root, 2), input_at(b.root, 3)
    require(None in given, "both zero points are given")
    zero_points = [
        zero_point or b.constant(0, codes.dtype)
        for codes, zero_point in zip(operands, given, strict=True)
    ]
    return b.like_root(*operands, *zero_points)
