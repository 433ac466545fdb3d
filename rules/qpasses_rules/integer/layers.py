"""Layers between dequantizers as integer layers before one, whose scale is the product of theirs.

Once a quantizer follows that dequantizer, the rules in `rescaling` remove both.
"""

from dataclasses import replace
from math import prod

import numpy as np
from onnx_ir import DataType, Value

from qpasses.graph.operators import attribute
from qpasses.graph.sizes import Dim, dims
from qpasses.rewrite import (
    EXACT,
    ROUNDING,
    Array,
    Builder,
    Const,
    Dequantized,
    any_of,
    known,
    lowering,
    require,
    rule,
)
from qpasses_rules.integer.grids import Grid, centered, dequantize_sums

INT32 = DataType.INT32

_INT32_MAX = 2**31 - 1


@lowering(lambda op, x, w, bias: op.Conv(x, w, bias), numerics=ROUNDING)
def integer_conv(b: Builder, x: Dequantized, w: Dequantized, bias: Value | None) -> Value:
    """Convolve the codes with ConvInteger, and dequantize the sums.

    The scales factor out of each sum, since the input has one and the weight one per output
    channel. ConvInteger pads with the zero point, which is the real 0 that Conv pads with.
    """
    data, weights = _operand_grids(x, w)
    shape = known(_static(w.codes), "the shape of the weight is unknown")
    require(weights.varies_only_along(-len(shape)), "the weight is not quantized per output")
    room = _headroom(data, weights, prod(shape[1:]))
    sums = _convolve(b, *_bytes(b, x.codes, data), *_bytes(b, w.codes, weights), shape)
    scale = data.scale * weights.scale.reshape(-1)
    per_channel = [-1] + [1] * (len(shape) - 2)
    if (offsets := _integer_bias(bias, scale, room)) is not None:
        return dequantize_sums(b, b.Add(sums, offsets.reshape(per_channel)), scale)
    real = dequantize_sums(b, sums, scale)
    return real if bias is None else b.Add(real, _reshaped_bias(b, bias, per_channel))


@lowering(lambda op, x, w: op.MatMul(x, w), numerics=ROUNDING)
def integer_matmul(b: Builder, x: Dequantized, w: Dequantized) -> Value:
    """Multiply the codes with MatMulInteger, and dequantize the sums.

    The scales factor out of each sum, since the left operand has one and the right one per
    column.
    """
    sums, scale, _ = _multiply(b, x, w, transposed=(False, False))
    return dequantize_sums(b, sums, scale, axis=-1)


@lowering(lambda op, x, w, bias: op.Gemm(x, w, bias), numerics=ROUNDING)
def integer_gemm(b: Builder, x: Dequantized, w: Dequantized, bias: Value | None) -> Value:
    """Multiply the codes of a Gemm with MatMulInteger, and dequantize the sums.

    An int32 bias that has the scale of the sums is added to them. Any other, and `alpha` and
    `beta`, are left for the requantization to absorb.
    """
    alpha, beta = attribute(b.root, "alpha"), attribute(b.root, "beta")
    transposed = attribute(b.root, "transA"), attribute(b.root, "transB")
    sums, scale, room = _multiply(b, x, w, transposed)
    if alpha == beta and (offsets := _integer_bias(bias, scale, room)) is not None:
        sums, bias = b.Add(sums, offsets), None
    real = _times(b, dequantize_sums(b, sums, scale, axis=-1), alpha)
    return real if bias is None or beta == 0 else b.Add(real, _times(b, bias, beta))


@lowering(lambda op, x, y: op.Mul(x, y), numerics=ROUNDING)
def integer_mul(b: Builder, x: Dequantized, y: Dequantized) -> Value:
    """Multiply two tensors of codes in int32, and dequantize the products."""
    left, right = Grid.under(x), Grid.under(y)
    require(left.scale.size == right.scale.size == 1, "an operand has more than one scale")
    _headroom(left, right, depth=1)
    products = b.Mul(centered(b, x.codes, left, INT32), centered(b, y.codes, right, INT32))
    return dequantize_sums(b, products, left.scale * right.scale)


@rule(any_of("Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"), numerics=EXACT)
def move_sums_before_dequantize(b: Builder, x: Dequantized) -> Value:
    """Rearrange the int32 sums of a last layer, and dequantize afterwards.

    From opset 21 onnxruntime's optimizer would put a QuantizeLinear to int32 after the operator,
    and then fail to load the model.
    """
    require(x.codes.dtype == INT32 and x.params.per_tensor, "they are not sums with one scale")
    return b.like(x.node, b.like_root(x.codes, *b.root.inputs[1:]), *x.node.inputs[1:])


