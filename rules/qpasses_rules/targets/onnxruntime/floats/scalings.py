"""A factor and a term between two convolutions, as PP-LCNet has after each activation."""

import numpy as np
from onnx_ir import DataType, Value

from qpasses.graph.elementwise import UNARY
from qpasses.graph.operators import operand, producer
from qpasses.graph.sizes import rank, static_size
from qpasses.graph.structure import is_read_once
from qpasses.rewrite import ROUNDING, Builder, Const, require, rule


@rule(
    lambda op, x, factor, term: op.Add(op.Mul(x, factor, _outputs=["product"]), term),
    numerics=ROUNDING,
)
def scaling_as_batch_norm(
    b: Builder, x: Value, factor: Const, term: Const, product: Value
) -> Value:
    """Scale and shift the activation of a float Conv by a BatchNormalization.

    onnxruntime runs that in one pass and in its blocked layout, which it leaves for Mul and Add.
    """
    activation, channels = producer(x, *UNARY, "Clip"), static_size(x, 1) or 0
    conv = producer(operand(activation), "Conv") if activation else None
    is_image = channels and rank(x) == 4 and x.dtype == DataType.FLOAT
    require(is_image and conv and Const.of(conv.inputs[1]), "it follows no float 2-D Conv")
    shapes = {(1,) * (4 - len(constant.shape)) + constant.shape for constant in (factor, term)}
    require(shapes <= {(1, 1, 1, 1), (1, channels, 1, 1)}, "a constant is not per channel")
    require(is_read_once(product), "the product has other readers")
    ones = np.ones(channels, np.float32)
    gain, shift = (constant.array.ravel() * ones for constant in (factor, term))
    return b.BatchNormalization(x, gain, shift, 0 * ones, ones, epsilon=0.0)
