"""Convolutions, pools, reductions and matrix products, under dynamic sizes too."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from qpasses.graph.constants import Const
from qpasses.graph.contents import contents
from qpasses.graph.inference.arithmetic import fits
from qpasses.graph.inference.facts import infers
from qpasses.graph.inference.shapes import requested_shape
from qpasses.graph.inference.symbols import Symbols
from qpasses.graph.layout import REDUCTIONS
from qpasses.graph.operators import attribute, integers, named_input, operand
from qpasses.graph.sizes import Dim, Dims, dims, product
from qpasses.ops import Fact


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


@infers("Einsum")
def einsum(node: ir.Node, symbols: Symbols) -> Fact:
    """ONNX's inference takes a letter's first size, though that may be a 1 which broadcasts."""
    dtype, equation = operand(node).dtype, attribute(node, "equation").replace(" ", "")
    terms, arrow, result = equation.replace("...", ".").partition("->")
    sizes: dict[str, Dims] = {".": ()}
    for term, value in zip(terms.split(","), node.inputs, strict=True):
        if (shape := dims(value)) is None:
            return Fact(dtype)
        ellipsis = len(shape) - len(term) + 1
        for letter in term:
            count = ellipsis if letter == "." else 1
            sizes[letter] = symbols.broadcast(sizes.get(letter, ()), shape[:count])
            shape = shape[count:]
    if not arrow:
        result = "".join(
            sorted(label for label in sizes if label == "." or terms.count(label) == 1)
        )
    if not set(result) <= sizes.keys():
        return Fact(dtype)
    return Fact(dtype, [size for letter in result for size in sizes[letter]])


@infers("Conv", "ConvInteger", "QLinearConv")
def conv(node: ir.Node, symbols: Symbols) -> Fact:
    quantized = node.op_type == "QLinearConv"
    x, weight = operand(node), dims(operand(node, 3 if quantized else 1))
    typed = operand(node, 7) if quantized else x
    dtype = ir.DataType.INT32 if node.op_type == "ConvInteger" else typed.dtype
    if weight is None:
        return Fact(dtype)
    if (before := dims(x)) is None:
        return Fact(dtype, [None, weight[0], *[None] * (len(weight) - 2)])
    return Fact(
        dtype, [before[0], weight[0], *windowed_dims(node, before[2:], weight[2:], symbols)]
    )


@infers("AveragePool", "LpPool", "MaxPool")
def pool(node: ir.Node, symbols: Symbols) -> list[Fact]:
    x, kernel = operand(node), attribute(node, "kernel_shape")
    after = None
    if before := dims(x):
        after = [*before[:2], *windowed_dims(node, before[2:], kernel, symbols)]
    return [Fact(x.dtype, after), Fact(ir.DataType.INT64, after)]


def windowed_dims(
    node: ir.Node, sizes: Dims, kernel: Sequence[Dim], symbols: Symbols
) -> list[Dim | None]:
    """How many places the window takes along each spatial axis."""
    count, padding = len(kernel), attribute(node, "auto_pad", "NOTSET")
    strides = attribute(node, "strides") or [1] * count
    dilations = attribute(node, "dilations") or [1] * count
    pads = (padding == "NOTSET" and attribute(node, "pads")) or [0] * 2 * count
    is_same = padding.startswith("SAME")
    found: list[Dim | None] = []
    for axis, (size, stride, dilation) in enumerate(zip(sizes, strides, dilations, strict=True)):
        slack = size + pads[axis] + pads[axis + count] - dilation * (kernel[axis] - 1) - 1
        if stride < 1 or (is_same and (dilation > 1 or attribute(node, "ceil_mode"))):
            found.append(None)
        elif is_same:
            found.append(symbols.floor_quotient(size + (stride - 1), stride))
        elif node.op_type.endswith("Pool") and stride > 1:
            found.append(_pooled(node, slack, stride, size + pads[axis], symbols))
        else:
            found.append(symbols.floor_quotient(slack, stride) + 1)
    return found


def _pooled(node: ir.Node, slack: Dim, stride: int, reach: Dim, symbols: Symbols) -> Dim | None:
    """Runtimes differ on a window wider than the input, and on one that starts in the padding."""
    rounds_up = attribute(node, "ceil_mode", 0)
    if not isinstance(slack, int) or not isinstance(reach, int):
        return symbols.opaque("pool", slack, stride, reach, rounds_up)
    steps = -(-slack // stride) if rounds_up else slack // stride
    return steps + 1 if slack >= 0 and steps * stride < reach else None


@infers("ConvTranspose")
def conv_transpose(node: ir.Node, symbols: Symbols) -> Fact:
    x = operand(node)
    before, weight = dims(x), dims(operand(node, 1))
    if before is None or weight is None:
        return Fact(x.dtype)
    count = len(weight) - 2
    after: list[Dim | None] = [before[0], weight[1] * attribute(node, "group")]
    if attribute(node, "auto_pad") != "NOTSET" or "output_shape" in node.attributes:
        return Fact(x.dtype, after + [None] * count)
    strides = attribute(node, "strides") or [1] * count
    dilations = attribute(node, "dilations") or [1] * count
    pads = attribute(node, "pads") or [0] * 2 * count
    extra = attribute(node, "output_padding") or [0] * count
    for axis in range(count):
        window = dilations[axis] * (weight[axis + 2] - 1) + 1
        spread = strides[axis] * (before[axis + 2] - 1) + window + extra[axis]
        after.append(spread - pads[axis] - pads[axis + count])
    return Fact(x.dtype, after)


@infers(*REDUCTIONS)
def reduce(node: ir.Node, symbols: Symbols) -> Fact:
    x, axes, keeps = operand(node), integers(node, "axes"), attribute(node, "keepdims")
    before = dims(x)
    if axes is not None and not axes and (noop := attribute(node, "noop_with_empty_axes")):
        return Fact(x.dtype, before if noop == 1 else None)  # Runtimes disagree on other values.
    if before is None and axes is not None and not axes and not keeps:
        return Fact(x.dtype, ())
    if before is None or axes is None:
        return Fact(x.dtype, [None] * len(before) if before and keeps else None)
    every = range(len(before))
    reduced = {every[axis] for axis in axes} or set(every)
    after = [
        1 if axis in reduced else before[axis] for axis in every if keeps or axis not in reduced
    ]
    if node.op_type == "ReduceProd" and len(before) == 1 and (elements := contents(x)) and x.dtype:
        total = product(elements)
        return Fact(x.dtype, after, (total,) if fits(total, x.dtype) else None)
    return Fact(x.dtype, after)


@infers("Resize", "Upsample")
def resize(node: ir.Node, symbols: Symbols) -> Fact:
    x = operand(node)
    if (before := dims(x)) is None:
        return Fact(x.dtype)
    axes = attribute(node, "axes") or range(len(before))
    sizes, scales = named_input(node, "sizes"), Const.of(named_input(node, "scales"))
    asked = requested_shape(sizes)
    factors = scales.array if scales else np.array(attribute(node, "scales", ()), np.float32)
    after: list[Dim | None] = list(before)
    for position, axis in enumerate(axes):
        after[axis] = None
        if asked and attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch":
            after[axis] = asked[position]
        elif factors.size and sizes is None:
            after[axis] = _scaled(before[axis], factors.flat[position], node, symbols)
    return Fact(x.dtype, after)


def _scaled(size: Dim, factor: np.float32, node: ir.Node, symbols: Symbols) -> Dim | None:
    """Runtimes multiply in float32 or in float64, so only a size that both agree on is known."""
    if attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize":
        return None
    if isinstance(size, int):
        return int(size * factor) if int(size * factor) == int(size * float(factor)) else None
    return size if factor == 1 else symbols.opaque("scaled", size, float(factor))
