"""ConvTranspose has no integer kernel, but it is a Conv with filters for each phase of a stride."""

from math import prod

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import attribute, input_at, operand
from qpasses.graph.sizes import static_dims
from qpasses.graph.slices import TO_THE_END
from qpasses.rewrite import ROUNDING, Array, Builder, Const, Dequantized, require, rule
from qpasses_rules.targets.onnxruntime.analysis.node_units import EIGHT_BIT
from qpasses_rules.targets.onnxruntime.node_units.operands import any_layer

_LEAST_DEPTH, _MOST_WORK = 16, 2


def subpixel_work(node: Node) -> float | None:
    """Give the products of the Conv that a ConvTranspose equals, over its own.

    None if there is no such Conv, or it would be no quicker.
    """
    if (shape := static_dims(operand(node, 1))) is None or shape[0] < _LEAST_DEPTH:
        return None
    is_plain = attribute(node, "group") == 1 and {*attribute(node, "dilations", [1])} == {1}
    if not is_plain or attribute(node, "output_shape") or attribute(node, "auto_pad") != "NOTSET":
        return None
    kernel, taps = shape[2:], _taps(node)
    work = prod(taps) * prod(_strides(node, len(kernel))) / prod(kernel)
    return work if work <= _MOST_WORK and min(_margins(node, kernel, taps)[1]) >= 0 else None


@rule(any_layer("ConvTranspose"), numerics=ROUNDING)
def transposed_conv_by_phases(b: Builder, x: Dequantized, w: Dequantized) -> Value:
    """Write a quantized ConvTranspose as a Conv, and interleave its channels into positions."""
    require(subpixel_work(b.root), "no quicker Conv computes the same")
    weight, zero = Const.of(w.codes), w.params.constant_zero_point
    is_narrow = {x.codes.dtype, w.codes.dtype} <= {*EIGHT_BIT} and x.value.dtype == DataType.FLOAT
    is_by_filter = w.params.per_tensor or (w.params.axis == 1 and not w.params.block_size)
    has_one_zero = zero is not None and np.ptp(zero) == 0
    require(
        weight and has_one_zero and is_narrow and is_by_filter,
        "no integer kernel takes these operands",
    )
    assert weight and zero is not None
    taps = _taps(b.root)
    axes, channels = len(taps), weight.shape[1]
    strides = _strides(b.root, axes)
    filters = _by_phase(weight.array, taps, strides, int(zero.flat[0]))
    bias, overlaps = input_at(b.root, 2), [count - 1 for count in taps]
    y = b.Conv(
        x,
        _for_each_phase(b, w, prod(strides), b.constant(filters)),
        bias and _bias_for_each_phase(b, bias, prod(strides)),
        kernel_shape=taps,
        pads=overlaps * 2,
    )
    # With the channels last, as onnxruntime's integer kernel leaves them, whole rows move.
    last = b.Transpose(y, perm=[0, *range(2, axes + 2), 1])
    apart = b.Reshape(last, [0] * (axes + 1) + [*strides, channels])
    paired = [at for axis in range(1, axes + 1) for at in (axis, axis + axes)]
    sizes = b.Mul(b.Add(b.Slice(b.Shape(x.codes), [2], [axes + 2]), overlaps), strides)
    woven = b.Transpose(apart, perm=[0, *paired, 2 * axes + 1])
    y = b.Reshape(woven, b.Concat([0], sizes, [channels], axis=0))
    starts, ends = _margins(b.root, weight.shape[2:], taps)
    if any(starts + ends):
        y = b.Slice(y, starts, [-end or TO_THE_END for end in ends], list(range(1, axes + 1)))
    return b.Transpose(y, perm=[0, axes + 1, *range(1, axes + 1)])


def _strides(node: Node, axes: int) -> list[int]:
    return list(attribute(node, "strides", [1] * axes))


def _taps(node: Node) -> list[int]:
    kernel = (static_dims(operand(node, 1)) or ())[2:]
    return [
        -(-size // step) for size, step in zip(kernel, _strides(node, len(kernel)), strict=True)
    ]


def _margins(node: Node, kernel: tuple[int, ...], taps: list[int]) -> tuple[list[int], list[int]]:
    """Give what the Conv computes too much, before and after, along each axis."""
    axes = len(kernel)
    pads = attribute(node, "pads", [0] * 2 * axes)
    extra = attribute(node, "output_padding", [0] * axes)
    ends = np.multiply(taps, _strides(node, axes)) - kernel + pads[axes:] - extra
    return list(pads[:axes]), ends.tolist()


def _by_phase(weight: Array, taps: list[int], strides: list[int], zero: int) -> Array:
    """Lay the weight out as filters by phase and channel, with their taps reversed."""
    depth, channels, *kernel = weight.shape
    axes, missing = len(kernel), np.multiply(taps, strides) - kernel
    padded = np.pad(weight, [(0, 0), (0, 0), *((0, n) for n in missing)], constant_values=zero)
    split = padded.reshape(depth, channels, *np.stack([taps, strides], 1).ravel())
    of_taps, of_phases = range(2, 2 + 2 * axes, 2), range(3, 2 + 2 * axes, 2)
    return (
        np.flip(split, tuple(of_taps))
        .transpose(*of_phases, 1, 0, *of_taps)
        .reshape(-1, depth, *taps)
    )


def _for_each_phase(b: Builder, real: Dequantized, phases: int, codes: Value) -> Value:
    parameters = [real.params.scale, real.params.zero_point]
    if real.params.per_tensor:
        return b.DequantizeLinear(codes, *parameters)
    return b.DequantizeLinear(codes, *(v and _tiled(b, v, phases) for v in parameters), axis=0)


def _bias_for_each_phase(b: Builder, bias: Value, phases: int) -> Value:
    if (real := Dequantized.of(bias)) is None or real.params.block_size:
        return _tiled(b, bias, phases)
    return _for_each_phase(b, real, phases, _tiled(b, real.codes, phases))


def _tiled(b: Builder, vector: Value, times: int) -> Value:
    """Folding would leave a Tile that makes the file grow, and a kernel wants constants."""
    constant = Const.of(vector)
    return b.constant(np.tile(constant.array, times)) if constant else b.Tile(vector, [times])
