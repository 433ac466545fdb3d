"""A tied head: the logits are a float activation times the quantized embedding table."""

from dataclasses import replace
from math import prod

import numpy as np
from onnx_ir import DataType, Value

from qpasses.graph.layout import permutation
from qpasses.graph.quantization import flipped
from qpasses.graph.sizes import static_dims
from qpasses.graph.structure import use_count
from qpasses.ops import MICROSOFT
from qpasses.rewrite import (
    EXACT,
    ROUNDING,
    Builder,
    Const,
    Dequantized,
    Pattern,
    SubPattern,
    either,
    require,
    rule,
)
from qpasses_rules.lowering.quantizers import dequantize_by_arithmetic
from qpasses_rules.qdq.zero_points import unless_zero
from qpasses_rules.targets.onnxruntime.analysis.node_units import (
    EIGHT_BIT,
    is_weight_only,
)
from qpasses_rules.targets.onnxruntime.analysis.saturation import SAFE_CODES
from qpasses_rules.targets.onnxruntime.kernels.projections import MATMUL_TO_FLOAT
from qpasses_rules.targets.onnxruntime.node_units.weights import LARGE

_FEW_ROWS = 8
"""Up to here the time goes into reading the table, so the size of its elements decides."""
_SMALLEST_TABLE = 2**18
_LARGEST_FOLDED_TABLE = 150_000_000
"""While it folds a table to floats, onnxruntime holds some sixteen bytes for each code."""
_FIRST_OPSET_WITH_XOR = 18

_PLACES = SAFE_CODES ** np.arange(4, dtype=np.int32).reshape(4, 1)
_ZERO_DIGIT = SAFE_CODES // 2
_STEPS_IN_NORM = 2**26
_LEAST_NORM = 2.0**-60
"""The squares of smaller numbers underflow."""


def _dequantize(op: Pattern, codes: Pattern) -> Pattern:
    return op.DequantizeLinear(codes, _allow_other_inputs=True, _outputs=["real"])


class TransposedTable(SubPattern):
    """A matrix of stored codes that is dequantized and transposed, in either order."""

    table: Const
    real: Dequantized

    @staticmethod
    def pattern(op: Pattern, table: Pattern) -> Pattern:
        return either(_dequantize(op, op.Transpose(table)), op.Transpose(_dequantize(op, table)))

    def holds(self) -> bool:
        is_fixed = all(map(Const.of, filter(None, self.real.node.inputs[1:])))
        (transpose,) = set(self.nodes) - {self.real.node}
        return is_fixed and permutation(transpose) == [1, 0]

    @property
    def is_transposed_first(self) -> bool:
        return self.real.value is self.value

    @property
    def has_column_scales(self) -> bool:
        params, word_axis = self.real.params, 1 if self.is_transposed_first else 0
        return params.per_tensor or (not params.block_size and params.axis % 2 == word_axis)


@rule(lambda op, x, weight: op.MatMul(x, weight), numerics=ROUNDING)
def tied_head_in_integers(b: Builder, x: Value, weight: TransposedTable) -> Value:
    """Multiply a few float rows with a quantized embedding table in integers, to float precision.

    A token's time goes into reading the table, and its codes are a quarter of its floats. The
    activation is not rounded to 8 bits: each row goes through the kernel as four rows of digits.
    That is four times the arithmetic, so an If leaves a prompt's many rows to the float product.
    """
    table, shape = weight.table, static_dims(x)
    require(x.dtype == DataType.FLOAT and table.dtype in EIGHT_BIT, "it is not float32 by 8 bits")
    _require_float_product(b, weight)
    require(weight.has_column_scales, "a column has several scales")
    require(table.size >= _SMALLEST_TABLE, "the table is small")
    few = _FEW_ROWS * table.shape[1]
    if shape is not None:
        require(prod(shape) <= few, "there are many rows")
        return _product_of_digits(b, x, weight)
    return b.If(
        b.Less(b.Size(x), few + 1),
        then_branch=b.subgraph(lambda: [_product_of_digits(b, x, weight)]),
        else_branch=b.subgraph(lambda: [_product_of_floats(b, x, weight)]),
    )


