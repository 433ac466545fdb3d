"""A convolution as an integer matmul, whose rows are its windows."""

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import attribute, operand
from qpasses.graph.quantization import flipped
from qpasses.graph.sizes import static_dims
from qpasses.rewrite import Array, Builder, Const, known, require
from qpasses_rules.common.windows import Windows
from qpasses_rules.targets.onnxruntime.channels import ScaleProduct
from qpasses_rules.targets.onnxruntime.kernels.projections import MATMUL_TO_FLOAT

WIDE = 32
"""With fewer channels than this, moving the data costs more than the matmul saves."""


def is_dense(conv: Node) -> bool:
    shape = static_dims(operand(conv, 1))
    return attribute(conv, "group") == 1 and shape is not None and min(shape[:2]) >= WIDE


def conv_as_matmul(
    b: Builder, conv: Node, x: Value, w: Const, zx: Value | None, zw: Const | None,
    scale: ScaleProduct,
) -> Value:  # fmt: skip
    """The scaled sums of a convolution with the attributes of `conv`, without its bias."""
    filters, channels, *kernel = w.shape
    require(is_dense(conv), "the convolution has groups or few channels")
    require(x.dtype == DataType.UINT8, "the input is not uint8")
    windows = known(Windows.of(conv, tuple(kernel)), "the padding depends on the input's size")
    spatial = range(2, len(w.shape))
    rows = windows.rows(b, windows.padded(b, x, fill=zx), channels)
    matrix = _unsigned(w.array).transpose(*spatial, 1, 0).reshape(-1, filters)
    zero = _unsigned(zw.array if zw else np.zeros((), w.dtype.numpy()))
    y = b.op(MATMUL_TO_FLOAT, rows, matrix, scale.activation, scale.weight_operand(b), zx, zero)
    return windows.channels_first(b, y)


def _unsigned(codes: Array) -> Array:
    return flipped(codes) if codes.dtype == np.int8 else codes
