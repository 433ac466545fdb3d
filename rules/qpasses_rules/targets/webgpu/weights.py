"""Weights in the forms that the provider reads without first expanding them to float."""

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import attribute, input_at, operand, producer
from qpasses.graph.quantization import QUANTIZE, flipped
from qpasses.graph.sizes import rank
from qpasses.ops import MICROSOFT
from qpasses.rewrite import (
    EXACT,
    ROUNDING,
    Array,
    Builder,
    Const,
    Dequantized,
    QuantParams,
    any_of,
    known,
    lowering,
    require,
    rule,
)
from qpasses_rules.lowering.quantizers import lower_quantize
from qpasses_rules.targets.shared.conditions import types

_PACKED_TYPES = types("int4 uint4 int8 uint8")
_KERNEL_BLOCKS = (256, 128, 64, 32, 16)
_CHOSEN_BLOCKS = (128, 64)
"""For a weight without blocks. With smaller ones the repeated scales would swell the file."""


@rule(lambda op, x, w: op.MatMul(x, w), numerics=ROUNDING)
def matmul_as_n_bits(b: Builder, x: Value, w: Dequantized) -> Value:
    """Write MatMul with a dequantized weight as MatMulNBits, with the same codes.

    The provider would write out the float weight on every run. MatMulNBits reads the codes.
    """
    codes, params = Const.of(w.codes), w.params
    scale, zero_point = params.constant_scale, params.constant_zero_point
    require(codes and codes.dtype in _PACKED_TYPES and rank(w.codes) == 2, "it is no packed matrix")
    require(params.scale.dtype == x.dtype and rank(x), "the scale has another type than the input")
    scale = known(scale, "the parameters are not constant")
    zero_point = known(zero_point, "the parameters are not constant")
    assert codes is not None
    (depth, columns), bits, lowest = codes.shape, codes.dtype.bitwidth, int(codes.dtype.min)
    block = known(_block_size(params, depth), "no block size fits the scales and the summed axis")

    def by_column(parameter: Array) -> Array:
        return np.broadcast_to(parameter, (depth // block, columns)).T

    unsigned, offsets = codes.array.T.astype(np.int16) - lowest, by_column(zero_point - lowest)
    return (_in_nibbles if bits == 4 else _in_bytes)(b, x, unsigned, by_column(scale), offsets)


@lowering(
    lambda op, x, weight, scales: op.MatMulNBits(
        x, weight, scales, _domain=MICROSOFT, _allow_other_inputs=True
    ),
    numerics=ROUNDING,
)
def split_bytes_into_nibbles(b: Builder, x: Value, weight: Const, scales: Const) -> Value:
    """Write an 8-bit MatMulNBits as the sum of two with 4 bits, which onnxruntime-web has."""
    root = b.root
    require(attribute(root, "bits") == 8, "the codes have not 8 bits")
    codes = weight.array.reshape(attribute(root, "N"), -1)
    require(codes.shape[1] == attribute(root, "K"), "the last block is short")
    scale = scales.array.reshape(len(codes), -1)
    offsets = np.full(scale.shape, 128, np.uint8)
    if stated := input_at(root, 3):
        constant = Const.of(stated) if stated.dtype == DataType.UINT8 else None
        offsets = known(constant, "the zero points are not codes").array.reshape(scale.shape)
    b.ignore("accuracy_level", "block_size")
    product, bias = _in_bytes(b, x, codes, scale, offsets), input_at(root, 5)
    return b.Add(product, bias) if bias else product


@rule(
    lambda op, rows: op.DequantizeLinear(
        op.Transpose(rows, _outputs=["transpose"]), _allow_other_inputs=True
    ),
    numerics=EXACT,
)
def dequantize_before_transposing(b: Builder, rows: Value, transpose: Node) -> Value:
    """Transpose the rows of a table as floats, since the provider transposes no bytes."""
    params = QuantParams.of(b.root)
    require(producer(rows, "Gather") and params.per_tensor, "they are no rows with one scale")
    return b.like(transpose, b.like_root(rows, *b.root.inputs[1:]))


@rule(
    lambda op, table, rows: op.Gather(
        op.DequantizeLinear(table, _allow_other_inputs=True, _outputs=["dequantize"]), rows
    ),
    numerics=EXACT,
)
def gather_table_as_bytes(b: Builder, table: Const, rows: Value, dequantize: Node) -> Value:
    """Gather the rows of an 8-bit table as uint8, and dequantize only those."""
    return _dequantized_rows(b, table, rows, b.root, dequantize)


@rule(
    lambda op, table, rows: op.DequantizeLinear(
        op.Gather(table, rows, _outputs=["gather"]), _allow_other_inputs=True
    ),
    numerics=EXACT,
)
def gather_unsigned(b: Builder, table: Const, rows: Value, gather: Node) -> Value:
    """Store an int8 table as uint8, the only codes that the provider gathers."""
    require(table.dtype == DataType.INT8, "the type is not int8")
    return _dequantized_rows(b, table, rows, gather, b.root)


@lowering(any_of(*QUANTIZE), numerics=EXACT)
def quantize_weight_ahead(b: Builder, x: Const) -> Value:
    """Write the QuantizeLinear of a constant as arithmetic, which then folds to its codes."""
    codes = lower_quantize.function(b, x.value)
    assert isinstance(codes, Value)
    return codes


def _in_nibbles(b: Builder, x: Value, codes: Array, scales: Array, offsets: Array) -> Value:
    """Multiply by unsigned 4-bit codes, which like their parameters have a row for each column."""
    (columns, depth), blocks = codes.shape, scales.shape[1]
    return b.op(
        f"{MICROSOFT}.MatMulNBits",
        *(x, _packed(codes).reshape(columns, blocks, -1), scales),
        None if (offsets == 8).all() else _packed(offsets),
        K=depth, N=columns, bits=4, block_size=depth // blocks,
    )  # fmt: skip


def _in_bytes(b: Builder, x: Value, codes: Array, scales: Array, offsets: Array) -> Value:
    """A code is 16 high + low. The default import of onnxruntime-web has no kernel for 8 bits."""
    high = _in_nibbles(b, x, codes >> 4, scales * 16, offsets >> 4)
    return b.Add(high, _in_nibbles(b, x, codes & 15, scales, offsets & 15))


def _dequantized_rows(
    b: Builder, table: Const, rows: Value, gather: Node, dequantize: Node
) -> Value:
    params, is_signed = QuantParams.of(dequantize), table.dtype == DataType.INT8
    require(is_signed or table.dtype == DataType.UINT8, "the table is not of 8-bit codes")
    require(params.per_tensor, "the table is not quantized per tensor")
    zero_point = known(params.constant_zero_point, "the parameters are not constant")
    codes = b.constant(flipped(table.array)) if is_signed else table.value
    picked = b.Gather(codes, rows, axis=attribute(gather, "axis") or None)
    unsigned = (zero_point + 128 * is_signed).astype(np.uint8).reshape(())
    return b.like(dequantize, picked, operand(dequantize, 1), unsigned)


def _block_size(params: QuantParams, depth: int) -> int | None:
    if params.block_size:
        fits = params.block_size in _KERNEL_BLOCKS and params.axis % 2 == 0
        fitting = [params.block_size] if fits else []
    else:
        fitting = [*_CHOSEN_BLOCKS] if params.per_tensor or params.axis % 2 == 1 else []
    return next((size for size in fitting if depth and depth % size == 0), None)


def _packed(codes: Array) -> Array:
    """Pack each row of unsigned 4-bit codes into bytes, low bits first."""
    even = np.pad(codes.astype(np.uint8), [(0, 0), (0, codes.shape[1] % 2)])
    return np.asarray(even[:, ::2] | even[:, 1::2] << 4)
