"""Static int8: one calibrated scale, so that a row's result does not depend on its batch."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from onnx_ir import Value

from qpasses.ops import MICROSOFT
from qpasses.quantization.problem import Statistics
from qpasses.rewrite import Array, Builder
from qpasses_rules.quantize.conditioning import Conditioner
from qpasses_rules.quantize.grids import Grid
from qpasses_rules.quantize.schemes.scheme import Scheme, product_on, with_bias
from qpasses_rules.quantize.weights import Codes

INTEGER_MATMUL = f"{MICROSOFT}.MatMulIntegerToFloat"


@dataclass(frozen=True)
class StaticInt8(Scheme):
    """As onnxruntime's fused operator."""

    is_symmetric: bool = False
    """Activations are int8 with a zero point of 0, rather than uint8."""
    grid: Grid = Grid(np.float32(1), np.uint8(0))  # noqa: RUF009  It is frozen.

    kind = "static int8"
    needs_statistics = True

    def fit(self, conditioner: Conditioner, seen: Statistics, rows: Array) -> Self:
        ends = np.concatenate([rows, conditioner.extremes(seen)])
        span = float(ends.min()), float(ends.max()), self.is_symmetric
        # Only after a rotation are the extremes mere tails. Before it they carry meaning.
        grid = (
            Grid.clipping(ends, *span) if conditioner.rotation else Grid.covering(len(rows), *span)
        )
        return replace(self, grid=grid)

    def reference(self, x: Array, codes: Codes) -> Array:
        return product_on(self.grid, x, codes)

    def emit(self, b: Builder, x: Value, codes: Codes, bias: Array | None) -> Value:
        parameters = self.grid.scale, codes.scales[0], self.grid.zero_point, None, bias
        return b.op(INTEGER_MATMUL, self.grid.quantize(b, x), codes.codes, *parameters)


class StaticQDQ(StaticInt8):
    """As a MatMul between Q/DQ nodes, which other runtimes fuse."""

    def emit(self, b: Builder, x: Value, codes: Codes, bias: Array | None) -> Value:
        scales = codes.scales[0]
        weight = b.DequantizeLinear(codes.codes, scales, np.zeros(len(scales), np.int8), axis=1)
        return with_bias(
            b, b.MatMul(self.grid.dequantize(b, self.grid.quantize(b, x)), weight), bias
        )
