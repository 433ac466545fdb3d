"""Which Q/DQ node units onnxruntime's optimizer turns into integer kernels on x86-64.

A node unit is a float operator with a DequantizeLinear on each operand and, usually, a
QuantizeLinear on its result. This follows `optimizer/qdq_transformer` in onnxruntime's source.
"""

from __future__ import annotations

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.base.arrays import Array
from qpasses.graph.clamps import clamp_bounds
from qpasses.graph.constants import Const
from qpasses.graph.operators import attribute, input_at, operand, operator, producer
from qpasses.graph.quantization import (
    QUANTIZE,
    Dequantized,
    Quantized,
    QuantParams,
    has_own_precision,
)
from qpasses.graph.sizes import dims, rank
from qpasses.graph.structure import sole_user, use_count

EIGHT_BIT = (DataType.INT8, DataType.UINT8)
CLAMPS = ("Clip", "Relu")

# onnxruntime copies a per-tensor quantizer across these, in both directions, or removes them.
_PROPAGATED = ("Identity", "MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
_REQUANTIZED = ("Conv", "ConvTranspose", "Gemm")
_MAX_BIAS = 2**30
_SCALE_TOLERANCE = 2.0**-22
"""Quantizers multiply the two scales in float32 or in double."""


def before_movement(value: Value) -> Value:
    """The value that this one is moved from, by operators that a quantizer is copied across."""
    while mover := producer(value, *_PROPAGATED):
        value = operand(mover)
    return value


def after_movement(value: Value) -> Value:
    """What such operators make of the value, for as long as nothing else reads it."""
    while (mover := sole_user(value)) and operator(mover) in _PROPAGATED:
        value = mover.outputs[0]
    return value


def dequantizer(value: Value | None) -> Dequantized | None:
    """The DequantizeLinear that the value comes from, directly or through data movement."""
    return Dequantized.of(value and before_movement(value))


def quantizer(result: Value) -> Quantized | None:
    """The QuantizeLinear that alone reads the result, perhaps through movement or an idle clamp."""
    quantized = eventual_quantizer(result)
    clamp = producer(quantized.source, *CLAMPS) if quantized else None
    return quantized if not quantized or not clamp or is_idle(clamp, quantized.node) else None


def eventual_quantizer(result: Value) -> Quantized | None:
    """The same through any clamp, which is enough for onnxruntime to quantize a float weight."""
    user = sole_user(after_movement(result))
    if user and operator(user) in CLAMPS:
        user = sole_user(user.outputs[0])
    return Quantized.of(user.outputs[0]) if user else None


def fuses(layer: Node) -> bool:
    """Whether a Conv, Gemm or MatMul becomes an integer kernel."""
    x, w = dequantizer(operand(layer)), dequantizer(operand(layer, 1))
    if not (x and w and _is_plain(x) and _is_plain(w)):
        return False
    unsigned = _is_unsigned(x, operand(layer))
    if layer.op_type == "Conv":
        return unsigned and x.params.per_tensor and _conv_fuses(layer)
    if not unsigned and w.codes.dtype != DataType.INT8:
        return False
    if layer.op_type == "Gemm":
        return _gemm_fuses(layer, x, w, input_at(layer, 2), layer.outputs[0])
    if add := bias_after(layer):
        (bias,) = {*add.inputs} - {layer.outputs[0]}
        return _gemm_fuses(layer, x, w, bias, add.outputs[0])
    if not _is_quantized(layer.outputs[0]):
        return unsigned
    return unsigned and has_kernel_layout(layer) and _result_is_unsigned(layer.outputs[0])


def reads_signed(layer: Node) -> bool:
    """Whether the layer's activation is int8, and onnxruntime will leave it so."""
    read = operand(layer)
    if (x := dequantizer(read)) is None:
        return read.dtype == DataType.INT8
    return not _is_unsigned(x, read)


def borders_float_layer(value: Value) -> bool:
    """Whether the value goes straight into, or comes straight from, a layer with a float weight.

    onnxruntime quantizes such a weight if it finds a quantizer on both sides.
    """
    around = before_movement(value).producer(), *after_movement(value).consumers()
    return any(
        node and operator(node) in _REQUANTIZED and operand(node, 1).is_initializer()
        for node in around
    )


def is_weight_only(matmul: Node) -> bool:
    """Whether no integer kernel could take the first operand of a MatMul.

    If the second is a dequantized weight, onnxruntime makes that a MatMulNBits, which is quick but
    rounds the first to 8 bits.
    """
    x = dequantizer(operand(matmul))
    return x is None or x.codes.dtype not in EIGHT_BIT


def feeds_float_matmul(weight: Value) -> bool:
    return any(
        operator(user) == "MatMul" and position == 1 and is_weight_only(user)
        for user, position in weight.uses()
    )


def is_fixed_pair(params: QuantParams) -> bool:
    """onnxruntime converts or merges only a pair with one constant scale and zero point."""
    return params.per_tensor and all(map(Const.of, (params.scale, params.zero_point)))


def is_packed(codes: Value) -> bool:
    """Whether it is a constant of 2-bit or 4-bit integers."""
    constant = Const.of(codes)
    return constant is not None and constant.dtype.is_integer() and constant.dtype.bitwidth < 8


def is_folded(codes: Value) -> bool:
    """Whether the codes are stored, or converted from stored ones at load."""
    while step := producer(codes, "BitwiseXor", "Cast", "Transpose"):
        if is_widened(codes) or not all(map(Const.of, step.inputs[1:])):
            break
        codes = operand(step)
    return is_widened(codes) or Const.of(codes) is not None


def is_widened(codes: Value) -> bool:
    """Whether it is unpacked from such a constant, which onnxruntime does at load."""
    cast = producer(codes, "Cast")
    while step := producer(codes, "Add", "Cast", "Mod", "Reshape", "Slice"):
        codes = operand(step)
    shift = producer(codes, "BitShift")
    return bool(cast and (Const.of(operand(shift)) if shift else is_packed(codes)))


def output_axis(layer: Node) -> int:
    """The axis of the weight that runs along the layer's output channels."""
    if layer.op_type == "Conv" or attribute(layer, "transB", 0):
        return 0
    return (rank(operand(layer, 1)) or 2) - 1


def has_kernel_layout(layer: Node) -> bool:
    """Whether the scales are as integer kernels take them: one, and one per output channel."""
    x, w = dequantizer(operand(layer)), dequantizer(operand(layer, 1))
    if not (x and w and x.params.per_tensor):
        return False
    if w.params.per_tensor:
        return True
    weight_rank = rank(w.codes)
    if w.params.block_size or not weight_rank or (layer.op_type != "Conv" and weight_rank != 2):
        return False
    axis = w.params.axis % weight_rank
    if transpose := producer(operand(layer, 1), "Transpose"):
        axis = list(attribute(transpose, "perm", range(weight_rank)[::-1])).index(axis)
    return axis == output_axis(layer)


def has_kernel_bias(layer: Node) -> bool:
    """Whether the bias is int32 in steps of the accumulator, which integer kernels assume."""
    x, w, bias = map(dequantizer, (*layer.inputs[:2], bias_of(layer)))
    if not (x and w and bias) or bias.codes.dtype != DataType.INT32:
        return False
    if not _has_no_offset(bias.params):
        return False
    sx, sw, stated = (real.params.constant_scale for real in (x, w, bias))
    if sx is None or sw is None or stated is None or sx.size != 1:
        return False
    comparable = 1 in (stated.size, sw.size) or stated.shape == sw.shape
    return comparable and np.allclose(stated, sx * sw, rtol=_SCALE_TOLERANCE, atol=0)


def fits_accumulator(bias: Array, step: Array) -> bool:
    """Whether onnxruntime can turn a float bias into int32 steps of the layer's sums."""
    return bool((np.abs(bias) < _MAX_BIAS * np.abs(step)).all())


def bias_of(layer: Node) -> Value | None:
    """The third input; for a MatMul, the int32 tensor that is dequantized and added to it."""
    if layer.op_type != "MatMul":
        return input_at(layer, 2)
    add = sole_user(layer.outputs[0])
    addends = map(Dequantized.of, add.inputs if add and operator(add) == "Add" else ())
    return next(
        (real.value for real in addends if real and real.codes.dtype == DataType.INT32), None
    )


def bias_after(matmul: Node) -> Node | None:
    """Find the Add that onnxruntime joins with a MatMul into a Gemm, before its Q/DQ fusions."""
    add, rows = sole_user(matmul.outputs[0]), dims(operand(matmul))
    if add is None or operator(add) != "Add" or rows is None or rank(operand(matmul, 1)) != 2:
        return None
    if len(rows) == 2:
        return add if all(rank(value) in (1, 2) for value in add.inputs) else None
    is_static = all(isinstance(size, int) for size in rows)
    return add if is_static and any(rank(value) == 1 for value in add.inputs) else None


def code_bounds(clamp: Node, quantize: Node) -> tuple[int, int] | None:
    """The codes that a per-tensor 8-bit quantizer gives to the bounds of a clamp."""
    params, codes = QuantParams.of(quantize), quantize.outputs[0].dtype
    scale, zero, bounds = params.constant_scale, params.constant_zero_point, clamp_bounds(clamp)
    if scale is None or zero is None or bounds is None:
        return None
    if (
        codes is None
        or codes not in EIGHT_BIT
        or not params.per_tensor
        or has_own_precision(quantize)
    ):
        return None
    with np.errstate(all="ignore"):
        steps = np.rint(np.array(bounds, scale.dtype) / scale.item()) + zero.item()
    low, high = np.clip(np.nan_to_num(steps), codes.min, codes.max)
    return int(low), int(high)


def is_idle(clamp: Node, quantize: Node) -> bool:
    """Whether the quantizer's own range lies within the clamp's."""
    codes = quantize.outputs[0].dtype
    bounds = code_bounds(clamp, quantize)
    return codes is not None and bounds is not None and bounds == (codes.min, codes.max)


def _has_no_offset(params: QuantParams) -> bool:
    """PyTorch exports the zeros as a Cast of a ConstantOfShape, which onnxruntime folds first."""
    if (offset := params.constant_zero_point) is not None:
        return not offset.any()
    cast = producer(params.zero_point, "Cast")
    fill = producer(operand(cast) if cast else params.zero_point, "ConstantOfShape")
    if fill is None or Const.of(operand(fill)) is None:
        return False
    return "value" not in fill.attributes or not fill.attributes["value"].as_tensor().numpy().any()


def _conv_fuses(conv: Node) -> bool:
    bias = input_at(conv, 2)
    takes_bias = bias is None or bias.is_initializer() or has_kernel_bias(conv)
    return takes_bias and _result_is_unsigned(conv.outputs[0])


def _gemm_fuses(
    layer: Node, x: Dequantized, w: Dequantized, bias: Value | None, result: Value
) -> bool:
    if x.params.zero_point is None or w.params.zero_point is None:
        return False
    if quantizer(result) and _result_is_unsigned(result) != _is_unsigned(x, operand(layer)):
        return False
    if bias is None:
        return True
    if attribute(layer, "alpha", 1) != 1 or attribute(layer, "beta", 1) != 1:
        return False
    if dequantized := Dequantized.of(bias):
        return dequantized.codes.dtype == DataType.INT32
    return bias.is_initializer() and quantizer(result) is not None


def _is_plain(operand: Dequantized) -> bool:
    is_float = operand.value.dtype == DataType.FLOAT
    return is_float and operand.codes.dtype in EIGHT_BIT and not operand.params.block_size


def _is_quantized(result: Value) -> bool:
    return bool(quantizer(result)) or any(
        operator(reader) in QUANTIZE for reader in result.consumers()
    )


def _is_unsigned(x: Dequantized, read: Value) -> bool:
    """onnxruntime makes an int8 pair uint8 if its codes reach just one reader."""
    if x.codes.dtype == DataType.UINT8:
        return True
    has_own_pair = read is not x.value or (Quantized.of(x.codes) and use_count(x.codes) == 1)
    return bool(has_own_pair) and use_count(read) == 1 and is_fixed_pair(x.params)


def _result_is_unsigned(result: Value) -> bool:
    quantized = quantizer(result)
    if quantized is None or not quantized.params.per_tensor:
        return False
    if quantized.value.dtype != DataType.INT8:
        return quantized.value.dtype == DataType.UINT8
    reader = sole_user(quantized.value)
    dequantized = Dequantized.of(reader.outputs[0]) if reader else None
    return dequantized is not None and _is_unsigned(dequantized, dequantized.value)
