"""Turn a target's rates into the cost of a layer in each scheme."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from math import prod

from onnx_ir import Graph, Node, Value

from qpasses.graph.sizes import rank, static_size
from qpasses.quantization.problem import Observations
from qpasses.rewrite import Const
from qpasses.runtime.messages import Kernel
from qpasses_rules.quantize.conditioning import Conditioning, rotation_for
from qpasses_rules.quantize.rates import Rates, speedup

_TOKENS = 256
"""A decoder is taken to read its prompt, and then to write a reply of this many tokens."""
_VIEWS = frozenset({"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"})
"""They move no data."""
PASSES = {
    "BiasGelu": 6, "Div": 1.5, "Gelu": 5, "LayerNormalization": 3, "Sigmoid": 2,
    "SkipLayerNormalization": 25, "Softmax": 2, "Tanh": 2, "Transpose": 2,
}  # fmt: skip
"""How many simple passes over its result an operator takes as long as, in onnxruntime's profile."""
_USUAL_DEPTH = 64
"""Of a size that is not known: a usual one for an attention head."""
_WITH_SOFTMAX = 1.2
"""Attention takes this many times as long as its two products."""
_ONE_ROW_SLOWDOWN = 4
"""A single row loads each weight for one multiplication, so loads and not arithmetic rule it."""
_COLD_SLOWDOWN = 4
"""A decoder's weights flush the cache for each token, so every node starts cold."""


@dataclass(frozen=True)
class Costs:
    rates: Rates
    seen: Observations
    byte: float
    """What a byte of the file is worth, in nanoseconds."""
    threads: int = 1
    """The rates are for this many."""
    is_timed: bool = True
    """Time comes before size."""

    @property
    def serial_element(self) -> float:
        """The rate of a simple pass that the runtime does on one thread."""
        return self.rates.element * speedup("element", self.threads)

    def float_product(self, rows: float, depth: int, columns: int) -> float:
        return self._product(rows, depth * columns, self.rates.float_product, bytes_each=4)

    def int8_product(self, rows: float, depth: int, columns: int) -> float:
        """Price a matmul of codes, and the scaling of its sums."""
        product = self._product(rows, depth * columns, self.rates.int8_product, 1 + 4 / depth)
        return product + self.passes(rows, columns, passes=1, nodes=0)

    def block_product(self, rows: float, depth: int, columns: int, bits: int, block: int) -> float:
        weights, rate = (depth + -depth % block) * columns, self.rates.block_product
        return self._product(rows, weights, rate, bits / 8 + 4 / block, blocks=weights / block)

    def unpacked_product(self, rows: float, depth: int, columns: int) -> float:
        """Price a matmul with weights in blocks, which each run turns into floats in one pass."""
        weights, rates = depth * columns, self.rates
        unpacking = weights * rates.element + self._node
        return self._over_runs(
            rows, lambda count: count * weights * rates.float_product + unpacking
        )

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
        # Codes halve the time of the product, and take three steps: scale, round, scale back.
        return in_float / 2 + 3 * self.rates.node if in_codes else in_float

    def of_others(self, graph: Graph, counted: Collection[str | None]) -> float:
        """Roughly cost the nodes that no form changes. That only scales the estimated gain."""
        others = (node for node in graph if node.name not in counted)
        return self.of_kernels([self._kernel(n) for n in others if not _is_epilogue(n, counted)])

    def of_kernels(self, kernels: Sequence[Kernel]) -> float:
        overhead = self.passes(rows=0, depth=0, passes=0, nodes=len(kernels))
        return overhead + sum(self._of_kernel(k) for k in kernels if k.op not in _VIEWS)

    def _kernel(self, node: Node) -> Kernel:
        seen = self.seen.shapes
        inputs = [seen.get(x) or _guessed_shape(x) if x else () for x in node.inputs]
        return Kernel(node.op_type, inputs, [seen[y] for y in node.outputs if y in seen])

    def _of_kernel(self, kernel: Kernel) -> float:
        (op, inputs, outputs), rates = kernel, self.rates
        x, weight, size = *(*inputs, (), ())[:2], sum(map(prod, outputs))
        if op.endswith(("MatMul", "Gemm")) and x:
            return size * (x[-1] * rates.float_product + rates.element)
        if op in ("Conv", "FusedConv") and weight[1:]:
            rate = rates.float_depthwise if weight[1] == 1 else rates.float_product
            return size * prod(weight[1:]) * rate
        if op.endswith("Attention") and x[1:]:
            # Each element of the queries meets every key, and then every value.
            return 2 * prod(x) * x[-2] * _WITH_SOFTMAX * rates.float_product
        read = prod(x) if op.startswith(("Global", "Reduce")) else 0
        return max(size, read) * PASSES.get(op, 1) * rates.element

    def _product(
        self, rows: float, weights: int, rate: float, bytes_each: float, blocks: float = 0
    ) -> float:
        """Price each run by its arithmetic or the fetching of its weights, whichever is more."""
        size = weights * bytes_each
        fetching = size * self.rates.weight_byte + blocks * self.rates.block
        time = self._over_runs(
            rows, lambda count: max(count * weights * rate, fetching) + self._node
        )
        return time + size * self.byte

    def passes(self, rows: float, depth: int, passes: float, nodes: int) -> float:
        """Price some nodes that between them go over a tensor this many times."""
        each = depth * passes * self.rates.element
        return self._over_runs(rows, lambda count: count * each + nodes * self._node)

    @property
    def _node(self) -> float:
        return self.rates.node * (_COLD_SLOWDOWN if self.seen.is_decoder else 1)

    def _over_runs(self, rows: float, cost: Callable[[float], float]) -> float:
        """Add up the cost of a run on these rows, and of a decoder's tokens after it."""
        return cost(rows) + _TOKENS * cost(1) if self.seen.is_decoder else cost(rows)


def _guessed_shape(value: Value) -> list[int]:
    return [static_size(value, axis) or _USUAL_DEPTH for axis in range(rank(value) or 0)]


def _is_epilogue(node: Node, layers: Collection[str | None]) -> bool:
    """Tell whether the node is a bias or a clamp, which the kernel of the layer before takes on."""
    computed = [x for x in node.inputs if x and not Const.of(x)]
    if node.op_type not in ("Add", "Clip", "Relu") or len(computed) != 1:
        return False
    return (source := computed[0].producer()) is not None and source.name in layers
