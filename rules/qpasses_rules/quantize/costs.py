"""Turn a target's rates into the cost of a layer in each scheme."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from onnx_ir import Graph, Node

from qpasses.base.options import Options
from qpasses.graph.operators import input_at, operand
from qpasses.graph.sizes import static_size
from qpasses.quantization.problem import Observations
from qpasses_rules.quantize.conditioning import Conditioning, rotation_for

_TOKENS = 64
"""A decoder is taken to read its prompt, and then to write this many tokens."""
_VIEWS = frozenset({"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"})
_PASSES = {"Softmax": 4, "LayerNormalization": 3, "Erf": 4, "Gelu": 4, "Sigmoid": 3, "Tanh": 3}
_ONE_ROW_SLOWDOWN = 4
_COLD_SLOWDOWN = 6
"""A decoder's weights flush the cache for each token, so every node starts cold."""


@dataclass(frozen=True)
class Rates:
    """Nanoseconds on one thread. `python -m tools.fit_costs` measures them."""

    float_product: float
    """For each multiplication of a matmul or convolution."""
    int8_product: float
    block_product: float
    """With weights in blocks, which are unpacked as they are used."""
    float_depthwise: float
    int8_depthwise: float
    weight_byte: float
    """To fetch a weight that is not in the cache, which rules a layer with few rows."""
    block: float
    """To start on a block of weights, in such a layer."""
    element: float
    """For each element of a simple pass over a tensor, such as Mul or QuantizeLinear."""
    conversion: float
    """For each element of an image that goes between floats and codes, and changes its layout."""
    node: float


class RatesByCpu(NamedTuple):
    """A runtime's rates on each kind of CPU that `--cpu` names."""

    avx2: Rates
    vnni: Rates
    arm: Rates

    def under(self, options: Options) -> Rates:
        """Give the rates to plan with."""
        rates: Rates = getattr(self, options.cpu or "vnni")
        return rates


@dataclass(frozen=True)
class Costs:
    rates: Rates
    seen: Observations
    byte: float
    """What a byte of the file is worth, in nanoseconds."""

    def float_product(self, rows: float, depth: int, columns: int) -> float:
        return self._product(rows, depth * columns, self.rates.float_product, bytes_each=4)

    def int8_product(self, rows: float, depth: int, columns: int) -> float:
        """Price a matmul of codes, and the scaling of its sums."""
        product = self._product(rows, depth * columns, self.rates.int8_product, 1 + 4 / depth)
        return product + self.passes(rows, columns, passes=1, nodes=0)

    def block_product(self, rows: float, depth: int, columns: int, bits: int, block: int) -> float:
        weights, rate = depth * columns, self.rates.block_product
        return self._product(rows, weights, rate, bits / 8 + 4 / block, blocks=weights / block)

    def conditioning(
        self, rows: float, depth: int, kind: Conditioning, folded: Conditioning
    ) -> float:
        """Price the conditioning of an activation, of which the node before takes `folded`."""
        passes = max(min(kind, Conditioning.CENTERED) - folded, 0)
        if kind != Conditioning.ROTATED:
            return self.passes(rows, depth, passes, passes)
        rotating = rotation_for(depth) * self.rates.float_product / self.rates.element
        return self.passes(rows, depth, passes + rotating, passes + 3)  # Reshape, MatMul, Reshape.

    def convolution(
        self, rows: float, columns: int, depth: int, taps: int, in_codes: bool
    ) -> float:
        """Give the cost of a convolution whose filters each read `depth` channels."""
        if depth > 1:
            product = self.int8_product if in_codes else self.float_product
            return product(rows, depth * taps, columns)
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

    def _product(
        self, rows: float, weights: int, rate: float, bytes_each: float, blocks: float = 0
    ) -> float:
        """Price each run by its arithmetic or the fetching of its weights, whichever is more."""
        size = weights * bytes_each
        fetching = size * self.rates.weight_byte + blocks * self.rates.block
        each = (max(count * weights * rate, fetching) + self._node for count in self._runs(rows))
        return sum(each) + size * self.byte

    def passes(self, rows: float, depth: int, passes: float, nodes: int) -> float:
        """Price some nodes that between them go over a tensor this many times."""
        each = depth * passes * self.rates.element
        return sum(count * each + nodes * self._node for count in self._runs(rows))

    @property
    def _node(self) -> float:
        return self.rates.node * (_COLD_SLOWDOWN if self.seen.is_decoder else 1)

    def _runs(self, rows: float) -> list[float]:
        return [rows, *[1.0] * _TOKENS] if self.seen.is_decoder else [rows]
