"""Find the nodes whose results no output needs at a padded position.

Forwards, the analysis follows the tokens through all that treats each apart, and through masked
attention. Backwards, it drops every node whose result something reads whole.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import islice

from onnx_ir import Graph, Node, Value

from qpasses.graph.operators import RANDOM, definition, operand, operator, producer
from qpasses.graph.quantization import DEQUANTIZE, QUANTIZE
from qpasses.graph.sizes import dims, rank, static_size
from qpasses.graph.structure import use_count
from qpasses_rules.common.numbers import number
from qpasses_rules.simplify.one_position import picked
from qpasses_rules.targets.onnxruntime.padding.attention import (
    Attention,
    fused_subscripts,
    is_key_mask,
)
from qpasses_rules.targets.onnxruntime.padding.dependence import downstream, readers, upstream
from qpasses_rules.targets.onnxruntime.padding.layouts import (
    BATCH,
    BATCH_AXIS,
    TOKEN_AXIS,
    TOKENS,
    Flow,
    Layouts,
    axes_of,
    extents,
    is_rows,
    width,
)
from qpasses_rules.targets.onnxruntime.padding.subscripts import subscripts

_MAX_ENTRIES = 4
"""Values to try as the entry. The latest may have its tokens first, and the batch second."""


@dataclass
class Region:
    graph: Graph
    entry: Value
    layouts: Layouts
    is_narrowing: bool
    """The outputs and the inputs of dynamic quantizers are about to be zeroed where padded."""
    flows: dict[Node, Flow] = field(default_factory=dict)
    """For each node that the tokens reach."""
    nodes: dict[Node, None] = field(default_factory=dict)
    """Those that may run on the kept tokens alone, in order."""
    attentions: list[Attention] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._computed = downstream(self.graph, [self.entry])
        self._fed = downstream(self.graph, self.graph.inputs)

    @classmethod
    def starting(
        cls, attentions: list[Attention], fixed: Collection[str], is_narrowing: bool = False
    ) -> Region | None:
        """Follow the tokens from the first attention on. Nodes with `fixed` names stay outside."""
        graph, first = attentions[0].softmax.graph, attentions[0]
        assert graph is not None
        behind = upstream(first.chain[-1].outputs[0])
        for entry in islice(_entries(graph, first), _MAX_ENTRIES):
            layouts = Layouts(entry, filter(behind.__contains__, graph.inputs))
            region = cls(graph, entry, layouts, is_narrowing)
            region._follow(attentions, fixed)
            if first in region.attentions:
                return region
        return None

    def shrink(self) -> None:
        """Drop each node whose result is needed at every position, and so those that it reads."""
        for node in reversed([*self.nodes]):
            if any(map(self._is_needed_whole, self.results(node))):
                del self.nodes[node]
        self.attentions = [one for one in self.attentions if one.chain[0] in self.nodes]

    def results(self, node: Node) -> list[Value]:
        """List the outputs that have tokens."""
        return [x for x, layout in self.flows[node].outputs.items() if TOKENS in extents(layout)]

    def exits(self) -> list[Node]:
        """List the nodes outside that read from the region: picks, gates and Shape nodes."""
        results = (value for node in self.nodes for value in self.results(node))
        outside = (node for x in results for node in x.consumers() if node not in self.nodes)
        return list(dict.fromkeys(outside))

    def gate(self, node: Node) -> int | None:
        """Tell which input of a node, made from a mask, can shut out the tokens of another."""
        flow, name = self.flows.get(node), operator(node)
        data = [at for at, value in enumerate(node.inputs) if value in self._computed]
        if flow is None or len(data) != 1 or not is_rows(flow.inputs[data[0]]):
            return None
        if name == "Where" and data != [0]:
            at = 0
        elif name in ("Einsum", "MatMul", "Mul") and len(node.inputs) == 2:
            at = 1 - data[0]
        else:
            return None
        is_mask = node.inputs[at] in self._fed and flow.inputs.get(at, ()).count(TOKEN_AXIS) == 1
        return at if is_mask else None

    def is_zeroed(self, value: Value) -> bool:
        """Tell whether a mask makes the value 0 at the tokens that it shuts out."""
        if (node := value.producer()) is None or self.gate(node) is None:
            return False
        return node.op_type == "Mul" or (node.op_type == "Where" and 0 in map(number, node.inputs))

    def _is_needed_whole(self, value: Value) -> bool:
        others = [node for node in value.consumers() if node not in self.nodes]
        is_whole = value.is_graph_output() and not self._will_be_zeroed(value)
        return is_whole or not all(self._is_exit(node, value) for node in others)

    def _will_be_zeroed(self, value: Value) -> bool:
        layout = self.layouts[value]
        return self.is_narrowing and is_rows(layout) and TOKEN_AXIS in layout

    def _is_exit(self, node: Node, value: Value) -> bool:
        if node.graph is not self.graph:
            return False
        if operator(node) in ("Gather", "Slice") and node.inputs[0] is value:
            leads = self.layouts[value][:2] == (BATCH_AXIS, TOKEN_AXIS)
            return leads and is_rows(self.layouts[value]) and (picked(node) or [0])[0] == 1
        return operator(node) == "Shape" or self.gate(node) is not None

    def _follow(self, attentions: list[Attention], fixed: Collection[str]) -> None:
        members = {node: one for one in attentions for node in one.chain}
        for node in self.graph:
            if self.layouts.keys().isdisjoint(node.inputs) or operator(node) in RANDOM:
                continue
            attention = members.get(node)
            labels = (fused_subscripts if attention and attention.is_fused else subscripts)(node)
            if (flow := self.layouts.follow(node, labels)) is None:
                continue
            self.flows[node] = flow
            fits = self._attends(attention, node) if attention else self._is_position_wise(node)
            if fits and node.name not in fixed and self._has_all_results(node):
                self.nodes[node] = None
                for value in self.results(node):
                    self.layouts.learn(value, flow.outputs[value])
        self.attentions = [one for one in attentions if self.nodes.keys() >= {*one.chain}]

    def _has_all_results(self, node: Node) -> bool:
        """The scale and zero point of a dynamic quantizer are the only results without a layout."""
        outputs = node.outputs[: 1 if operator(node) == "DynamicQuantizeLinear" else None]
        return all(x in self.flows[node].outputs for x in outputs if use_count(x))

    def _is_position_wise(self, node: Node) -> bool:
        flow = self.flows[node]
        # The range includes 0, so it is the same without the tokens that are all zeros.
        if measures_range(node) and not (
            self.is_zeroed(x := operand(node)) or self._will_be_zeroed(x)
        ):
            return False
        others = [
            layout for at, layout in flow.inputs.items() if node.inputs[at] not in self.layouts
        ]
        return (
            not flow.mixed
            and all(extents(x) == [TOKENS] or (is_rows(x) and width(x)) for x in others)
            and all(extents(x) in ([BATCH, TOKENS], [TOKENS, BATCH]) for x in flow.outputs.values())
        )

    def _attends(self, attention: Attention, node: Node) -> bool:
        """Tokens may meet only as keys, which are the last axis of the scores and weights."""
        flow = self.flows[node]
        masks = [(at, operand(node, at)) for one, at in attention.masks if one is node]
        if not flow.outputs or any(mask in self._computed for _, mask in masks):
            return False
        result = next(iter(flow.outputs.values()))
        if node is not attention.chain[-1]:
            mixed = [TOKEN_AXIS] if node is attention.softmax else []
            is_over_keys = not mixed or [*(subscripts(node) or [()] * 3)[2]] == [-1]
            return result[-1] == TOKEN_AXIS and flow.mixed == mixed and is_over_keys
        if attention.is_fused:  # A longer list of lengths also tells where the rows start.
            lengths = [dims(x) or () for at, x in masks if is_key_mask(node, at) and rank(x) == 1]
            sums_keys = all(self.layouts.is_batch(size) for (size,) in lengths)
        else:
            labels = subscripts(node)
            sums_keys = labels is not None and labels.inputs[0][-1] not in labels.output
        joined = result[(axes_of(result, TOKENS) or axes_of(result, BATCH) or [0])[0]]
        is_joinable = joined in (BATCH_AXIS, TOKEN_AXIS) and len(flow.outputs) == 1
        return sums_keys and flow.mixed == [TOKEN_AXIS] and is_joinable

    def per_row(self, attention: Attention) -> list[Node]:
        """List the nodes that run row by row: attention, and all that has its heads first.

        Rows are cut where the tokens lie together, and never within a quantized layer.
        """
        core, chains = {*attention.chain}, {n for one in self.attentions for n in one.chain}
        free = [n for n in self.nodes if n not in chains and not measures_range(n)]
        free = [node for node in free if not definition(node).weight]
        for node in reversed(free):
            results = self.results(node)
            is_inner = operator(node) in DEQUANTIZE or not is_rows(self.layouts[results[0]])
            if is_inner and (users := {n for x in results for n in readers(x)}) and users <= core:
                core.add(node)
        last = attention.chain[-1]
        while (results := self.results(last)) and len(following := readers(results[0])) == 1:
            is_inner = operator(following[0]) in QUANTIZE or not is_rows(self.layouts[results[0]])
            if not is_inner or following[0] not in free or len(following[0].outputs) > 1:
                break
            core.add(last := following[0])
        return [node for node in self.nodes if node in core]


def measures_range(node: Node) -> bool:
    """Tell whether the node quantizes by the range of its whole input, padding included."""
    return node.op_type in ("DynamicQuantizeLinear", "DynamicQuantizeMatMul")


def _entries(graph: Graph, attention: Attention) -> Iterator[Value]:
    """Give the values of three axes from which queries, keys and values all come, latest first."""
    common = set.intersection(*map(upstream, attention.sources))
    for value in reversed([*graph.inputs, *(x for node in graph for x in node.outputs)]):
        has_width = rank(value) == 3 and static_size(value, 2) and static_size(value, 1) != 1
        if value in common and has_width and not producer(value, *DEQUANTIZE):
            yield value
