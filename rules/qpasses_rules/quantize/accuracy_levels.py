"""Let a MatMulNBits that the model already has multiply in integers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import attribute, named_input, operand, operator
from qpasses.quantization.problem import PLAN, Choice, Site, in_groups, name_of_result
from qpasses.rewrite import LOSSY, Builder, Const, any_of, known, require, rule
from qpasses.runtime.client import Runtime
from qpasses_rules.quantize.costs import Costs
from qpasses_rules.quantize.layers import UNPLANNED, planned
from qpasses_rules.quantize.machine import Machine
from qpasses_rules.quantize.schemes.blocks import BLOCK_MATMUL, INT8_ACCURACY, IntegerBlocks
from qpasses_rules.quantize.statements import as_function, state


@dataclass(frozen=True)
class LevelRecipe:
    runtime: Runtime = field(default_factory=Runtime)

    @classmethod
    def parse(cls, _: Mapping[str, Any]) -> LevelRecipe:
        return cls()


@rule(any_of(BLOCK_MATMUL), numerics=LOSSY, when=PLAN)
def raise_accuracy_level(b: Builder, x: Value) -> Value:
    """Have MatMulNBits round each block of its activation to int8, as `quantize` has planned."""
    recipe = known(planned(b, LevelRecipe), UNPLANNED)
    require(_multiplies_in_float(b.root), UNPLANNED)
    scheme, in_float = _scheme(b.root), as_function(b.root, recipe.runtime)
    stored = [Const.of(value) for value in b.root.inputs[1:]]
    y = b.like_root(*b.root.inputs, accuracy_level=INT8_ACCURACY)
    state(b, lambda x: in_float(scheme.activation(x), *(c.array if c else None for c in stored)), x)
    return y


def _multiplies_in_float(node: Node) -> bool:
    """Tell whether it does, and has an integer kernel that it could use."""
    if operator(node) != BLOCK_MATMUL or attribute(node, "accuracy_level") == INT8_ACCURACY:
        return False
    zero_points = named_input(node, "zero_points")
    is_plain = not named_input(node, "g_idx") and attribute(node, "bits") in (4, 8)
    is_packed = zero_points is None or zero_points.dtype == DataType.UINT8
    is_stored = all(map(Const.of, filter(None, node.inputs[1:])))
    return is_plain and is_packed and is_stored and operand(node).dtype == DataType.FLOAT


def _scheme(node: Node) -> IntegerBlocks:
    return IntegerBlocks(bits=attribute(node, "bits"), block=attribute(node, "block_size"))


def sites(nodes: Iterable[Node], _: Machine, costs: Costs) -> list[Site]:
    return in_groups(_each_site(nodes, costs))


def _each_site(nodes: Iterable[Node], costs: Costs) -> Iterator[Site]:
    for node in filter(_multiplies_in_float, nodes):
        depth, columns = attribute(node, "K"), attribute(node, "N")
        rows = costs.seen.sizes.get(node.outputs[0], columns) / columns
        cost = _scheme(node).product_cost(replace(costs, byte=0), rows, depth, columns)
        choice = Choice(
            "int8 blocks", cost, 1, {name_of_result(node): LevelRecipe(costs.seen.runtime)}
        )
        yield Site(
            [node.name or ""], costs.unpacked_product(rows, depth, columns), [choice], choice
        )