@rule(lambda op, x, weight: op.MatMul(x, weight), numerics=EXACT)
def dequantize_tied_head_at_load(b: Builder, x: Value, weight: TransposedTable) -> Value:
    """Dequantize by arithmetic an embedding table that a float MatMul reads transposed.

    onnxruntime then does it once, at load, and packs the result. The file keeps the codes, once.
    `dequantize_weight_at_load` does the same for a table with several scales.
    """
    _require_float_product(b, weight)
    require(weight.real.params.per_tensor, "the scale is not per tensor")
    is_folded = LARGE <= weight.table.size <= _LARGEST_FOLDED_TABLE
    require(is_folded, "the table is too small or too large to fold")
    columns = b.Transpose(weight.table, perm=[1, 0])
    real = dequantize_by_arithmetic(b, columns, weight.real.params)
    return b.MatMul(x, b.cast(real, x.dtype or DataType.FLOAT))


def _require_float_product(b: Builder, weight: TransposedTable) -> None:
    """onnxruntime makes a MatMulNBits of the head, unless the embedding shares its scale."""
    require(is_weight_only(b.root), "the activation is quantized")
    is_fused = weight.is_transposed_first and use_count(weight.real.params.scale) == 1
    require(not is_fused, "onnxruntime has a kernel for it")


def _product_of_floats(b: Builder, x: Value, weight: TransposedTable) -> Value:
    """Multiply with floats that onnxruntime computes at load, unless there are too many."""
    if weight.table.size > _LARGEST_FOLDED_TABLE:
        # With a MatMul here onnxruntime would round the activation to 8 bits, or fail to load.
        rows = b.dequantize(weight.table, replace(weight.real.params, axis=0))
        return b.op(f"{MICROSOFT}.FusedMatMul", x, rows, transB=1)
    columns, params = b.Transpose(weight.table, perm=[1, 0]), replace(weight.real.params, axis=1)
    if not params.per_tensor:
        return b.MatMul(x, dequantize_by_arithmetic(b, columns, params))
    # With the scale on the other operand, there is one copy of the table less to fold.
    steps, zero_point = b.Cast(columns, to=DataType.FLOAT), unless_zero(params.zero_point)
    if zero_point is not None:
        steps = b.Sub(steps, b.Cast(zero_point, to=DataType.FLOAT))
    return b.MatMul(b.Mul(x, params.scale), steps)


def _product_of_digits(b: Builder, x: Value, weight: TransposedTable) -> Value:
    """Write each row in fixed point, multiply its digits, and add up the products by place.

    The digits have seven bits, so that the kernel cannot saturate on any processor. A step is a
    fraction of the row's norm, which bounds every element and is NaN if one of them is.
    """
    rows = b.Unsqueeze(x, axes=[-2])
    step = b.Div(b.Add(b.ReduceL2(rows, axes=[-1]), _LEAST_NORM), _STEPS_IN_NORM)
    steps = b.Cast(b.Round(b.Div(rows, step)), to=DataType.INT32)
    shifted = b.Div(b.Add(steps, int(_ZERO_DIGIT * _PLACES.sum())), _PLACES)
    digits = b.Cast(b.Mod(shifted, SAFE_CODES), to=DataType.UINT8)
    codes, zero_point = _signed_columns(b, weight)
    parameters = np.float32(1), weight.real.params.scale, np.uint8(_ZERO_DIGIT), zero_point
    products = b.op(MATMUL_TO_FLOAT, digits, codes, *parameters)
    worth = b.Mul(step, _PLACES.T.astype(np.float32))
    return b.Squeeze(b.MatMul(worth, products), axes=[-2])


def _signed_columns(b: Builder, weight: TransposedTable) -> tuple[Value, Value | None]:
    """Give the transposed codes and their zero point, as int8 if the opset can flip a bit.

    That kernel is the quicker one, and onnxruntime converts the table at load.
    """
    codes, params = b.Transpose(weight.table, perm=[1, 0]), weight.real.params
    if codes.dtype == DataType.INT8 or b.opset < _FIRST_OPSET_WITH_XOR:
        return codes, params.zero_point
    zero_point = np.zeros(static_dims(params.scale) or (), np.uint8)
    if stated := Const.of(params.zero_point):
        zero_point = stated.array
    return b.Cast(b.BitwiseXor(codes, 128), to=DataType.INT8), b.constant(flipped(zero_point))
