"""Per-token int8: each row is divided by its largest magnitude, and its result multiplied."""

import numpy as np
from onnx_ir import Value

from qpasses.rewrite import Array, Builder
from qpasses_rules.quantize.costs import Costs
from qpasses_rules.quantize.grids import LEAST_PEAK, Grid, peaks_of
from qpasses_rules.quantize.schemes.scheme import Scheme, product_on, with_bias
from qpasses_rules.quantize.schemes.static import StaticInt8
from qpasses_rules.quantize.weights import Codes

_UNIT = Grid(np.float32(1 / 127), np.uint8(128))


class PerTokenInt8(Scheme):
    kind = "per-token int8"

    def reference(self, x: Array, codes: Codes) -> Array:
        peaks = peaks_of(x)
        return np.asarray(product_on(_UNIT, x * (1 / peaks), codes) * peaks)

    def emit(self, b: Builder, x: Value, codes: Codes, bias: Array | None) -> Value:
        peaks = b.Max(b.ReduceMax(b.Abs(x), axes=[-1]), LEAST_PEAK)
        y = StaticInt8(grid=_UNIT).emit(b, b.Mul(x, b.Reciprocal(peaks)), codes, None)
        return with_bias(b, b.Mul(y, peaks), bias)

    def activation_cost(self, costs: Costs, rows: float, depth: int) -> float:
        return costs.passes(rows, depth, passes=4, nodes=8)

    def product_cost(self, costs: Costs, rows: float, depth: int, columns: int) -> float:
        return costs.int8_product(rows, depth, columns) + costs.passes(rows, columns, 2, nodes=0)
