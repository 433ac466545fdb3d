"""Weights with a scale for each block of rows, as MatMulNBits takes them."""

from typing import ClassVar

import numpy as np
from onnx_ir import Value

from qpasses.ops import MICROSOFT
from qpasses.rewrite import Array, Builder
from qpasses_rules.quantize.costs import Costs
from qpasses_rules.quantize.grids import peaks_of
from qpasses_rules.quantize.schemes.scheme import Scheme, with_bias
from qpasses_rules.quantize.weights import Codes, HessianFactors, in_blocks

BLOCK_MATMUL = f"{MICROSOFT}.MatMulNBits"
INT8_ACCURACY = 4


class WeightOnly(Scheme):
    """The activation stays float."""

    kind = "{bits}-bit blocks"
    accuracy_level: ClassVar[int | None] = None

    def round(self, weight: Array, hessian: HessianFactors | None = None) -> Codes:
        if not self.block:  # A table has a scale for each of its rows.
            return super().round(weight, hessian)
        return in_blocks(weight, self.bits, self.block, hessian)

    def activation(self, x: Array) -> Array:
        """Give the activation as the kernel multiplies it."""
        return x

    def reference(self, x: Array, codes: Codes) -> Array:
        return np.asarray(self.activation(x) @ codes.real())

    def emit(self, b: Builder, x: Value, codes: Codes, bias: Array | None) -> Value:
        depth, columns = codes.codes.shape
        y = b.op(
            BLOCK_MATMUL, x, codes.packed(self.bits), codes.scales.T,
            K=depth, N=columns, bits=self.bits, block_size=self.block,
            accuracy_level=self.accuracy_level,
        )  # fmt: skip
        return with_bias(b, y, bias)

    def activation_cost(self, costs: Costs, rows: float, depth: int) -> float:
        return 0

    def product_cost(self, costs: Costs, rows: float, depth: int, columns: int) -> float:
        return costs.block_product(rows, depth, columns, self.bits, self.block)


class IntegerBlocks(WeightOnly):
    """The kernel rounds each block of each row to int8, and multiplies in integers."""

    accuracy_level = INT8_ACCURACY

    def activation(self, x: Array) -> Array:
        depth = x.shape[-1]
        padded = np.pad(x.reshape(-1, depth), [(0, 0), (0, -depth % self.block)])
        blocks = padded.reshape(-1, self.block)
        steps = peaks_of(blocks) / 127
        real: Array = (np.rint(blocks / steps) * steps).reshape(padded.shape)
        return real[:, :depth].reshape(x.shape)
