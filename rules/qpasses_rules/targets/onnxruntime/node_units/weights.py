"""Weights that onnxruntime should unpack once, at load. The file keeps them as they are."""

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import operand, operator
from qpasses.graph.quantization import DEQUANTIZE
from qpasses.rewrite import (
    EXACT,
    Builder,
    Const,
    Dequantized,
    any_of,
    require,
    rule,
)
from qpasses_rules.targets.onnxruntime.analysis.node_units import (
    EIGHT_BIT,
    dequantizer,
    eventual_quantizer,
    feeds_float_matmul,
    has_kernel_layout,
    is_packed,
)
from qpasses_rules.targets.onnxruntime.node_units.operands import any_layer, in_arithmetic

LARGE = 1024
"""Below this many elements the form of a weight makes no difference to the time."""

_FLOAT_LAYERS = ("Conv", "ConvTranspose", "GRU", "Gemm", "LSTM", "RNN")


@rule(any_layer("Conv", "Gemm"), numerics=EXACT)
def widen_weight_at_load(b: Builder, x: Dequantized, w: Dequantized) -> Value:
    """Cast a 2-bit or 4-bit weight to int8, for which there are integer kernels."""
    require(is_packed(w.codes), "the weight is not a packed integer constant")
    require(x.codes.dtype in EIGHT_BIT and has_kernel_layout(b.root), "no kernel would take it")
    zero_point = w.params.zero_point and b.Cast(w.params.zero_point, to=DataType.INT8)
    weight = b.like(w.node, b.Cast(w.codes, to=DataType.INT8), w.params.scale, zero_point)
    return b.like_root(x, weight, *b.root.inputs[2:])


@rule(any_of(*DEQUANTIZE), numerics=EXACT)
def dequantize_weight_at_load(b: Builder, x: Const) -> Value:
    """Dequantize by arithmetic the weight of a layer that runs in float.

    onnxruntime runs a DequantizeLinear on every call, but folds Cast, Sub and Mul at load and then
    packs the weight for its kernel. The file keeps the codes. A weight that goes straight into a
    MatMul is left alone, since onnxruntime has a kernel for that.
    """
    weight = Dequantized.of(b.root.outputs[0])
    assert weight is not None
    require(x.dtype.is_integer() and x.size >= LARGE, "it is not a large integer weight")
    require(all(map(Const.of, filter(None, b.root.inputs))), "a parameter is not constant")
    readers = weight.value.consumers()
    require(readers and all(map(_stays_in_float, readers)), "a reader may run in integers")
    return in_arithmetic(b, weight)


@rule(any_of("Cast"), numerics=EXACT)
def unpack_weight_from_bytes(b: Builder, x: Const) -> Value:
    """Store a 2-bit or 4-bit weight as bytes, and unpack it by shifts that are folded at load.

    onnxruntime can cast from those types only since 1.23. The file is no larger.
    """
    require(is_packed(x.value), "the weight is not a packed integer constant")
    codes, bits, lowest = x.array.astype(np.int8), x.dtype.bitwidth, int(x.dtype.min)
    if x.size < LARGE:
        return b.like_root(codes)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    fields = np.pad((codes.ravel() - lowest).view(np.uint8), (0, -x.size % shifts.size))
    packed = (fields.reshape(-1, shifts.size) << shifts).sum(1, np.uint8, keepdims=True)
    unpacked = b.Mod(b.BitShift(packed, shifts, direction="RIGHT"), 2**bits)
    if fields.size > x.size:
        unpacked = b.Slice(b.Reshape(unpacked, [-1]), [0], [x.size])
    wide = b.Cast(b.Reshape(unpacked, x.shape), to=DataType.INT32)
    return b.like_root(b.Add(wide, lowest) if lowest else wide)


def _stays_in_float(layer: Node) -> bool:
    """Between two quantizers onnxruntime would quantize a float weight afresh."""
    if operator(layer) == "Transpose":
        return feeds_float_matmul(layer.outputs[0])
    if operator(layer) not in _FLOAT_LAYERS:
        return False
    x, is_gemm = dequantizer(operand(layer)), layer.op_type == "Gemm"
    return not x or not (is_gemm or eventual_quantizer(layer.outputs[0]))
