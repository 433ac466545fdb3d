"""Convolutions, pools and matrix products, whose sizes ONNX gives up on when they are dynamic."""

from __future__ import annotations

import onnx_ir as ir

from qpasses.graph.operators import attribute, operand
from qpasses.graph.sizes import Dim, Dims, dims
from qpasses.inference.facts import Fact, infers
from qpasses.inference.symbols import Symbols


def matmul_dims(left: Dims | None, right: Dims | None, symbols: Symbols) -> Dims | None:
    if not left or not right:
        return None
    columns = right[-1:] if len(right) > 1 else ()
    return symbols.broadcast(left[:-2], right[:-2]) + left[-2:-1] + columns


@infers("MatMul", "MatMulInteger")
def matmul(node: ir.Node, symbols: Symbols) -> Fact:
    left, right = operand(node), operand(node, 1)
    dtype = ir.DataType.INT32 if node.op_type == "MatMulInteger" else left.dtype
    return Fact(dtype, matmul_dims(dims(left), dims(right), symbols))


@infers("Transpose")
def transpose(node: ir.Node, symbols: Symbols) -> Fact:
    x, perm = operand(node), attribute(node, "perm")
    if (before := dims(x)) is None:
        return Fact(x.dtype, perm and [None] * len(perm))
    return Fact(x.dtype, [before[axis] for axis in perm] if perm else before[::-1])


@infers("Conv", "ConvInteger")
def conv(node: ir.Node, symbols: Symbols) -> Fact | None:
    x, weight = operand(node), dims(operand(node, 1))
    dtype = ir.DataType.INT32 if node.op_type == "ConvInteger" else x.dtype
    if weight is None or attribute(node, "auto_pad") != "NOTSET":
        return None
    if (before := dims(x)) is None:
        return Fact(dtype, [None, weight[0], *[None] * (len(weight) - 2)])
    return Fact(
        dtype, [before[0], weight[0], *windowed_dims(node, before[2:], weight[2:], symbols)]
    )


def windowed_dims(node: ir.Node, image: Dims, kernel: Dims, symbols: Symbols) -> list[Dim]:
    """How many windows fit along each axis, under explicit padding."""
    count = len(kernel)
    strides = attribute(node, "strides", [1] * count)
    dilations = attribute(node, "dilations", [1] * count)
    pads = attribute(node, "pads", [0] * 2 * count)
    after = []
    for axis in range(count):
        window = dilations[axis] * (kernel[axis] - 1) + 1
        slack = image[axis] + pads[axis] + pads[axis + count] - window
        after.append(_floor_quotient(slack, strides[axis], symbols) + 1)
    return after


def _floor_quotient(size: Dim, divisor: int, symbols: Symbols) -> Dim:
    if divisor <= 1:
        return size
    return size // divisor if isinstance(size, int) else symbols.opaque("floor", size, divisor)
