"""Turn a target's rates into the cost of a layer in each form."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from onnx_ir import Graph, Node

from qpasses.graph.operators import input_at, operand
from qpasses.graph.sizes import static_size
from qpasses.planning.problem import Observations
from qpasses_rules.quantize.conditioning import rotation_for
from qpasses_rules.quantize.forms import STATIC, Activation, Conditioning, Form
from qpasses_rules.quantize.machine import Rates

_TOKENS = 64
"""A decoder is taken to read its prompt, and then to write this many tokens."""
_VIEWS = frozenset({"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"})
_PASSES = {"Softmax": 4, "LayerNormalization": 3, "Erf": 4, "Gelu": 4, "Sigmoid": 3, "Tanh": 3}
_ONE_ROW_SLOWDOWN = 4
_COLD_SLOWDOWN = 6
"""A decoder's weights flush the cache for each token, so every node starts cold."""
_PER_TOKEN_PASSES, _PER_TOKEN_NODES, _ROTATION_NODES = 4, 8, 3


@dataclass(frozen=True)
class Costs:
    rates: Rates
    seen: Observations
    byte: float
    """What a byte of the file is worth, in nanoseconds."""

    def product(self, rows: float, depth: int, columns: int, form: Form | None) -> float:
        """Give the cost of one matmul, apart from what is done to its activation."""
        rates, weights = self.rates, depth * columns
        size, rate = 4.0 * weights, rates.float_product
        if form is not None:
            size = weights * (form.bits / 8 + 4 / (form.block or depth))
            rate = rates.block_product if form.block else rates.int8_product
        blocks = weights / form.block if form and form.block else 0
        fetching = size * rates.weight_byte + blocks * rates.block
        tail = rates.element * columns if form and not form.block else 0
        if form and form.activation == Activation.PER_TOKEN:
            tail *= 3
        each = (
            max(count * weights * rate, fetching) + count * tail + self._node
            for count in self._runs(rows)
        )
        return sum(each) + size * self.byte

    def conditioning(self, rows: float, depth: int, form: Form, folded: Conditioning) -> float:
        """Give the cost of conditioning an activation, of which the node before takes `folded`."""
        passes = max(min(form.conditioning, Conditioning.CENTERED) - folded, 0)
        if form.conditioning != Conditioning.ROTATED:
            return self._passes(rows, depth, passes, passes)
        rotating = rotation_for(depth) * self.rates.float_product / self.rates.element
        return self._passes(rows, depth, passes + rotating, passes + _ROTATION_NODES)

    def rounding(self, rows: float, depth: int, form: Form) -> float:
        """Give the cost of quantizing an activation, unless the kernel does that."""
        if form.activation == Activation.PER_TOKEN:
            return self._passes(rows, depth, _PER_TOKEN_PASSES, _PER_TOKEN_NODES)
        return 0 if form.block else self._passes(rows, depth, 1, 1)

    def convolution(
        self, rows: float, columns: int, depth: int, taps: int, in_codes: bool
    ) -> float:
        """Give the cost of a convolution whose filters each read `depth` channels."""
        if depth > 1:
            return self.product(rows, depth * taps, columns, STATIC[0] if in_codes else None)
        rate = self.rates.int8_depthwise if in_codes else self.rates.float_depthwise
        return rows * columns * taps * rate + self.rates.node

    def step(self, depth: int, columns: int, in_codes: bool) -> float:
        """Give the cost of one row through a weight that stays in the cache, as in a recurrence."""
        in_float = depth * columns * self.rates.float_product * _ONE_ROW_SLOWDOWN
        return in_float / 2 + 3 * self.rates.node if in_codes else in_float

    def of_others(self, graph: Graph, counted: Collection[str | None]) -> float:
        """Roughly cost the nodes that no form changes. That only scales the estimated gain."""
        others = [node for node in graph if node.name not in counted]
        overhead = len(others) * self._node * len(self._runs(1))
        return overhead + sum(self._of_node(node) for node in others if node.op_type not in _VIEWS)

    def _of_node(self, node: Node) -> float:
        size = sum(self.seen.sizes.get(value, 0) for value in node.outputs)
        depth = 0.0
        if node.op_type.endswith("MatMul"):
            depth = static_size(operand(node), -1) or static_size(input_at(node, 1), -2) or 64
        elif node.op_type.endswith("Attention") and (width := static_size(operand(node), -1)):
            depth = 2.5 * self.seen.sizes.get(operand(node), 0) / width
        passes = _PASSES.get(node.op_type, 1)
        return size * (passes * self.rates.element + depth * self.rates.float_product)

    def _passes(self, rows: float, depth: int, passes: float, nodes: int) -> float:
        each = depth * passes * self.rates.element
        return sum(count * each + nodes * self._node for count in self._runs(rows))

    @property
    def _node(self) -> float:
        return self.rates.node * (_COLD_SLOWDOWN if self.seen.is_decoder else 1)

    def _runs(self, rows: float) -> list[float]:
        return [rows, *[1.0] * _TOKENS] if self.seen.is_decoder else [rows]
