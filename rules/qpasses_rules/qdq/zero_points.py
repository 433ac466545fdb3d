"""Zero points that say nothing."""

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import operand, operator
from qpasses.graph.quantization import DEQUANTIZE, QUANTIZE
from qpasses.graph.sizes import dims
from qpasses.ops import MICROSOFT
from qpasses.rewrite import EXACT, Array, Builder, Const, QuantParams, any_of, require, rule

# The operators whose zero points are optional and default to 0, and where those inputs stand.
_ZERO_POINT_POSITIONS = {
    "MatMulInteger": (2, 3),
    "ConvInteger": (2, 3),
    f"{MICROSOFT}.MatMulIntegerToFloat": (4, 5),
    f"{MICROSOFT}.DynamicQuantizeMatMul": (3,),
}


def is_zero(zero_point: Value | None) -> bool:
    constant = Const.of(zero_point)
    return constant is not None and constant.is_all(0)


def unless_zero(zero_point: Value | None) -> Value | None:
    return None if is_zero(zero_point) else zero_point


def default_zero_point(node: Node, dtype: DataType) -> Array:
    """What an absent zero point stands for: a quantizer's has the shape of its scale."""
    shape = dims(operand(node, 1)) if operator(node) in QUANTIZE + DEQUANTIZE else ()
    sizes = tuple(size for size in shape or () if isinstance(size, int))
    require(sizes == shape, "the shape of the scale is not fixed")
    return np.zeros(sizes, dtype.numpy())


@rule(any_of(*_ZERO_POINT_POSITIONS), numerics=EXACT)
def fold_symmetric_zero_points(b: Builder) -> Value:
    """Drop the zero points of an integer matmul or convolution that equal the default.

    The default is 0 for every type: uint8 with 128 is symmetric too, but dropping it without
    shifting the data would change every value.
    """
    positions = _ZERO_POINT_POSITIONS[operator(b.root)]
    inputs = [
        None if position in positions and is_zero(value) else value
        for position, value in enumerate(b.root.inputs)
    ]
    require(inputs != list(b.root.inputs), "no zero point is a constant 0")
    return b.like_root(*inputs)


@rule(any_of(*QUANTIZE, *DEQUANTIZE), numerics=EXACT)
def drop_default_zero_points(b: Builder, x: Value) -> Value:
    """Drop the zero point of a QuantizeLinear or DequantizeLinear that is all 0.

    A QuantizeLinear takes its result type from the zero point, so only a uint8 one may go.
    onnxruntime needs zero points to find some of its fusions: this is for other runtimes.
    """
    params = QuantParams.of(b.root)
    require(is_zero(params.zero_point), "the zero point is not a constant 0")
    states_type = operator(b.root) in QUANTIZE and b.root.outputs[0].dtype != DataType.UINT8
    require(not states_type, "the zero point states the type of the codes")
    return b.like_root(x, params.scale)
