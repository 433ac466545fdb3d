"""Convolutions whose weight alone is quantized, for a target where only the size can gain."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx_ir import Node, Value

from qpasses.graph.operators import input_at, operator
from qpasses.quantization.problem import PLAN, Choice, Site, name_of_result
from qpasses.rewrite import LOSSY, Builder, any_of, known, rule
from qpasses.runtime.client import Runtime
from qpasses_rules.quantize.costs import Costs
from qpasses_rules.quantize.layers import CONVOLUTIONS, UNPLANNED, float_constant, planned
from qpasses_rules.quantize.machine import Machine
from qpasses_rules.quantize.statements import as_function
from qpasses_rules.quantize.weights import per_column

_LEAST_WEIGHTS = 4096


@dataclass(frozen=True)
class FiltersRecipe:
    runtime: Runtime = field(default_factory=Runtime)

    @classmethod
    def parse(cls, _: Mapping[str, Any]) -> FiltersRecipe:
        return cls()


@rule(any_of(*CONVOLUTIONS), numerics=LOSSY, when=PLAN)
def quantize_filters(b: Builder, x: Value) -> Value:
    """Store the weight of a convolution as int8 for each channel, as `quantize` has planned."""
    recipe = known(planned(b, FiltersRecipe), UNPLANNED)
    weight = known(float_constant(b.root.inputs[1]), UNPLANNED)
    axis, bias = CONVOLUTIONS.index(b.root.op_type), input_at(b.root, 2)
    moved = np.moveaxis(weight.array, axis, -1)
    rounded = per_column(moved.reshape(-1, moved.shape[-1]))
    codes, real = (
        np.ascontiguousarray(np.moveaxis(matrix.reshape(moved.shape), -1, axis))
        for matrix in (rounded.codes, rounded.real())
    )
    in_float = as_function(b.root, recipe.runtime)
    b.state(lambda x, *bias: in_float(x, real, *bias), x, *filter(None, [bias]))
    return b.like_root(x, b.DequantizeLinear(codes, rounded.scales[0], axis=axis), bias)


def sites(nodes: Iterable[Node], _: Machine, costs: Costs) -> Iterator[Site]:
    for node in nodes:
        weight = float_constant(node.inputs[1]) if operator(node) in CONVOLUTIONS else None
        if weight and weight.size >= _LEAST_WEIGHTS and np.isfinite(weight.array).all():
            recipes = {name_of_result(node): FiltersRecipe(costs.seen.runtime)}
            choice = Choice("int8 weight", weight.size * costs.byte, 1, recipes)
            yield Site([node.name or ""], 4 * choice.cost, [choice], choice)
