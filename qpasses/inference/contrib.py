"""onnxruntime's own operators, which ONNX has no schemas for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from qpasses.graph.operators import MICROSOFT, attribute, input_at, operand
from qpasses.graph.sizes import Dim, Dims, dims, exact_quotient
from qpasses.inference.facts import Fact, infers
from qpasses.inference.layers import matmul_dims, windowed_dims
from qpasses.inference.symbols import Symbols

_FLOAT = ir.DataType.FLOAT


def _microsoft(*op_types: str) -> list[str]:
    return [f"{MICROSOFT}.{op_type}" for op_type in op_types]


def _sizes(value: ir.Value | None, count: int) -> Sequence[Dim | None]:
    """The dimensions of a tensor that can only have this rank."""
    return dims(value) or [None] * count


def _broadcast(symbols: Symbols, node: ir.Node, *positions: int) -> Dims | None:
    shapes = [shape for at in positions if (shape := dims(operand(node, at))) is not None]
    return symbols.broadcast(*shapes) if len(shapes) == len(positions) else None


@infers(
    *_microsoft("BiasGelu", "FastGelu", "Gelu", "QuickGelu", "RotaryEmbedding"),
    *_microsoft("QLinearLeakyRelu", "QLinearSigmoid", "QLinearSoftmax"),
    "SimplifiedLayerNormalization",
)
def like_input(node: ir.Node, symbols: Symbols) -> Fact:
    return Fact(operand(node).dtype, dims(operand(node)))


@infers(*_microsoft("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"))
def skip_normalization(node: ir.Node, symbols: Symbols) -> list[Fact]:
    same = Fact(operand(node).dtype, dims(operand(node)))
    return [same, Fact(_FLOAT), Fact(_FLOAT), same]


@infers(*_microsoft("QLinearAdd", "QLinearMul"))
def qlinear_binary(node: ir.Node, symbols: Symbols) -> Fact:
    return Fact(operand(node).dtype, _broadcast(symbols, node, 0, 3))


@infers(*_microsoft("QLinearWhere"))
def qlinear_where(node: ir.Node, symbols: Symbols) -> Fact:
    return Fact(operand(node, 1).dtype, _broadcast(symbols, node, 0, 1, 4))


@infers(*_microsoft("QLinearConcat"))
def qlinear_concat(node: ir.Node, symbols: Symbols) -> Fact:
    parts, axis = [dims(value) for value in node.inputs[2::3]], attribute(node, "axis")
    if (first := parts[0]) is None:
        return Fact(operand(node, 1).dtype)
    lengths = [part[axis] for part in parts if part is not None]
    shape: list[Dim | None] = list(first)
    shape[axis] = sum(lengths) if len(lengths) == len(parts) else None
    return Fact(operand(node, 1).dtype, shape)


@infers(
    *_microsoft("FusedConv", "NhwcMaxPool", "QLinearConv"),
    *_microsoft("QLinearAveragePool", "QLinearGlobalAveragePool"),
)
def windowed(node: ir.Node, symbols: Symbols) -> Fact:
    x = operand(node)
    if (before := dims(x)) is None:
        return Fact(x.dtype)
    channels_last = node.op_type == "NhwcMaxPool" or attribute(node, "channels_last")
    channels: Dim | None = before[-1 if channels_last else 1]
    image = before[1:-1] if channels_last else before[2:]
    kernel = attribute(node, "kernel_shape")
    if node.op_type.endswith("Conv"):
        weight = operand(node, 1 if node.op_type == "FusedConv" else 3)
        channels, _, *kernel = _sizes(weight, len(before))
    after = _image_after(node, image, kernel, symbols)
    return Fact(
        x.dtype, [before[0], *([*after, channels] if channels_last else [channels, *after])]
    )


def _image_after(node: ir.Node, image: Dims, kernel: Any, symbols: Symbols) -> Sequence[Dim | None]:
    if kernel is None:
        return [1] * len(image)
    padded_to_fit = attribute(node, "auto_pad", "NOTSET") != "NOTSET"
    if None in kernel or padded_to_fit or attribute(node, "ceil_mode"):
        return [None] * len(image)
    return windowed_dims(node, image, kernel, symbols)


@infers(*_microsoft("DynamicQuantizeMatMul", "MatMulIntegerToFloat"))
def integer_matmul(node: ir.Node, symbols: Symbols) -> Fact:
    shape = matmul_dims(dims(operand(node)), dims(operand(node, 1)), symbols)
    return Fact(operand(node, 2).dtype, shape)


def fused_matmul_axes(node: ir.Node, side: str, rank: int) -> list[int]:
    """The order in which a FusedMatMul reads the axes of its operand `A` or `B`."""
    axes = list(range(rank))
    if rank > 2 and attribute(node, f"transBatch{side}"):
        axes = [*axes[1:-1], 0, axes[-1]]
    if rank > 1 and attribute(node, f"trans{side}"):
        axes[-2:] = axes[-1], axes[-2]
    return axes


@infers(*_microsoft("FusedMatMul", "TransposeMatMul"))
def fused_matmul(node: ir.Node, symbols: Symbols) -> Fact:
    left, right = (
        shape and tuple(shape[axis] for axis in fused_matmul_axes(node, side, len(shape)))
        for side, shape in zip("AB", map(dims, node.inputs), strict=True)
    )
    return Fact(operand(node).dtype, matmul_dims(left, right, symbols))


@infers(*_microsoft("FusedGemm", "QGemm"))
def gemm(node: ir.Node, symbols: Symbols) -> Fact:
    left, right, dtype = operand(node), operand(node, 1), operand(node).dtype
    if node.op_type == "QGemm":
        right, dtype = operand(node, 3), _FLOAT if input_at(node, 7) is None else dtype
    rows = _sizes(left, 2)[1 if attribute(node, "transA") else 0]
    return Fact(dtype, [rows, _sizes(right, 2)[0 if attribute(node, "transB") else 1]])


@infers(*_microsoft("MatMulBnb4", "MatMulNBits"))
def matmul_n_bits(node: ir.Node, symbols: Symbols) -> Fact:
    rows = dims(operand(node))
    return Fact(operand(node).dtype, None if rows is None else (*rows[:-1], attribute(node, "N")))


@infers(*_microsoft("GatherBlockQuantized"))
def gather_block_quantized(node: ir.Node, symbols: Symbols) -> Fact:
    table, indices, dtype = dims(operand(node)), dims(operand(node, 1)), operand(node, 2).dtype
    if not table or indices is None:
        return Fact(dtype)
    if operand(node).dtype == ir.DataType.UINT8:
        table = (*table[:-1], table[-1] * (8 // attribute(node, "bits", 4)))
    axis = attribute(node, "gather_axis", 0) % len(table)
    return Fact(dtype, (*table[:axis], *indices, *table[axis + 1 :]))


@infers(*_microsoft("DynamicQuantizeLSTM"))
def lstm(node: ir.Node, symbols: Symbols) -> list[Fact]:
    steps, batch, _ = _sizes(operand(node), 3)
    directions = 2 if attribute(node, "direction") == "bidirectional" else 1
    state = [directions, batch, attribute(node, "hidden_size")]
    return [Fact(_FLOAT, [steps, *state]), Fact(_FLOAT, state), Fact(_FLOAT, state)]


@infers(*_microsoft("EmbedLayerNormalization", "QEmbedLayerNormalization"))
def embedding(node: ir.Node, symbols: Symbols) -> list[Fact]:
    (batch, length), table = _sizes(operand(node), 2), operand(node, 2)
    dtype = table.dtype if node.op_type == "EmbedLayerNormalization" else _FLOAT
    embedded = Fact(dtype, [batch, length, _sizes(table, 2)[1]])
    return [embedded, Fact(ir.DataType.INT32, [batch]), embedded]


@infers(*_microsoft("Attention", "QAttention"))
def attention(node: ir.Node, symbols: Symbols) -> list[Fact]:
    batch, length, _ = _sizes(operand(node), 3)
    dtype = operand(node, 0 if node.op_type == "Attention" else 3).dtype
    projected = _sizes(operand(node, 1), 2)[1]
    width = None if projected is None else exact_quotient(projected, 3)
    width = attribute(node, "qkv_hidden_sizes", [width])[-1]
    present = [2, batch, attribute(node, "num_heads"), None, None]
    return [Fact(dtype, [batch, length, width]), Fact(dtype, present)]


@infers(*_microsoft("GroupQueryAttention"))
def group_query_attention(node: ir.Node, symbols: Symbols) -> list[Fact]:
    query = operand(node)
    heads, shared = attribute(node, "num_heads"), attribute(node, "kv_num_heads")
    batch, length, width = _sizes(query, 3)
    packed_heads = heads if input_at(node, 1) else heads + 2 * shared
    size = None if width is None else exact_quotient(width, packed_heads)
    present = Fact((input_at(node, 3) or query).dtype, [batch, shared, None, size])
    return [Fact(query.dtype, [batch, length, size and size * heads]), present, present]


@infers(*_microsoft("MultiHeadAttention"))
def multi_head_attention(node: ir.Node, symbols: Symbols) -> list[Fact]:
    query, heads = operand(node), attribute(node, "num_heads")
    batch, length, *_ = _sizes(query, 3)
    values, width = dims(input_at(node, 2)), None
    if values is not None:
        width = values[-1] * (heads if len(values) == 4 else 1)
    present = Fact(query.dtype, [batch, heads, None, None])
    return [Fact(query.dtype, [batch, length, width]), present, present, present]
