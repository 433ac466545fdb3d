"""Products of two activations, as in attention."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import operand, operator
from qpasses.graph.sizes import rank, static_size
from qpasses.quantization.problem import PLAN, Choice, Site, Tap, in_groups, name_of_result
from qpasses.rewrite import LOSSY, Builder, Dequantized, known, require, rule
from qpasses_rules.common.saturation import SAFE_CODE
from qpasses_rules.quantize.costs import Costs
from qpasses_rules.quantize.grids import Grid
from qpasses_rules.quantize.layers import UNPLANNED, float_constant, planned
from qpasses_rules.quantize.machine import Machine
from qpasses_rules.quantize.schemes.static import INTEGER_MATMUL


@dataclass(frozen=True)
class ProductRecipe:
    left: Grid
    right: Grid
    has_contrib: bool = True
    bound: int | None = None
    """On the right operand's codes, where the kernel may saturate."""

    @classmethod
    def parse(cls, plain: Mapping[str, Any]) -> ProductRecipe:
        low, high = plain["right"]
        return cls(Grid.spanning(*plain["left"]), Grid.spanning(low, high, is_symmetric=True))


@rule(lambda op, x, y: op.MatMul(x, y), numerics=LOSSY, when=PLAN)
def quantize_product(b: Builder, x: Value, y: Value) -> Value:
    """Round both operands of a MatMul of activations to int8, as `quantize` has planned."""
    require(_is_product(b.root), UNPLANNED)
    recipe = known(planned(b, ProductRecipe), UNPLANNED)
    left, right, bound = recipe.left, recipe.right, recipe.bound
    low, high = (-bound, bound) if bound else (-128, 127)
    b.state(
        lambda x, y: left.steps(x) @ right.steps(y).clip(low, high) * (left.scale * right.scale),
        x,
        y,
    )
    if recipe.has_contrib:
        x, y = left.quantize(b, x), right.quantize(b, y, bound)
        return b.op(INTEGER_MATMUL, x, y, left.scale, right.scale, left.zero_point)
    y = b.Clip(y, -bound * right.scale, bound * right.scale) if bound else y
    return b.MatMul(
        left.dequantize(b, left.quantize(b, x)), right.dequantize(b, right.quantize(b, y))
    )


def _is_product(node: Node) -> bool:
    return operator(node) == "MatMul" and all(
        x
        and x.dtype == DataType.FLOAT
        and (rank(x) or 0) > 2
        and not (float_constant(x) or Dequantized.of(x))
        for x in node.inputs
    )


def _find(nodes: Iterable[Node]) -> dict[Node, tuple[Tap, Tap]]:
    """Give the products whose size is known, each with its operands as single channels."""
    return {
        node: (Tap(operand(node), -1, 1), Tap(operand(node, 1), -1, 1))
        for node in filter(_is_product, nodes)
        if static_size(operand(node), -1) or static_size(operand(node, 1), -1)
    }


def taps(nodes: Iterable[Node], _: Machine) -> list[Tap]:
    return [tap for pair in _find(nodes).values() for tap in pair]


def sites(nodes: Iterable[Node], machine: Machine, costs: Costs) -> list[Site]:
    """Group attention's scores apart from its contexts, whose left operand is never negative."""
    alike: dict[bool, list[Site | None]] = {False: [], True: []}
    for node, pair in _find(nodes).items():
        left = costs.seen.statistics.get(pair[0])
        alike[bool(left and left.low.item() >= 0)].append(_site(node, pair, machine, costs))
    return [site for some in alike.values() for site in in_groups(some)]


def _site(node: Node, taps: tuple[Tap, Tap], machine: Machine, costs: Costs) -> Site | None:
    left, right = (costs.seen.statistics.get(tap) for tap in taps)
    written, rates = costs.seen.sizes.get(node.outputs[0]), costs.rates
    # A decoder would quantize its whole cache again for every token.
    if not (left and right and written) or costs.seen.is_decoder:
        return None
    depth, columns = (static_size(tap.value, -1) or 0 for tap in taps)
    products = written * depth or left.count * columns
    # The right operand is quantized, and then packed on every run.
    passes = left.count + 3 * right.count + written
    cost = products * rates.int8_product + passes * rates.element + 2 * rates.node
    if cost >= products * rates.float_product:
        return None
    reach = float(max(-right.low.item(), right.high.item()))
    reach *= np.iinfo(np.int8).max / SAFE_CODE if machine.saturates else 1
    recipe = ProductRecipe(
        Grid.spanning(left.low.item(), left.high.item(), machine.is_symmetric),
        Grid.spanning(-reach, reach, is_symmetric=True),
        machine.has_contrib,
        SAFE_CODE if machine.saturates else None,
    )
    choice = Choice("static int8 product", cost, 1, {name_of_result(node): recipe})
    return Site([node.name or ""], products * rates.float_product, [choice], choice)
