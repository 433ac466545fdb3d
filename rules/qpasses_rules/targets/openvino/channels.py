"""Arithmetic by channel beside a quantizer, which OpenVINO takes for part of the quantization.

It then carries the constants on through the next node, as if that kept the channels apart.
"""

import numpy as np
from onnx_ir import Node, Value

from qpasses.graph.operators import operand, producer
from qpasses.graph.quantization import DEQUANTIZE, QUANTIZE
from qpasses.graph.sizes import dims, rank, static_size
from qpasses.rewrite import EXACT, Builder, Const, any_of, known, lowering
from qpasses_rules.targets.shared.conditions import ARITHMETIC, has_free_size, readers, stored


def shifts_across_channels(shift: Node) -> bool:
    """Whether offsets, as many as channels but along another axis, follow a scaling by channel."""
    channels = static_size(shift.outputs[0], 1) if (rank(shift.outputs[0]) or 0) > 2 else 0
    offsets = (offset for offset in _constants(shift) if channels in (offset.size, None))
    is_across = any(_varying_axes(shift, offset) - {1} for offset in offsets)
    return is_across and _by_channel(shift, "Div", "Mul") is not None


def regroups_channels(reshape: Node) -> bool:
    """Whether a Reshape to rows other than those of a free batch follows arithmetic by channel."""
    before, after = dims(operand(reshape)), dims(reshape.outputs[0])
    if not before or not after or len(after) != 2 or before[0] == after[0]:
        return False
    return has_free_size(operand(reshape)) and _by_channel(reshape, *ARITHMETIC) is not None


@lowering(any_of("Add", "Reshape", "Sub"), numerics=EXACT)
def shield_channel_arithmetic(b: Builder) -> Value:
    """Read the result of arithmetic by channel through `Max(-inf, x)`, which is `x`.

    OpenVINO carries no constant through a Max, and the quantizers stay as they are.
    """
    x = known(_by_channel(b.root, *ARITHMETIC), "no arithmetic by channel lies beside a quantizer")
    return b.like_root(*(b.Max(-np.inf, x) if value is x else value for value in b.root.inputs))


def _by_channel(node: Node, *operators: str) -> Value | None:
    """The operand that one of these makes with a constant for each channel, by a quantizer."""
    for value in node.inputs:
        step = producer(value, *operators)
        if step and any(_varying_axes(step, constant) == {1} for constant in _constants(step)):
            codes = (producer(x, *DEQUANTIZE) for x in step.inputs if not stored(x))
            if any(codes) or readers(node, *QUANTIZE):
                return value
    return None


def _constants(step: Node) -> list[Const]:
    return [constant for constant in map(stored, step.inputs) if constant]


def _varying_axes(step: Node, constant: Const) -> set[int]:
    first = (rank(step.outputs[0]) or 0) - len(constant.shape)
    return {first + axis for axis, size in enumerate(constant.shape) if size > 1}
