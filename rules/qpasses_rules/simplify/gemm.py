"""Float matrix products that a Gemm does in one node."""

from onnx_ir import DataType, Value

from qpasses.graph.layout import RESHAPING, permutation
from qpasses.graph.operators import attribute, input_at, operand, producer
from qpasses.graph.sizes import rank
from qpasses.graph.structure import is_read_once
from qpasses.rewrite import ROUNDING, Builder, Dequantized, require, rule
from qpasses_rules.common.shapes import keeps_shape

_GEMM_TYPES = (DataType.FLOAT, DataType.DOUBLE, DataType.FLOAT16)


def _is_quantized(value: Value | None) -> bool:
    while moved := producer(value, *RESHAPING, "Transpose"):
        value = operand(moved)
    return Dequantized.of(value) is not None


@rule(lambda op, x, y, bias: op.Add(op.MatMul(x, y, _outputs=["product"]), bias), numerics=ROUNDING)
def matmul_add_to_gemm(b: Builder, x: Value, y: Value, bias: Value, product: Value) -> Value:
    """Add the bias of a float matrix product in a Gemm."""
    require(rank(x) == rank(y) == 2, "an operand is not known to be a matrix")
    require(x.dtype in _GEMM_TYPES, "runtimes have no Gemm for the type")
    require(not any(map(_is_quantized, (x, y, bias))), "the product is quantized")
    require(is_read_once(product), "the product has other readers")
    require(keeps_shape(b, product), "the bias may broadcast the product")
    return b.Gemm(x, y, bias)


@rule(
    lambda op, x, y: op.Gemm(op.Transpose(x), y, _allow_other_inputs=True),
    lambda op, x, y: op.Gemm(x, op.Transpose(y), _allow_other_inputs=True),
    numerics=ROUNDING,
)
def transpose_into_gemm(b: Builder, x: Value, y: Value) -> Value:
    """Let a float Gemm transpose its own operand."""
    position = 0 if x is not b.root.inputs[0] else 1
    transpose, flag = producer(b.root.inputs[position], "Transpose"), ("transA", "transB")[position]
    require(not _is_quantized(x) and not _is_quantized(y), "the product is quantized")
    require(transpose and permutation(transpose) == [1, 0], "it does not swap two axes")
    return b.like_root(x, y, input_at(b.root, 2), **{flag: 1 - attribute(b.root, flag)})
