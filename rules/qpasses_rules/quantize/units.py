"""Convolutions, and the sums and pools between them, as Q/DQ node units."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx_ir import DataType, Value

from qpasses.graph.operators import input_at
from qpasses.graph.quantization import QuantParams
from qpasses.quantization.problem import PLAN
from qpasses.rewrite import (
    EXACT,
    LOSSY,
    Array,
    Builder,
    Const,
    Dequantized,
    any_of,
    known,
    require,
    rule,
)
from qpasses.runtime.client import Runtime
from qpasses_rules.qdq.pairs import same_params
from qpasses_rules.quantize.grids import Grid
from qpasses_rules.quantize.layers import (
    ACTIVATIONS,
    CARRIERS,
    CLAMPS,
    CONVOLUTIONS,
    GATING,
    UNPLANNED,
    Unit,
    float_constant,
    name_after,
    planned,
)
from qpasses_rules.quantize.statements import as_function
from qpasses_rules.quantize.weights import per_column

_BYTES = (DataType.INT8, DataType.UINT8)
_LARGEST_BIAS = 2**30
_NEARLY_ONE = 1e-5


@dataclass(frozen=True, eq=False)
class Coding:
    """How an image is held as codes: each channel is divided by a factor, then put on the grid."""

    grid: Grid
    factors: Array | None = None
    """In a shape that broadcasts over the image."""
    mean: Array | None = None
    """Of each channel, after the division."""

    def divided(self, real: Array) -> Array:
        return real if self.factors is None else real * (1 / self.factors)

    def rounded(self, real: Array) -> Array:
        return self.grid.rounded(self.divided(real))

    def restored(self, divided: Array) -> Array:
        real = self.grid.rounded(divided)
        return real if self.factors is None else real * self.factors

    def divide(self, b: Builder, x: Value) -> Value:
        return x if self.factors is None else b.Mul(x, 1 / self.factors)

    def read(self, b: Builder, x: Value) -> Value:
        return self.grid.quantize(b, self.divide(b, x))

    def write(self, b: Builder, divided: Value) -> Value:
        real = self.grid.dequantize(b, self.grid.quantize(b, divided))
        return real if self.factors is None else b.Mul(real, self.factors)


@dataclass(frozen=True)
class RoundedFilters:
    codes: Array
    axis: int
    """That of the output channels."""
    scales: Array
    bias: Array
    bias_scales: Array

    def real(self) -> tuple[Array, Array]:
        scales = self.scales.reshape(-1, *[1] * (self.codes.ndim - self.axis - 1))
        return self.codes * scales, self.bias.astype(np.float32) * self.bias_scales

    def build(self, b: Builder, padding: int) -> list[Value]:
        pads = [(0, padding * (axis == 1 - self.axis)) for axis in range(self.codes.ndim)]
        codes, zeros = np.pad(self.codes, pads) if padding else self.codes, np.zeros_like(self.bias)
        weight = b.DequantizeLinear(codes, self.scales, zeros.astype(np.int8), axis=self.axis)
        return [weight, b.DequantizeLinear(self.bias, self.bias_scales, zeros, axis=0)]


@dataclass
class UnitRecipe:
    inputs: tuple[Coding, ...]
    result: Coding | None
    """None leaves the result in float."""
    runtime: Runtime = field(default_factory=Runtime)
    """Runs the float operator, for the statement of what the unit computes."""
    padding: int = 0
    """Input channels of zeros to add, for a kernel that takes them in groups."""
    saturates: bool = False
    _rounded: RoundedFilters | None = None

    @classmethod
    def parse(cls, plain: Mapping[str, Any]) -> UnitRecipe:
        inputs = tuple(Coding(Grid.spanning(*span)) for span in plain["inputs"])
        factors = np.array(plain["factors"], np.float32) if "factors" in plain else None
        result = Coding(Grid.spanning(*plain["result"]), factors) if "result" in plain else None
        return cls(inputs, result, padding=plain.get("padding", 0))

    def rounded(self, unit: Unit) -> RoundedFilters:
        """Give a convolution's weight and bias. They are kept, since several plans share them."""
        self._rounded = self._rounded or _round(unit, self)
        return self._rounded


