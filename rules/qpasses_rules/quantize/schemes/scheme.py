"""What every scheme does: fit, round, state, emit and price itself."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
from onnx_ir import Value

from qpasses.quantization.problem import Statistics
from qpasses.rewrite import Array, Builder
from qpasses_rules.quantize.conditioning import Conditioner, Conditioning
from qpasses_rules.quantize.costs import Costs
from qpasses_rules.quantize.grids import Grid
from qpasses_rules.quantize.weights import Codes, HessianFactors, per_column


@dataclass(frozen=True)
class Scheme(ABC):
    """One way to store a weight and multiply an activation by it. The defaults are for int8."""

    conditioning: Conditioning = Conditioning.NONE
    saturates: bool = False
    """The kernel may add two uint8 x int8 products in 16 bits."""
    bits: int = 8
    block: int = 0
    """Weights that share a scale; 0 for a whole column."""

    kind: ClassVar[str]
    """What the report calls it."""
    needs_statistics: ClassVar[bool] = False
    is_last_resort: ClassVar[bool] = False
    """It is for a layer that calibration did not reach."""

    def __str__(self) -> str:
        kind = self.kind.format(bits=self.bits)
        return f"{kind}, {self.conditioning.name.lower()}" if self.conditioning else kind

    def fit(self, conditioner: Conditioner, seen: Statistics, rows: Array) -> Self:
        """Calibrate. `rows` are some of those that were seen, conditioned."""
        return self

    def round(self, weight: Array, hessian: HessianFactors | None = None) -> Codes:
        """Round a conditioned weight; with Hessian factors, by GPTQ."""
        return per_column(weight, self.saturates, hessian=hessian)

    @abstractmethod
    def reference(self, x: Array, codes: Codes) -> Array:
        """Multiply a conditioned activation by the codes in numpy, as the kernel is meant to."""

    @abstractmethod
    def emit(self, b: Builder, x: Value, codes: Codes, bias: Array | None) -> Value:
        """Build that product, and add the bias."""

    def activation_cost(self, costs: Costs, rows: float, depth: int) -> float:
        """Price the quantizing of an activation, which all its readers share."""
        return costs.passes(rows, depth, passes=1, nodes=1)

    def product_cost(self, costs: Costs, rows: float, depth: int, columns: int) -> float:
        return costs.int8_product(rows, depth, columns)


def product_on(grid: Grid, x: Array, codes: Codes) -> Array:
    """Multiply in whole numbers and then scale, so that sums that cancel stay exact."""
    # One matrix product is far quicker than one for each of a batch.
    sums = grid.steps(x).reshape(-1, len(codes.codes)) @ codes.codes.astype(np.float32)
    sums *= grid.scale * codes.scales[0]
    return np.asarray(sums.reshape(*x.shape[:-1], codes.codes.shape[1]))


def with_bias(b: Builder, y: Value, bias: Array | None) -> Value:
    return y if bias is None else b.Add(y, bias)