def _multiply(
    b: Builder, x: Dequantized, w: Dequantized, transposed: tuple[bool, bool]
) -> tuple[Value, Array, int]:
    """The sums of a matrix product, their scale, and how much can be added to them."""
    data, weights = _operand_grids(x, w)
    shape = known(dims(w.codes), "the shape of the weight is unknown")
    depth_axis, column_axis = (-1, -2) if transposed[1] or len(shape) == 1 else (-2, -1)
    require(weights.varies_only_along(column_axis), "the weight is not quantized per output")
    require(
        len(shape) == 2 or not weights.zero_point.ndim,
        "a batch of weights has differing zero points",
    )
    room = _headroom(data, weights, shape[depth_axis])
    (left, left_zero), (right, right_zero) = _bytes(b, x.codes, data), _bytes(b, w.codes, weights)
    left, right = (
        b.Transpose(codes, perm=[1, 0]) if flip else codes
        for codes, flip in zip((left, right), transposed, strict=True)
    )
    sums = b.MatMulInteger(left, right, left_zero, right_zero)
    return sums, data.scale * weights.scale.reshape(-1), room


def _convolve(
    b: Builder, x: Value, x_zero: Array, w: Value, w_zero: Array, shape: tuple[int, ...]
) -> Value:
    """ConvInteger takes one zero point for the weight; differing ones are subtracted after."""
    if not w_zero.ndim:
        return b.ConvInteger(x, w, x_zero, w_zero, **b.root.attributes)
    groups = attribute(b.root, "group")
    ones = np.ones((groups, *shape[1:]), w_zero.dtype)
    windows = b.ConvInteger(x, ones, x_zero, **b.root.attributes)
    if 1 < groups < shape[0]:
        windows = b.Gather(windows, np.arange(groups).repeat(shape[0] // groups), axis=1)
    excess = b.Mul(windows, w_zero.astype(np.int32).reshape(-1, *[1] * (len(shape) - 2)))
    return b.Sub(b.ConvInteger(x, w, x_zero, **b.root.attributes), excess)


def _operand_grids(x: Dequantized, w: Dequantized) -> tuple[Grid, Grid]:
    data, weights = Grid.under(x), Grid.under(w)
    require(max(data.dtype.bitwidth, weights.dtype.bitwidth) <= 8, "the codes exceed 8 bits")
    require(data.per_tensor, "the input is not quantized per tensor")
    return data, weights


def _bytes(b: Builder, codes: Value, grid: Grid) -> tuple[Value, Array]:
    """Codes and zero point in one of the two types that the integer operators take."""
    dtype = DataType.INT8 if grid.dtype.is_signed() else DataType.UINT8
    zero_point = grid.zero_point.reshape(-1) if grid.zero_point.ndim else grid.zero_point
    return b.cast(codes, dtype), zero_point.astype(dtype.numpy())


def _headroom(left: Grid, right: Grid, depth: Dim) -> int:
    """What is left of int32 above the largest possible sum of `depth` products."""
    room = _INT32_MAX - left.reach * right.reach * (depth if isinstance(depth, int) else 1)
    require(room >= 0, "the sums could overflow int32")
    return room


def _integer_bias(bias: Value | None, scale: Array, room: int) -> Array | None:
    """The codes of a bias that can be added to the sums as they are."""
    if (real := Dequantized.of(bias)) is None or (codes := Const.of(real.codes)) is None:
        return None
    grid = Grid.under(real)
    fits = (
        grid.dtype == INT32
        and grid.varies_only_along(-1)
        and np.allclose(grid.scale, scale, rtol=2 * np.finfo(np.float32).eps, atol=0)
        and abs(codes.array.astype(np.int64)).max(initial=0) <= room
    )
    return codes.array if fits else None


def _reshaped_bias(b: Builder, bias: Value, shape: list[int]) -> Value:
    real = Dequantized.of(bias)
    if real is None or real.params.block_size:
        return b.Reshape(bias, shape)
    return b.dequantize(b.Reshape(real.codes, shape), replace(real.params, axis=0))


def _times(b: Builder, x: Value, factor: float) -> Value:
    return x if factor == 1 else b.Mul(x, factor)


def _static(value: Value) -> tuple[int, ...] | None:
    return value.shape.numpy() if value.shape is not None and value.shape.is_static() else None
