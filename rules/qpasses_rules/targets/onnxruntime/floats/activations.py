"""Quicker forms of activation functions."""

from onnx_ir import DataType, Value

from qpasses.graph.operators import operator
from qpasses.ops import MICROSOFT
from qpasses.rewrite import EXACT, ROUNDING, Builder, Const, Dequantized, Pattern, require, rule
from qpasses_rules.common.gelu import GELU_PATTERNS, Gate, require_gelu
from qpasses_rules.targets.onnxruntime.kernels.projections import Projection


@rule(GELU_PATTERNS, numerics=ROUNDING)
def fuse_overlooked_gelu(b: Builder, x: Value, gate: Gate, half: Const) -> Value:
    """Turn a spelling of GELU that onnxruntime does not know into its own operator, at any opset.

    It knows erf of a Div unless the gate is halved, and tanh with a Pow if `x` is halved.
    """
    require_gelu(b, x, gate, half)
    require(x.dtype == DataType.FLOAT, "the type is not float32")
    readers = {operator(node) for node in x.consumers()}
    if gate.approximate == "none":
        operator_name, is_known = "Gelu", "Div" in readers and x not in b.root.inputs
    else:
        operator_name, is_known = "FastGelu", "Pow" in readers and gate.value in b.root.inputs
    require(not is_known, "onnxruntime fuses this spelling itself")
    return b.op(f"{MICROSOFT}.{operator_name}", x)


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


def _nan_guard(op: Pattern, scores: Pattern, zero: Pattern) -> Pattern:
    weights = op.Softmax(scores, _outputs=["weights"])
    return op.Where(op.IsNaN(weights), zero, weights)


@rule(_nan_guard, numerics=EXACT)
def nan_guard_as_threshold(b: Builder, weights: Value, zero: Const) -> Value:
    """Zero the NaNs of a Softmax in one pass. PyTorch guards fully masked rows of attention so.

    ThresholdedRelu keeps what is above 0, and a Softmax gives nothing else but 0 and NaN.
    """
    require(zero.shape in ((), (1,)) and zero.tensor.tobytes() == bytes(4), "it is no float32 0")
    return b.ThresholdedRelu(weights, alpha=0.0)


@rule(lambda op, x, exponent: op.Pow(x, exponent), numerics=ROUNDING)
def square_as_product(b: Builder, x: Value, exponent: Const) -> Value:
    """Square with Mul, whose kernel is vectorized. On some shapes Pow differs in the last bit."""
    require(not exponent.shape and exponent.is_all(2), "the exponent is not the number 2")
    require(x.dtype == DataType.FLOAT, "the type is not float32")
    readers = {operator(node) for node in b.root.successors()}
    require("ReduceMean" not in readers, "onnxruntime may fuse it into a normalization")
    require(not Dequantized.of(x), "the product would become a quantized operator")
    return b.Mul(x, x)
