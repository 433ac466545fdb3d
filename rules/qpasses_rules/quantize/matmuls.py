"""Matmuls and embedding tables, in the schemes that the plan gives them."""

from functools import cache

import numpy as np
from onnx_ir import DataType, Value

from qpasses.graph.operators import attribute
from qpasses.graph.sizes import rank
from qpasses.quantization.problem import PLAN
from qpasses.rewrite import LOSSY, Array, Builder, Option, any_of, known, rule
from qpasses_rules.quantize.layers import (
    UNPLANNED,
    Linear,
    Lookup,
    name_after,
    planned,
    swap_last_axes,
)
from qpasses_rules.quantize.recipes import LookupRecipe, MatMulRecipe
from qpasses_rules.quantize.statements import state, stated_bias
from qpasses_rules.quantize.weights import Codes

WEIGHTS = Option(
    "weights",
    "int8: no 4-bit weights; int4: the smallest model within the budget, not the fastest",
    choices=["int8", "int4"],
    commands=["quantize"],
)


@rule(any_of("MatMul", "Gemm"), numerics=LOSSY, when=PLAN, options=[WEIGHTS])
def quantize_matmul(b: Builder) -> Value:
    """Round the weight of a MatMul or Gemm, and its activation, as `quantize` has planned.

    The activation may first be centred, smoothed and rotated, all of which the weight undoes.
    Bias correction puts back the mean that the shift and the weight's rounding took away.
    """
    layer = known(Linear.of(b.root), UNPLANNED)
    recipe = known(planned(b, MatMulRecipe), UNPLANNED)
    quantizer, rounded = recipe.quantizer, recipe.rounded(layer.weight)
    beta = np.float32(attribute(b.root, "beta", 1))
    offsets, mixer = quantizer.conditioner.apart(b)

    bias = cache(lambda: stated_bias(*rounded.fetch(), quantizer, layer.weight()))

    reads_columns, writes_columns, axes = (
        layer.reads_columns,
        layer.writes_columns,
        layer.added_axes,
    )

    def arranged(rows: Array) -> Array:
        return (rows.swapaxes(-1, -2) if writes_columns else rows)[(None,) * axes]

    def result(x: Array, *terms: Array) -> Array:
        centered = sum(terms[: len(offsets)], x.swapaxes(-1, -2) if reads_columns else x)
        product = quantizer.scheme.reference(mixer.activation(centered), rounded.fetch()[0])
        return np.asarray(
            arranged(product + bias()) + beta * sum(terms[len(offsets) :]), np.float32
        )

    axes_of_x = rank(layer.x) or 2
    x = swap_last_axes(b, layer.x, axes_of_x) if reads_columns else layer.x
    conditioned = mixer.build(b, b.Add(x, *offsets) if offsets else x)
    y = quantizer.scheme.emit(b, conditioned, *rounded.fetch())
    y = swap_last_axes(b, y, axes_of_x) if writes_columns else y
    y = b.Unsqueeze(y, axes=[*range(axes)]) if axes else y
    if layer.addend is not None:
        y = b.Add(y, layer.addend if beta == 1 else b.Mul(layer.addend, beta))
    state(b, result, layer.x, *offsets, *filter(None, [layer.addend]), arranged=arranged)
    name_after(b, layer.node)
    return y


@rule(lambda op, table, indices: op.Gather(table, indices), numerics=LOSSY, when=PLAN)
def quantize_table(b: Builder, indices: Value) -> Value:
    """Store an embedding table as codes, and dequantize only the rows that are looked up.

    A table that is also the weight of the model's head is read from the head's own codes.
    """
    lookup = known(Lookup.of(b.root), UNPLANNED)
    recipe = known(planned(b, LookupRecipe), UNPLANNED)
    quantizer, rounded = (
        recipe.head.quantizer,
        recipe.head.rounded(lambda: lookup.table.tensor.numpy().T),
    )

    def result(indices: Array) -> Array:
        codes, _ = rounded.fetch()
        rows = quantizer.conditioner.original_columns(codes.real(indices.ravel()).T)
        return rows.reshape(*indices.shape, len(codes.codes))

    b.state(result, indices)
    axes, (codes, _) = rank(indices) or 0, rounded.fetch()
    if quantizer.scheme.block:
        rows = _unpacked_rows(b, indices, codes, quantizer.scheme.bits)
    else:
        if recipe.is_shared:
            picked = b.Gather(codes.codes, indices, axis=1)
            picked = b.Transpose(picked, perm=[*range(1, axes + 1), 0])
        else:
            picked = b.Gather(codes.codes.T, indices)
        rows = b.Mul(b.Cast(picked, to=DataType.FLOAT), b.Gather(codes.scales.T, indices))
    rows = quantizer.conditioner.build_original_columns(b, rows)
    name_after(b, lookup.node)
    return rows


def _unpacked_rows(b: Builder, indices: Value, codes: Codes, bits: int) -> Value:
    """Look rows up in the bytes that MatMulNBits reads."""
    leading, depth = [0] * (rank(indices) or 0), len(codes.codes)
    fields = b.Cast(b.Gather(codes.packed(bits), indices), to=DataType.FLOAT)
    if bits == 4:
        fields = b.Unsqueeze(fields, axes=[-1])
        high = b.Floor(b.Mul(fields, 1 / 16))
        pairs = b.Concat(b.Sub(fields, b.Mul(high, 16)), high, axis=-1)
        fields = b.Reshape(pairs, [*leading, 0, codes.block])
    scales = b.Unsqueeze(b.Gather(codes.scales.T, indices), axes=[-1])
    real = b.Mul(b.Sub(fields, 2 ** (bits - 1)), scales)
    rows = b.Reshape(real, [*leading, len(codes.scales) * codes.block])
    return b.Slice(rows, [0], [depth], [-1]) if depth % codes.block else rows
