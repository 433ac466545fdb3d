"""Quicker forms of elementwise operators."""

from onnx_ir import DataType, Value

from qpasses.graph.operators import MICROSOFT, operator
from qpasses.rewrite import EXACT, ROUNDING, Builder, Const, Dequantized, require, rule
from qpasses_rules.fusion.projections import Projection


@rule(lambda op, x, exponent: op.Pow(x, exponent), numerics=EXACT)
def square_as_product(b: Builder, x: Value, exponent: Const) -> Value:
    """Square with Mul, whose kernel is vectorized and computes the same product as Pow's."""
    require(not exponent.shape and exponent.is_all(2), "the exponent is not the number 2")
    require(x.dtype == DataType.FLOAT, "the type is not float32")
    readers = {operator(node) for node in b.root.successors()}
    require("ReduceMean" not in readers, "onnxruntime may fuse it into a normalization")
    require(not Dequantized.of(x), "the product would become a quantized operator")
    return b.Mul(x, x)


@rule(
    lambda op, projection, bias: op.BiasGelu(projection, bias, _domain=MICROSOFT),
    lambda op, projection, bias: op.FastGelu(projection, bias, _domain=MICROSOFT),
    numerics=ROUNDING,
)
def gelu_bias_into_projection(b: Builder, projection: Projection, bias: Value) -> Value:
    """Let a fused integer matmul add the bias of the GELU after it, which takes a pass to do so."""
    require(projection.channels.fit(bias), "the addend is not per column")
    gelu = "Gelu" if b.root.op_type == "BiasGelu" else "FastGelu"
    return b.op(f"{MICROSOFT}.{gelu}", projection.plus(b, bias))
