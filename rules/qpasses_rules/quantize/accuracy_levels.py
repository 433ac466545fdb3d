"""Let a MatMulNBits that the model already has multiply in integers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import attribute, named_input, operand, operator
from qpasses.ops import MICROSOFT
from qpasses.planning.problem import PLAN, Choice, Site, name_of_result
from qpasses.rewrite import LOSSY, Builder, Const, any_of, known, require, rule
from qpasses.runtime.client import Runtime
from qpasses_rules.quantize.costs import Costs
from qpasses_rules.quantize.forms import Activation, Form
from qpasses_rules.quantize.layers import UNPLANNED, planned
from qpasses_rules.quantize.matmuls import INT8_ACCURACY
from qpasses_rules.quantize.recipes import Intake
from qpasses_rules.quantize.statements import as_function, state

_BLOCK_MATMUL = f"{MICROSOFT}.MatMulNBits"


@dataclass(frozen=True)
class LevelRecipe:
    runtime: Runtime = field(default_factory=Runtime)

    @classmethod
    def parse(cls, _: Mapping[str, Any]) -> LevelRecipe:
        return cls()


@rule(any_of(_BLOCK_MATMUL), numerics=LOSSY, when=PLAN)
def raise_accuracy_level(b: Builder, x: Value) -> Value:
    """Have MatMulNBits round each block of its activation to int8, as `quantize` has planned."""
    recipe = known(planned(b, LevelRecipe), UNPLANNED)
    require(_multiplies_in_float(b.root), UNPLANNED)
    intake, in_float = Intake(_form(b.root)), as_function(b.root, recipe.runtime)
    stored = [Const.of(value) for value in b.root.inputs[1:]]
    y = b.like_root(*b.root.inputs, accuracy_level=INT8_ACCURACY)
    state(b, lambda x: in_float(intake.in_blocks(x), *(c.array if c else None for c in stored)), x)
    return y


def _multiplies_in_float(node: Node) -> bool:
    """Tell whether it does, and has an integer kernel that it could use."""
    if operator(node) != _BLOCK_MATMUL or attribute(node, "accuracy_level") == INT8_ACCURACY:
        return False
    zero_points = named_input(node, "zero_points")
    is_plain = not named_input(node, "g_idx") and attribute(node, "bits") in (4, 8)
    is_packed = zero_points is None or zero_points.dtype == DataType.UINT8
    is_stored = all(map(Const.of, filter(None, node.inputs[1:])))
    return is_plain and is_packed and is_stored and operand(node).dtype == DataType.FLOAT


def _form(node: Node) -> Form:
    return Form(
        Activation.PER_BLOCK, bits=attribute(node, "bits"), block=attribute(node, "block_size")
    )


def level_sites(nodes: Iterable[Node], costs: Costs) -> Iterator[Site]:
    slowdown = costs.rates.float_product / costs.rates.block_product
    for node in filter(_multiplies_in_float, nodes):
        depth, columns = attribute(node, "K"), attribute(node, "N")
        rows = costs.seen.sizes.get(node.outputs[0], columns) / columns
        cost = costs.product(rows, depth, columns, _form(node))
        choice = Choice(
            "int8 blocks", cost, 1, {name_of_result(node): LevelRecipe(costs.seen.runtime)}
        )
        yield Site([node.name or ""], cost * slowdown, [choice], choice)
