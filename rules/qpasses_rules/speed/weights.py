"""The quantized weights of layers that run in float."""

from onnx_ir import Node, Value

from qpasses.analysis.units import dequantizer, quantizer
from qpasses.graph.operators import operand, operator
from qpasses.graph.quantization import DEQUANTIZE
from qpasses.rewrite import (
    EXACT,
    Builder,
    Const,
    Dequantized,
    any_of,
    require,
    rule,
)
from qpasses_rules.speed.layers import feeds_float_matmul, in_arithmetic

LARGE = 1024
"""Below this many elements the form of a weight makes no difference to the time."""

_FLOAT_LAYERS = ("Conv", "ConvTranspose", "GRU", "Gemm", "LSTM", "RNN")


@rule(any_of(*DEQUANTIZE), numerics=EXACT)
def dequantize_weight_at_load(b: Builder, x: Const) -> Value:
    """Dequantize by arithmetic the weight of a layer that runs in float.

    onnxruntime runs a DequantizeLinear on every call, but folds Cast, Sub and Mul at load and then
    packs the weight for its kernel. The file keeps the codes. A weight that goes straight into a
    MatMul is left alone, since onnxruntime has a kernel for that.
    """
    weight = Dequantized.of(b.root.outputs[0])
    assert weight is not None
    require(x.dtype.is_integer() and x.size >= LARGE, "it is not a large integer weight")
    require(all(map(Const.of, filter(None, b.root.inputs))), "a parameter is not constant")
    readers = weight.value.consumers()
    require(readers and all(map(_stays_in_float, readers)), "a reader may run in integers")
    return in_arithmetic(b, weight)


def _stays_in_float(layer: Node) -> bool:
    """Between two quantizers onnxruntime would quantize a float weight afresh."""
    if operator(layer) == "Transpose":
        return feeds_float_matmul(layer.outputs[0])
    if operator(layer) not in _FLOAT_LAYERS:
        return False
    x, is_gemm = dequantizer(operand(layer)), layer.op_type == "Gemm"
    return not x or not (is_gemm or quantizer(layer.outputs[0]))