@rule(any_of(*CONVOLUTIONS, *CARRIERS, *GATING, *ACTIVATIONS, *CLAMPS), numerics=LOSSY, when=PLAN)
def quantize_unit(b: Builder) -> Value:
    """Put a convolution, or what lies between two, between quantizers, as `quantize` planned.

    The weight gets a scale for each output channel, and the bias makes up for its rounding.
    Channels are equalized: the weights on either side of a tensor take up a factor for each.
    """
    recipe = known(planned(b, UnitRecipe), UNPLANNED)
    unit = known(Unit.ending_at(b.root), UNPLANNED)
    operands, rounded = [], recipe.rounded(unit) if unit.is_convolution else None
    for coding, x in zip(recipe.inputs, unit.inputs, strict=True):
        codes = coding.read(b, x)
        if recipe.padding:
            pads = np.zeros((2, len(unit.weight.shape)), np.int64)
            pads[1, 1] = recipe.padding
            codes = b.Pad(codes, pads.ravel(), coding.grid.zero_point)
        operands.append(coding.grid.dequantize(b, codes))
    operands += rounded.build(b, recipe.padding) if rounded else unit.parameters
    in_float, bounds = as_function(unit.node, recipe.runtime), unit.bounds
    stored = [] if rounded else [known(float_constant(x), UNPLANNED).array for x in unit.parameters]

    def result(*images: Array) -> Array:
        pairs = zip(recipe.inputs, images, strict=True)
        coded = (coding.rounded(image) for coding, image in pairs)
        y = in_float(*coded, *(rounded.real() if rounded else stored)).clip(*bounds)
        return recipe.result.restored(y) if recipe.result else y

    b.state(result, *unit.inputs)
    if unit.node.op_type == "HardSwish" and (knee := recipe.inputs[0].grid.knee):
        # The gate, Clip(x + 3, 0, 6) / 6, is the same codes under another scale.
        gate = b.Clip(codes, np.uint8(0), np.uint8(min(2 * knee, 255)))
        y = b.Mul(*operands, Grid(np.float32(0.5 / knee), np.uint8(0)).dequantize(b, gate))
    else:
        y = b.like(unit.node, *operands)
    if unit.last is not unit.node:
        y = b.like(unit.last, y, *unit.last.inputs[1:])
    y = recipe.result.write(b, y) if recipe.result else y
    name_after(b, unit.node)
    return y


def _round(unit: Unit, recipe: UnitRecipe) -> RoundedFilters:
    (x,), filters, stored_bias = (
        recipe.inputs,
        unit.filters(),
        float_constant(input_at(unit.node, 2)),
    )
    groups, outputs, inputs, taps = filters.shape
    bias = stored_bias.array if stored_bias else np.zeros(groups * outputs, np.float32)
    if x.factors is not None:
        filters = filters * x.factors.reshape(groups, 1, inputs, 1)
    # The kernel unfolds its input with the channels innermost.
    padded = np.pad(filters, [(0, 0), (0, 0), (0, recipe.padding), (0, 0)])
    matrix = padded.transpose(3, 2, 0, 1).reshape(-1, groups * outputs)
    saturates = recipe.saturates and inputs * outputs > 1  # A depthwise kernel adds no pairs.
    rounded = per_column(matrix, saturates, least=np.abs(bias) / x.grid.scale / _LARGEST_BIAS)
    scales = rounded.scales[0]
    codes = rounded.codes.reshape(taps, -1, groups, outputs)[:, :inputs].transpose(2, 3, 1, 0)
    kept = codes * scales.reshape(groups, outputs, 1, 1)
    if x.mean is not None and unit.node.op_type == "Conv":
        bias = bias + np.einsum("goit,gi->go", filters - kept, x.mean.reshape(groups, -1)).ravel()
    if recipe.result and (factors := recipe.result.factors) is not None:
        # The scales take these up, so that layers that share a weight get the same codes.
        scales, bias = scales / factors.ravel(), bias / factors.ravel()
    steps = scales * x.grid.scale
    stored, axis = (
        np.ascontiguousarray(unit.as_weight(codes)),
        CONVOLUTIONS.index(unit.node.op_type),
    )
    return RoundedFilters(stored, axis, scales, np.rint(bias / steps).astype(np.int32), steps)


def _requantized(op: Any, product: Any) -> Any:
    return op.QuantizeLinear(product, _allow_other_inputs=True, _allow_other_attributes=True)


@rule(
    lambda op, real, first, second: _requantized(op, op.Mul(op.Mul(real, first), second)),
    lambda op, real, first: _requantized(op, op.Mul(real, first)),
    numerics=EXACT,
)
def cancel_equalization(b: Builder, real: Dequantized, first: Const, second: Const | None) -> Value:
    """Take codes as they are, where factors that cancel lie between their DQ and an equal Q."""
    shapes = {factor.shape for factor in (first, second) if factor}
    is_plain = len(shapes) == 1 and b.root.outputs[0].shape == real.codes.shape
    is_narrow = real.codes.dtype == b.root.outputs[0].dtype and real.codes.dtype in _BYTES
    is_alike = is_plain and is_narrow and same_params(real.params, QuantParams.of(b.root))
    require(is_alike and first.dtype == DataType.FLOAT, "the quantizers differ")
    product = first.array * (second.array if second else 1)
    require((np.abs(product - 1) < _NEARLY_ONE).all(), "the factors do not cancel")
    return real.codes
