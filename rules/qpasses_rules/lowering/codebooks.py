"""MatMulBnb4, whose 4-bit codes stand for unevenly spaced numbers, as in bitsandbytes."""

from itertools import product

import numpy as np
from onnx_ir import DataType, Value

from qpasses.graph.operators import attribute, operand
from qpasses.ops import MICROSOFT
from qpasses.rewrite import ROUNDING, Builder, Const, any_of, known, lowering, require

_FP4_SIZES = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
_FP4 = (*_FP4_SIZES, *-_FP4_SIZES)
_NF4 = (
    -1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0,
)  # fmt: skip
_CODEBOOKS = {0: _FP4, 1: _NF4}


@lowering(any_of(f"{MICROSOFT}.MatMulBnb4"), numerics=ROUNDING)
def lower_matmul_bnb4(b: Builder, x: Value) -> Value:
    """MatMulBnb4 is MatMul with a weight that is looked up, a byte at a time, and scaled.

    Each byte holds two codes, the first in its high bits. The blocks run through the transposed
    weight from end to end, and each is scaled by its largest magnitude.
    """
    b.ignore("training_mode")
    codebook = _CODEBOOKS.get(attribute(b.root, "quant_type"), ())
    require(codebook and attribute(b.root, "transB", 1), "the weight is in an unknown form")
    largest = known(Const.of(operand(b.root, 2)), "the scales are not constant")
    depth, columns, block = (attribute(b.root, name) for name in ("K", "N", "block_size"))
    pairs = b.constant(np.array([*product(codebook, repeat=2)]), largest.dtype)
    numbers = b.Gather(pairs, b.Cast(operand(b.root, 1), to=DataType.INT32))
    missing = largest.size * block // 2 - (depth * columns + 1) // 2
    if missing:
        numbers = b.Pad(numbers, pads=[0, 0, missing, 0])
    weight = b.Mul(b.Reshape(numbers, [-1, block]), largest.array.reshape(-1, 1))
    if largest.size * block > depth * columns:
        weight = b.Slice(b.Reshape(weight, [-1]), [0], [depth * columns])
    return b.MatMul(x, b.Transpose(b.Reshape(weight, [columns, depth]), perm=[1, 0]))
