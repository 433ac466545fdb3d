"""Keep integer layers off the kernels that saturate, so that every CPU gives the same bits."""

import numpy as np
from onnx_ir import DataType, Value

from qpasses.graph.operators import input_at, operand
from qpasses.graph.quantization import flipped
from qpasses.rewrite import EXACT, Builder, Const, any_of, lowering, require

INT8, UINT8, INT32 = DataType.INT8, DataType.UINT8, DataType.INT32


@lowering(any_of("MatMulInteger", "ConvInteger"), numerics=EXACT)
def match_operand_signedness(b: Builder, x: Value) -> Value:
    """Give the weight of an integer layer the 8-bit type of its input.

    Without VNNI, x86 kernels for mixed types add pairs of products in saturating int16. Moving
    codes and zero point by 128 together changes no difference between them.
    """
    w, x_zero, w_zero = operand(b.root, 1), input_at(b.root, 2), input_at(b.root, 3)
    require({x.dtype, w.dtype} == {INT8, UINT8}, "the operands do not mix int8 and uint8")
    return b.like_root(x, _flip(b, w), x_zero, _flip(b, w_zero or b.constant(0, w.dtype)))


def _flip(b: Builder, codes: Value) -> Value:
    if constant := Const.of(codes):
        return b.constant(flipped(constant.array))
    step, other = (128, UINT8) if codes.dtype == INT8 else (-128, INT8)
    return b.Cast(b.Add(b.Cast(codes, to=INT32), np.int32(step)), to=other)
