"""The fused embedding layer of BERT."""

from collections.abc import Callable, Sequence

from onnx_ir import DataType, Value

from qpasses.graph.operators import input_at, operand
from qpasses.ops import MICROSOFT
from qpasses.rewrite import ROUNDING, Builder, any_of, lowering
from qpasses_rules.lowering.normalization import normalize
from qpasses_rules.lowering.operands import Coded, dequantize

# Where the tensors stand among the inputs, and how far on QEmbed has their parameters.
_WORDS, _POSITIONS, _SEGMENTS, _GAMMA, _BETA, _MASK = range(2, 8)
_TO_SCALE, _TO_ZERO_POINT = 6, 11


@lowering(any_of(f"{MICROSOFT}.EmbedLayerNormalization"), numerics=ROUNDING)
def lower_embedding(b: Builder) -> Sequence[Value]:
    """EmbedLayerNormalization normalizes the sum of a word, a position and a segment embedding.

    Its second output counts the ones in each row of the mask, and is 0 without a mask.
    """
    b.ignore("mask_index_type")  # The kernel does.
    return _embed(b, input_at(b.root, 8), lambda values, _: values)


@lowering(any_of(f"{MICROSOFT}.QEmbedLayerNormalization"), numerics=ROUNDING)
def lower_quantized_embedding(b: Builder) -> Sequence[Value]:
    """QEmbedLayerNormalization is the same on five quantized tensors.

    Rows are gathered first, so no table is dequantized whole.
    """

    def real(codes: Value, position: int) -> Value:
        scale = operand(b.root, position + _TO_SCALE)
        return dequantize(b, Coded(codes, scale, input_at(b.root, position + _TO_ZERO_POINT)))

    return _embed(b, None, real)


def _embed(
    b: Builder, positions: Value | None, real: Callable[[Value, int], Value]
) -> Sequence[Value]:
    def rows(table: int, indices: Value) -> Value:
        return real(b.Gather(operand(b.root, table), indices), table)

    words = operand(b.root)
    if positions is None:
        positions = b.Range(0, b.Gather(b.Shape(words), 1), 1)
    total = b.Add(rows(_WORDS, words), rows(_POSITIONS, positions))
    if (segments := input_at(b.root, 1)) is not None:
        total = b.Add(total, rows(_SEGMENTS, segments))
    gamma, beta = (real(operand(b.root, position), position) for position in (_GAMMA, _BETA))
    return normalize(b, total, gamma, beta), _lengths(b, words), total


def _lengths(b: Builder, words: Value) -> Value:
    mask = input_at(b.root, _MASK)
    ones = b.Mul(words, 0) if mask is None else b.Cast(b.Equal(mask, 1), to=DataType.INT32)
    return b.ReduceSum(ones, axes=[1], keepdims=0)
