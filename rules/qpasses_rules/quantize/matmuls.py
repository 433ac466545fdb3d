"""Matmuls and embedding tables, in the forms that the plan gives them."""

import numpy as np
from onnx_ir import DataType, Value

from qpasses.graph.operators import attribute
from qpasses.graph.sizes import rank
from qpasses.ops import MICROSOFT
from qpasses.planning.problem import PLAN
from qpasses.rewrite import LOSSY, Array, Builder, Option, any_of, known, rule
from qpasses_rules.quantize.forms import Activation
from qpasses_rules.quantize.layers import UNPLANNED, Linear, Lookup, name_after, planned
from qpasses_rules.quantize.recipes import (
    LEAST_PEAK,
    TOKEN_GRID,
    Intake,
    LookupRecipe,
    MatMulRecipe,
)
from qpasses_rules.quantize.statements import state
from qpasses_rules.quantize.weights import Codes

INTEGER_MATMUL = f"{MICROSOFT}.MatMulIntegerToFloat"
DYNAMIC_MATMUL = f"{MICROSOFT}.DynamicQuantizeMatMul"
INT8_ACCURACY = 4

WEIGHTS = Option(
    "weights",
    "int8: no 4-bit weights; int4: the smallest model within the budget, not the fastest",
    choices=["int8", "int4"],
    commands=["quantize"],
)


@rule(any_of("MatMul", "Gemm"), numerics=LOSSY, when=PLAN, options=[WEIGHTS])
def quantize_matmul(b: Builder, x: Value) -> Value:
    """Round the weight of a MatMul or Gemm, and its activation, as `quantize` has planned.

    The activation may first be centred, smoothed and rotated, all of which the weight undoes.
    A bias puts back the mean that the shift and the rounding of the weight took away.
    """
    layer = known(Linear.of(b.root), UNPLANNED)
    recipe = known(planned(b, MatMulRecipe), UNPLANNED)
    intake, rounded = recipe.intake, recipe.rounded(layer.weight)
    beta = np.float32(attribute(b.root, "beta", 1))
    offsets, mixer = intake.conditioner.apart(b)

    def result(x: Array, *terms: Array) -> Array:
        codes, bias = rounded.fetch()
        centered, addends = sum(terms[: len(offsets)], x), terms[len(offsets) :]
        product = intake.product(mixer.activation(centered), codes)
        return np.asarray(product + (0 if bias is None else bias) + beta * sum(addends), np.float32)

    product = (
        integer_product if recipe.has_contrib or intake.form.block else _product_of_dequantized
    )
    y = product(b, mixer.build(b, b.Add(x, *offsets) if offsets else x), intake, *rounded.fetch())
    if layer.addend is not None:
        y = b.Add(y, layer.addend if beta == 1 else b.Mul(layer.addend, beta))
    state(b, result, x, *offsets, *filter(None, [layer.addend]))
    name_after(b, layer.node)
    return y


def integer_product(
    b: Builder, x: Value, intake: Intake, codes: Codes, bias: Array | None
) -> Value:
    form, weight, scales = intake.form, codes.codes, codes.scales[0]
    if grid := intake.grid:
        parameters = grid.scale, scales, grid.zero_point, None, bias
        return b.op(INTEGER_MATMUL, grid.quantize(b, x), weight, *parameters)
    if form.activation == Activation.DYNAMIC:
        return b.op(DYNAMIC_MATMUL, x, weight, scales, None, bias)
    if form.activation == Activation.PER_TOKEN:
        peaks = b.Max(b.ReduceMax(b.Abs(x), axes=[-1]), LEAST_PEAK)
        tokens = TOKEN_GRID.quantize(b, b.Mul(x, b.Reciprocal(peaks)))
        parameters = TOKEN_GRID.scale, scales, TOKEN_GRID.zero_point, None, None
        y = b.Mul(b.op(INTEGER_MATMUL, tokens, weight, *parameters), peaks)
    else:
        y = b.op(
            f"{MICROSOFT}.MatMulNBits",
            *(x, codes.packed(form.bits), codes.scales.T),
            K=weight.shape[0],
            N=weight.shape[1],
            bits=form.bits,
            block_size=form.block,
            accuracy_level=INT8_ACCURACY if form.activation == Activation.PER_BLOCK else None,
        )
    return y if bias is None else b.Add(y, bias)


def _product_of_dequantized(
    b: Builder, x: Value, intake: Intake, codes: Codes, bias: Array | None
) -> Value:
    assert intake.grid is not None
    scales = codes.scales[0]
    weight = b.DequantizeLinear(codes.codes, scales, np.zeros(len(scales), np.int8), axis=1)
    y = b.MatMul(intake.grid.dequantize(b, intake.grid.quantize(b, x)), weight)
    return y if bias is None else b.Add(y, bias)


@rule(lambda op, table, indices: op.Gather(table, indices), numerics=LOSSY, when=PLAN)
def quantize_table(b: Builder, indices: Value) -> Value:
    """Store an embedding table as codes, and dequantize only the rows that are looked up.

    A table that is also the weight of the model's head is read from the head's own codes.
    """
    lookup = known(Lookup.of(b.root), UNPLANNED)
    recipe = known(planned(b, LookupRecipe), UNPLANNED)
    intake, rounded = recipe.head.intake, recipe.head.rounded(lambda: lookup.table.tensor.numpy().T)

    def result(indices: Array) -> Array:
        codes, _ = rounded.fetch()
        rows = intake.conditioner.original_columns(codes.real(indices.ravel()).T)
        return rows.reshape(*indices.shape, len(codes.codes))

    b.state(result, indices)
    axes, (codes, _) = rank(indices) or 0, rounded.fetch()
    if intake.form.block:
        rows = _unpacked_rows(b, indices, codes, intake.form.bits)
    else:
        if recipe.is_shared:
            picked = b.Gather(codes.codes, indices, axis=1)
            picked = b.Transpose(picked, perm=[*range(1, axes + 1), 0])
        else:
            picked = b.Gather(codes.codes.T, indices)
        rows = b.Mul(b.Cast(picked, to=DataType.FLOAT), b.Gather(codes.scales.T, indices))
    rows = intake.conditioner.build_original_columns(b, rows)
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
