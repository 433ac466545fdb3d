"""Other spellings of the single operators that tract gets wrong."""

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import attribute, input_at, integers, operand
from qpasses.graph.quantization import QUANTIZE, code_type
from qpasses.rewrite import EXACT, Builder, any_of, known, lowering, require
from qpasses_rules.qdq.zero_points import default_zero_point

_FIRST_OPSET_WITH_PADS_AS_INPUT = 11


@lowering(any_of(*QUANTIZE), numerics=EXACT)
def state_code_type(b: Builder, x: Value) -> Value:
    """Give a QuantizeLinear its type by a zero point instead of `output_dtype`.

    tract ignores the attribute and writes uint8.
    """
    stated = code_type(b.root) if attribute(b.root, "output_dtype") else None
    dtype = known(stated, "there is no output_dtype")
    zero_point = input_at(b.root, 2) or default_zero_point(b.root, dtype)
    return b.like_root(x, operand(b.root, 1), zero_point, output_dtype=None)


def crops(pad: Node) -> bool:
    return min(integers(pad, "pads") or [0]) < 0


@lowering(any_of("Pad"), numerics=EXACT)
def crop_by_slice(b: Builder, x: Value) -> Value:
    """Write the negative amounts of a Pad as a Slice. tract crashes on them."""
    require(crops(b.root), "no amount is known to be negative")
    require(attribute(b.root, "mode") == "constant", "the padding is taken from the data")
    amounts = np.reshape(integers(b.root, "pads") or [], (2, -1))
    axes = known(integers(b.root, "axes"), "the axes are not constant") or range(amounts.shape[1])
    if (amounts > 0).any():
        kept = np.maximum(amounts, 0).ravel().tolist()
        fill, given_axes = input_at(b.root, 2), input_at(b.root, 3)
        if b.opset < _FIRST_OPSET_WITH_PADS_AS_INPUT:
            x = b.like_root(x, pads=kept)
        else:
            x = b.like_root(x, kept, fill, given_axes)
    starts = np.maximum(-amounts[0], 0).tolist()
    ends = [int(end) if end < 0 else DataType.INT64.max for end in amounts[1]]
    return b.Slice(x, starts=starts, ends=ends, axes=list(axes))


def has_unused_fill(pad: Node) -> bool:
    return attribute(pad, "mode") != "constant" and input_at(pad, 2) is not None


@lowering(any_of("Pad"), numerics=EXACT)
def drop_unused_fill(b: Builder, x: Value) -> Value:
    """Drop the fill value of a Pad that takes its padding from the data. tract would use it."""
    require(has_unused_fill(b.root), "there is no fill value that the mode ignores")
    return b.like_root(x, operand(b.root, 1), None, input_at(b.root, 3))
