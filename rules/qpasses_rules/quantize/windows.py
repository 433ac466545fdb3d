"""A convolution as a matmul of its windows, which can then take the schemes of any matmul.

That suits one between activations with long tails, as in the front end of a speech model.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from math import prod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from onnx_ir import Value

from qpasses.graph.operators import attribute, input_at
from qpasses.quantization.problem import PLAN, Choice, Statistics, name_of_result
from qpasses.rewrite import LOSSY, Array, Builder, any_of, known, require, rule
from qpasses_rules.common.windows import Windows
from qpasses_rules.quantize.conditioning import Conditioner, Conditioning
from qpasses_rules.quantize.costs import Costs
from qpasses_rules.quantize.fitting import TRIED_COLUMNS, error_of, fitted, suits
from qpasses_rules.quantize.layers import UNPLANNED, Unit, float_constant, name_after, planned
from qpasses_rules.quantize.machine import Machine
from qpasses_rules.quantize.recipes import MatMulRecipe, Quantizer
from qpasses_rules.quantize.schemes import Scheme, StaticInt8
from qpasses_rules.quantize.statements import stated_bias
from qpasses_rules.quantize.units import Coding


@dataclass(frozen=True)
class WindowsRecipe:
    conditioner: Conditioner
    """Of one position. The matmul's has it once for each tap."""
    matmul: MatMulRecipe

    @classmethod
    def of(cls, quantizer: Quantizer, taps: int) -> WindowsRecipe:
        return cls(quantizer.conditioner, MatMulRecipe(quantizer.tiled(taps)))

    @classmethod
    def parse(cls, plain: Mapping[str, Any]) -> WindowsRecipe:
        return cls.of(MatMulRecipe.parse(plain).quantizer, plain["taps"])


@rule(any_of("Conv"), numerics=LOSSY, when=PLAN)
def quantize_windows(b: Builder, x: Value) -> Value:
    """Condition a Conv's input, and multiply its windows in int8, as `quantize` has planned."""
    recipe = known(planned(b, WindowsRecipe), UNPLANNED)
    weight, addend = known(float_constant(b.root.inputs[1]), UNPLANNED), input_at(b.root, 2)
    filters, channels, *kernel = weight.shape
    windows = known(Windows.of(b.root, tuple(kernel)), UNPLANNED)
    require(attribute(b.root, "group") == 1, UNPLANNED)

    def matrix() -> Array:
        return np.moveaxis(weight.array, (1, 0), (-2, -1)).reshape(-1, filters)

    rounded, quantizer = recipe.matmul.rounded(matrix), recipe.matmul.quantizer
    offsets, mixer = recipe.conditioner.apart(b)
    bias = cache(lambda: stated_bias(*rounded.fetch(), quantizer, matrix()))

    def result(x: Array, *terms: Array) -> Array:
        centered = sum(terms[: len(offsets)], _padded(x, windows))
        rows = _unfolded(mixer.activation(centered), windows)
        y = quantizer.scheme.reference(rows, rounded.fetch()[0]) + bias()
        return np.moveaxis(sum(terms[len(offsets) :], y), -1, 1)

    b.state(result, x, *offsets, *filter(None, [addend]))
    padded = windows.padded(b, x)
    rows = windows.rows(b, mixer.build(b, b.Add(padded, *offsets) if offsets else padded), channels)
    y = quantizer.scheme.emit(b, rows, *rounded.fetch())
    y = windows.channels_first(b, b.Add(y, addend) if addend else y)
    name_after(b, b.root)
    return y


def _padded(x: Array, windows: Windows) -> Array:
    return np.pad(np.moveaxis(x, 1, -1), [(0, 0), *np.reshape(windows.pads, (2, -1)).T, (0, 0)])


def _unfolded(x: Array, windows: Windows) -> Array:
    axes = len(windows.kernel)
    spans = (np.array(windows.kernel) - 1) * windows.dilations + 1
    views = sliding_window_view(x, tuple(spans), tuple(range(1, axes + 1)))
    steps = (slice(None, None, step) for step in (1, *windows.strides, 1, *windows.dilations))
    taps = np.moveaxis(views[tuple(steps)], axes + 1, -1)
    return taps.reshape(*taps.shape[: axes + 1], prod(taps.shape[axes + 1 :]))


def window_choices(
    unit: Unit,
    seen: Mapping[Value, Statistics],
    codings: Mapping[Value, Coding],
    machine: Machine,
    costs: Costs,
) -> Iterator[Choice]:
    """Yield the schemes of a convolution, with costs that leave out the change of layout.

    Their errors are shares of that of the unit between its two codings.
    """
    (x,), result = unit.inputs, seen[unit.result]
    (filters,), kernel = unit.filters(), unit.weight.shape[2:]
    columns, depth, taps = filters.shape
    if Windows.of(unit.node, kernel) is None:
        return

    count = result.count

    def cost(scheme: Scheme) -> float:
        mixing = costs.conditioning(seen[x].count, depth, scheme.conditioning, Conditioning.NONE)
        unfolding = count * depth * taps * costs.rates.element * (taps > 1)
        rounding = scheme.activation_cost(costs, count, depth * taps)
        product = scheme.product_cost(costs, count, depth * taps, columns)
        total: float = mixing + unfolding + rounding + product
        return total

    in_float = costs.float_product(count, depth * taps, columns)
    schemes = [
        scheme for scheme in machine.schemes if not scheme.block and not scheme.is_last_resort
    ]
    schemes = [scheme for scheme in schemes if suits(scheme, depth) and cost(scheme) < in_float]
    # Each tap counts as columns of its own, since calibration keeps positions and not windows.
    weight = filters.transpose(1, 0, 2).reshape(depth, -1)
    weight = np.ascontiguousarray(weight[:, :: -(-weight.shape[1] // TRIED_COLUMNS)])
    factors = None if (shaped := codings[x].factors) is None else shaped.ravel()
    as_coded = Quantizer(StaticInt8(grid=codings[x].grid), Conditioner(None, factors), seen[x].mean)
    image = result.rows.T.reshape(columns, -1, *[1] * (len(kernel) - 1))
    coding = codings[unit.result]
    rounding = np.square(coding.restored(coding.divided(image)) - image).mean()
    plain = error_of(as_coded, seen[x], weight) + float(rounding) / taps or 1
    for fit in fitted(schemes, seen[x], weight, compensates=False):
        recipes = {name_of_result(unit.node): WindowsRecipe.of(fit.quantizer, taps)}
        yield Choice(
            str(fit.quantizer.scheme), cost(fit.quantizer.scheme), fit.unseen_error / plain, recipes
        )
