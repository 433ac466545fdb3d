"""MatMulNBits, whose packed weight becomes one of ONNX's narrow types and stays as small."""

import numpy as np
from onnx_ir import DataType, Value

from qpasses.graph.operators import attribute, input_at
from qpasses.ops import MICROSOFT
from qpasses.rewrite import (
    ROUNDING,
    Array,
    Builder,
    Const,
    QuantParams,
    any_of,
    known,
    lowering,
    require,
)
from qpasses_rules.common.biases import plus
from qpasses_rules.lowering.quantizers import dequantize_by_arithmetic

# By width: the unsigned and signed code types, and the first opset with blocks of them.
_CODES = {
    2: (DataType.UINT2, DataType.INT2, 25),
    4: (DataType.UINT4, DataType.INT4, 21),
    8: (DataType.UINT8, DataType.INT8, 21),
}


@lowering(any_of(f"{MICROSOFT}.MatMulNBits"), numerics=ROUNDING)
def lower_matmul_n_bits(b: Builder, x: Value) -> Value:
    """MatMulNBits is MatMul with a blocked DequantizeLinear of its weight, plus its bias.

    The default zero point is the middle code, so without one the codes are shifted to signed.
    DequantizeLinear has no fractional zero point, so one is subtracted by arithmetic.
    `accuracy_level` only permits a kernel to be less exact, and is dropped.
    """
    require(input_at(b.root, 4) is None, "g_idx reorders the weight's rows")
    require(not attribute(b.root, "weight_prepacked"), "the weight is packed for a GPU")
    b.ignore("accuracy_level")
    depth, columns = attribute(b.root, "K"), attribute(b.root, "N")
    packed, scale, zero_point = _constant(b, 1), _constant(b, 2), input_at(b.root, 3)
    require(packed.size, "the weight is empty")
    block_size, blocks = attribute(b.root, "block_size"), scale.size // columns

    def unpacked(rows: Const, count: int) -> Array:
        return _unpack(b, rows.array.reshape(columns, -1))[:, :count].T

    codes = _codes(b, unpacked(packed, depth), signed=zero_point is None)
    scales = b.constant(scale.array.reshape(columns, blocks).T)
    is_fractional = zero_point is not None and zero_point.dtype != DataType.UINT8
    if is_fractional:
        offsets: Value | None = b.constant(_constant(b, 3).array.reshape(columns, blocks).T)
    else:
        offsets = zero_point and _codes(b, unpacked(_constant(b, 3), blocks), signed=False)
    params = QuantParams(scales, offsets, 0, block_size)
    # onnxruntime's optimizer misreads a 2-bit DequantizeLinear whose rows do not fill whole bytes.
    if is_fractional or (_bits(b) == 2 and columns % 4):
        weight = b.cast(dequantize_by_arithmetic(b, codes, params), scale.dtype)
    else:
        weight = b.dequantize(codes, params)
    return plus(b, b.MatMul(x, weight), input_at(b.root, 5))


def _constant(b: Builder, position: int) -> Const:
    return known(Const.of(b.root.inputs[position]), "the packed weight is not a constant")


def _bits(b: Builder) -> int:
    bits: int = attribute(b.root, "bits", 4)
    require(bits in _CODES, "ONNX has no type of that many bits")
    b.require_opset(_CODES[bits][2], f"a blocked {bits}-bit weight")
    return bits


def _unpack(b: Builder, packed: Array) -> Array:
    """A byte for each code along the last axis, low bits first."""
    bits = _bits(b)
    codes: Array = (packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & (2**bits - 1)
    return codes.reshape(*packed.shape[:-1], -1)


def _codes(b: Builder, codes: Array, signed: bool) -> Value:
    bits = _bits(b)
    unsigned_type, signed_type, _ = _CODES[bits]
    if signed:
        return b.constant((codes - np.uint8(2 ** (bits - 1))).view(np.int8), signed_type)
    return b.constant(codes, unsigned_type)
