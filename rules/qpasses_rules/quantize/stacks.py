"""A MatMul with a stack of stored matrices, such as one for each head or expert."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from onnx_ir import Node, Value

from qpasses.graph.operators import operand, operator
from qpasses.graph.sizes import rank, static_size
from qpasses.quantization.problem import PLAN, Choice, Site, Tap, merged, name_of_result
from qpasses.rewrite import LOSSY, Array, Builder, Const, Dequantized, any_of, known, rule
from qpasses_rules.quantize.costs import Costs
from qpasses_rules.quantize.grids import Grid
from qpasses_rules.quantize.layers import (
    UNPLANNED,
    float_constant,
    name_after,
    planned,
    swap_last_axes,
)
from qpasses_rules.quantize.machine import Machine
from qpasses_rules.quantize.schemes.static import INTEGER_MATMUL
from qpasses_rules.quantize.weights import per_column


@dataclass(frozen=True)
class StackRecipe:
    grid: Grid
    saturates: bool = False
    has_contrib: bool = False

    @classmethod
    def parse(cls, plain: Mapping[str, Any]) -> StackRecipe:
        return cls(Grid.spanning(*plain["input"]), has_contrib=plain.get("has_contrib", False))


@dataclass(frozen=True)
class _Stack:
    node: Node
    x: Value
    stored: Const
    is_left: bool

    @classmethod
    def of(cls, node: Node) -> _Stack | None:
        if operator(node) != "MatMul":
            return None
        is_left = float_constant(operand(node)) is not None
        x, stored = operand(node, int(is_left)), float_constant(operand(node, 1 - is_left))
        if stored is None or prod(stored.shape[:-2]) == 1 or (rank(x) or 0) < 2:
            return None
        return None if float_constant(x) or Dequantized.of(x) else cls(node, x, stored, is_left)

    @property
    def tap(self) -> Tap:
        axis = (rank(self.x) or 0) - 2 if self.is_left else -1
        return Tap(self.x, axis, self.stored.shape[-1 if self.is_left else -2])

    def as_rows(self, array: Array) -> Array:
        """Go between the layout of the node and that with the weight on the right, either way."""
        return array.swapaxes(-1, -2) if self.is_left else array


@rule(any_of("MatMul"), numerics=LOSSY, when=PLAN)
def quantize_stack(b: Builder) -> Value:
    """Round a stack of matrices, and the activation that they multiply, as `quantize` has planned.

    Each column of each matrix has a scale. No DequantizeLinear holds those, so Q/DQ needs a Mul.
    """
    recipe, stack = known(planned(b, StackRecipe), UNPLANNED), known(_Stack.of(b.root), UNPLANNED)
    grid, matrices = recipe.grid, stack.as_rows(stack.stored.array)
    *leading, depth, columns = matrices.shape
    rounded = per_column(np.moveaxis(matrices, -2, 0).reshape(depth, -1), recipe.saturates)
    codes = np.moveaxis(rounded.codes.reshape(depth, *leading, columns), 0, -2)
    scales = rounded.scales.reshape(*leading, 1, columns)

    def result(x: Array) -> Array:
        sums = grid.steps(stack.as_rows(x)) @ codes.astype(np.float32)
        return stack.as_rows(sums * grid.scale * scales)

    b.state(result, stack.x)
    x = swap_last_axes(b, stack.x, rank(stack.x) or 0) if stack.is_left else stack.x
    if recipe.has_contrib:
        y = b.op(INTEGER_MATMUL, grid.quantize(b, x), codes, grid.scale, scales, grid.zero_point)
    else:
        weight = b.DequantizeLinear(codes, np.float32(1), np.int8(0))
        y = b.Mul(b.MatMul(grid.dequantize(b, grid.quantize(b, x)), weight), scales)
    y = swap_last_axes(b, y, max(rank(stack.x) or 0, codes.ndim)) if stack.is_left else y
    name_after(b, b.root)
    return y


def taps(nodes: Iterable[Node], _: Machine) -> list[Tap]:
    return [stack.tap for stack in filter(None, map(_Stack.of, nodes))]


def sites(nodes: Iterable[Node], machine: Machine, costs: Costs) -> Iterator[Site]:
    """Yield a site for each stack, with all the layers that read it."""
    readers: dict[Value, list[Site]] = defaultdict(list)
    for layer in filter(None, map(_Stack.of, nodes)):
        node, stack, tap = layer.node, layer.stored, layer.tap
        seen = costs.seen.statistics.get(tap)
        if seen is None or not np.isfinite(stack.array).all():
            continue
        # The matrices take turns at the rows, except along an axis that the activation lacks.
        axes = range(-min(len(stack.shape), rank(tap.value) or 0), -2)
        turns = prod(stack.shape[axis] for axis in axes if static_size(tap.value, axis) != 1)
        rows, depth, columns = seen.count / turns, tap.channels, stack.size // tap.channels
        cost = costs.int8_product(rows, depth, columns) + costs.passes(seen.count, depth, 1, 1)
        cost += 0 if machine.has_contrib else costs.passes(rows, columns, passes=1, nodes=1)
        cost += costs.passes(rows, columns + depth, 1, nodes=2) if layer.is_left else 0
        span = float(seen.low.min()), float(seen.high.max())
        grid = Grid.covering(len(seen.rows), *span, machine.is_symmetric)
        recipes = {name_of_result(node): StackRecipe(grid, machine.saturates, machine.has_contrib)}
        choice, in_float = (
            Choice("static int8", cost, 1, recipes),
            costs.float_product(rows, depth, columns),
        )
        readers[stack.value].append(Site([node.name or ""], in_float, [choice], choice))
    return map(merged, readers.values())
