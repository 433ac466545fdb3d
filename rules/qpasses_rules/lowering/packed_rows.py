"""GatherBlockQuantized, the embedding layer of a weight-only model."""

import numpy as np
from onnx_ir import DataType, Value

from qpasses.graph.operators import attribute, input_at, operand
from qpasses.graph.sizes import rank, static_size
from qpasses.ops import MICROSOFT
from qpasses.rewrite import EXACT, Builder, Const, QuantParams, any_of, known, lowering, require
from qpasses_rules.lowering.quantizers import dequantize_by_arithmetic

FLOAT, UINT8 = DataType.FLOAT, DataType.UINT8


@lowering(any_of(f"{MICROSOFT}.GatherBlockQuantized"), numerics=EXACT)
def lower_gather_block_quantized(b: Builder, x: Value) -> Value:
    """GatherBlockQuantized is Gather from a table in blocks, dequantized.

    An index out of range gives zeros, where Gather would fail. Whole rows are gathered as bytes
    and unpacked afterwards, so that an embedding table is never dequantized whole.
    """
    require(x.dtype is not None and x.dtype.is_integer(), "the codes are not integers")
    axes, indices = known(rank(x), "the rank is unknown"), operand(b.root, 1)
    axis = attribute(b.root, "gather_axis", 0) % axes
    along = attribute(b.root, "quantize_axis", 1) % axes
    count = _size(x, axis)
    in_range = b.And(b.Less(indices, count), b.Greater(indices, -1 - count))
    picks, block_size = b.Where(in_range, indices, 0), attribute(b.root, "block_size", 128)
    if axis == 0 < along == axes - 1:
        real = _dequantized_rows(b, x, picks, block_size)
    else:
        require(x.dtype != UINT8, "bytes are not gathered by row with blocks along the last axis")
        params = QuantParams(operand(b.root, 2), input_at(b.root, 3), along, block_size)
        real = b.Gather(b.dequantize(x, params), picks, axis=axis)
    if trailing := list(range(axis + 1 - axes, 0)):
        in_range = b.Unsqueeze(in_range, axes=trailing)
    return b.Where(in_range, real, 0.0)


def _dequantized_rows(b: Builder, table: Value, picks: Value, block_size: int) -> Value:
    """Without a zero point, bytes hold codes about their middle and 4-bit types about 0."""
    scale, zero_point = operand(b.root, 2), input_at(b.root, 3)
    bits = attribute(b.root, "bits", 4) if table.dtype == UINT8 else 4
    length = _size(table) * (8 // bits if table.dtype == UINT8 else 1)
    steps = _unpacked_rows(b, table, picks, bits, length)
    if zero_point is not None:
        zero_point = _unpacked_rows(b, zero_point, picks, bits, _size(scale))
    elif table.dtype != DataType.UINT4:
        steps = b.Sub(steps, 2 ** (bits - 1))
    params = QuantParams(b.Gather(scale, picks), zero_point, -1, block_size)
    return b.cast(dequantize_by_arithmetic(b, steps, params), scale.dtype or FLOAT)


def _unpacked_rows(b: Builder, table: Value, picks: Value, bits: int, length: int) -> Value:
    """The unsigned codes of these rows, low bits first, in float32, which every runtime divides."""
    packed = table if table.dtype == UINT8 else _as_bytes(b, table)
    codes = b.Cast(b.Gather(packed, picks), to=FLOAT)
    if bits == 8:
        return codes
    shifts = np.float32(2) ** np.arange(0, 8, bits, dtype=np.float32)
    shifted = b.Floor(b.Div(b.Unsqueeze(codes, axes=[-1]), shifts))
    low_bits = b.Sub(shifted, b.Mul(b.Floor(b.Div(shifted, 2**bits)), 2**bits))
    stored = _size(packed) * len(shifts)
    leading = [0] * (known(rank(codes), "the rank is unknown") - 1)
    flat = b.Reshape(low_bits, [*leading, stored])
    return flat if stored == length else b.Slice(flat, [0], [length], [-1])


def _as_bytes(b: Builder, table: Value) -> Value:
    """Gather takes no 4-bit type. Signed codes move up by 8, and each row fills whole bytes."""
    constant = known(Const.of(table), "the packed weight is not a constant")
    codes = (constant.array.astype(np.int8) - np.int8(constant.dtype.min)).view(np.uint8)
    even = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, codes.shape[-1] % 2)])
    return b.constant(even[..., ::2] | even[..., 1::2] << 4)


def _size(table: Value, axis: int = -1) -> int:
    return known(static_size(table, axis), "the size of the table is unknown")
