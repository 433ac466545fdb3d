"""Run a text encoder on the real tokens of its batch alone."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial

from onnx_ir import DataType, Node, Value

from qpasses.graph.layout import RESHAPING
from qpasses.graph.operators import operand, operator, producer
from qpasses.graph.quantization import DEQUANTIZE, QuantParams
from qpasses.graph.structure import use_count
from qpasses.rewrite import ROUNDING, Builder, Editor, graph_pass, known, require
from qpasses_rules.quantize.exposing import EXPOSE
from qpasses_rules.targets.onnxruntime.padding.attention import Attention, masked_attentions
from qpasses_rules.targets.onnxruntime.padding.layouts import (
    TOKENS,
    Layout,
    axes_of,
    extents,
    is_rows,
    packed_shape,
)
from qpasses_rules.targets.onnxruntime.padding.region import Region
from qpasses_rules.targets.onnxruntime.padding.tokens import CARRIES_SEQUENCES, Tokens

_Read = Callable[[Value, Layout], Value]
"""Gives what a copy of a node reads in place of a padded value."""


# `quantize` measures the layers of the padded model, so its tokens are packed only in the end.
@graph_pass(numerics=ROUNDING, when=lambda options: not EXPOSE(options))
def pack_tokens(editor: Editor) -> None:
    """Skip a batch's padding: run the layers on the real tokens alone, and attention row by row.

    It applies where no output depends on a padded position, as after picking one token or pooling
    by the mask. `--skip-padding` makes that so for other models, and for dynamic quantization.
    """
    pending = masked_attentions(editor.model.graph)
    while pending:
        region = Region.starting(pending, editor.options.keep)
        reached = region.attentions if region else pending[:1]
        if editor.rewrite(pending[0].softmax, partial(_pack, region)):
            return  # The graph is no longer in order. The pass runs again.
        pending = [attention for attention in pending if attention not in reached]


def _pack(found: Region | None, b: Builder) -> list[Value]:
    region = known(found, "the tokens cannot be followed through attention")
    b.succeeds_root = False
    region.shrink()
    require(region.attentions, "an output or a dynamic range needs the padding; see --skip-padding")
    _Packing(b, region).build()
    return []


class _Packing:
    """Copies the region for a batch of one row, which holds all the kept tokens."""

    def __init__(self, b: Builder, region: Region) -> None:
        self._b, self._region, self._tokens = b, region, Tokens(b, region)
        self._packed: dict[tuple[Value, Layout], Value] = {}
        self._cores = [region.per_row(attention) for attention in region.attentions]

    def build(self) -> None:
        b, region = self._b, self._region
        masks = Counter(key for one in region.attentions for key in self._masks(one))
        shared = (key for key in masks if masks[key] > 1 and b.opset >= CARRIES_SEQUENCES)
        self._shared = {key: self._rows_of(*key) for key in shared}
        cores = {node: core for core in self._cores for node in core}
        for node in region.nodes:
            if node not in cores:
                self._keep(node, self._copy(node, self._read_packed))
            elif node is cores[node][-1]:
                self._keep(node, [self._attend(cores[node])])
        for node in region.exits():
            b.also_replace(node.outputs[0], self._exit(node))

    def _keep(self, node: Node, results: Sequence[Value]) -> None:
        for old, new in zip(node.outputs, results, strict=False):
            if old in self._region.results(node):
                self._packed[old, layout := self._region.layouts[old]] = new
                if is_rows(layout):
                    self._b.state_packed(new, old, self._tokens.index, packed_shape(layout))
            elif use_count(old):
                self._b.also_replace(old, new)

    def _exit(self, node: Node) -> Value:
        b, region, tokens = self._b, self._region, self._tokens
        at, value = next((at, x) for at, x in enumerate(node.inputs) if x and x in region.layouts)
        layout = region.layouts[value]
        if operator(node) == "Shape":
            bounds = (node.attributes.get_int(name) for name in ("start", "end"))
            return tokens.demand.shape(layout[slice(*bounds)])
        if region.gate(node) is None:
            return tokens.padded(self._packed[value, layout], layout, pick=node)
        padded = tokens.padded(self._packed[value, layout], layout)
        return b.like(node, *node.inputs[:at], padded, *node.inputs[at + 1 :])

    def _read_packed(self, value: Value, layout: Layout) -> Value:
        if extents(layout) and (value, layout) not in self._packed:
            if dequantizer := _dequantizer(value):
                codes = self._read_packed(operand(dequantizer), layout)
                return self._b.like(dequantizer, codes, *dequantizer.inputs[1:])
            can_gather = is_rows(layout) or extents(layout) == [TOKENS]
            require(can_gather, "the tokens of a value do not lie together")
            self._packed[value, layout] = packed = self._tokens.packed(value, layout)
            if value in self._region.layouts:
                self._b.state_packed(packed, value, self._tokens.index, packed_shape(layout))
        return self._packed.get((value, layout), value)

    def _copy(self, node: Node, read: _Read, length: Value | None = None) -> Sequence[Value]:
        """Add the node again. Scores have two axes of tokens, so their shape needs the `length`."""
        b, flow = self._b, self._region.flows[node]
        count = 1 if operator(node) in ("Expand", *RESHAPING) else None
        inputs = [
            x and read(x, flow.inputs.get(at, ())) for at, x in enumerate(node.inputs[:count])
        ]
        shape = packed_shape(flow.outputs.get(node.outputs[0], ()))
        if operator(node) == "Expand":
            b.Expand(*inputs, [abs(size) for size in shape])
        elif operator(node) not in RESHAPING:
            b.like(node, *inputs)
        elif shape.count(-1) > 1:
            b.Reshape(*inputs, b.Concat(*(length if n < 0 else [n] for n in shape), axis=0))
        else:
            b.Reshape(*inputs, shape)
        b.nodes[-1].name = node.name
        return b.nodes[-1].outputs

    def _attend(self, core: list[Node]) -> Value:
        """Run the nodes on one row at a time, and join the results."""
        b, region, tokens = self._b, self._region, self._tokens
        result = core[-1].outputs[0]
        layout = region.flows[core[-1]].outputs[result]
        stacks = b.opset < CARRIES_SEQUENCES and TOKENS in extents(layout)
        require(is_rows(layout) or not stacks, "the tokens of a value do not lie together")
        operands = dict.fromkeys(
            (_codes(operand(node, at)), own)
            for node in core
            for at, own in region.flows[node].inputs.items()
            if operand(node, at).producer() not in core
        )
        packed = {key: self._read_packed(*key) for key in operands if key[0] in region.layouts}

        shapes = {key: tokens.demand.shape(key[1]) for key in packed}

        def whole(value: Value, own: Layout) -> Value:
            # The Reshape changes nothing, but shape inference also sees a branch that is not taken.
            key = value, own
            return b.Reshape(packed[key], shapes[key]) if key in packed else value

        def at_once() -> Value:
            first = len(b.nodes)
            result = self._copy_all(core, cache(whole), tokens.demand.sizes[TOKENS])
            for node in b.nodes[first:]:  # The other branch has the original names.
                node.name = b.fresh_name(node.op_type)
            return result

        def by_row() -> Value:
            spread = {key: tokens.spread(*key) for key in operands if key not in self._shared}
            return tokens.joined(partial(one_row, spread), layout, result.dtype or DataType.FLOAT)

        def one_row(spread: dict[tuple[Value, Layout], Value], row: Value) -> Value:
            start, end = tokens.bounds(row)

            def read(value: Value, own: Layout) -> Value:
                if (value, own) in self._shared:
                    return b.SequenceAt(self._shared[value, own], row)
                if (value, own) in packed:
                    return b.Slice(packed[value, own], start, end, axes_of(own, TOKENS))
                return tokens.row(spread[value, own], own, row) if extents(own) else value

            return self._copy_all(core, cache(read), b.Sub(end, start))

        return tokens.unless_whole(by_row, at_once)

    def _copy_all(self, nodes: list[Node], outer: _Read, length: Value) -> Value:
        """Copy nodes into a subgraph, and give the result of the last."""
        copies: dict[Value, Value] = {}

        def read(value: Value, layout: Layout) -> Value:
            if value in copies:
                return copies[value]
            if dequantizer := _dequantizer(value):  # It must be beside its reader to be fused.
                codes = outer(operand(dequantizer), layout)
                return self._b.like(dequantizer, codes, *dequantizer.inputs[1:])
            return outer(value, layout)

        for node in nodes:
            copies |= zip(node.outputs, self._copy(node, read, length), strict=False)
        return copies[nodes[-1].outputs[0]]

    def _masks(self, attention: Attention) -> list[tuple[Value, Layout]]:
        layouts = ((n, at, self._region.flows[n].inputs.get(at)) for n, at in attention.masks)
        return [(_codes(operand(node, at)), layout) for node, at, layout in layouts if layout]

    def _rows_of(self, value: Value, layout: Layout) -> Value:
        """Cut a mask into its rows once, for all the layers."""
        tokens, empty = self._tokens, partial(self._b.SequenceEmpty, dtype=value.dtype)

        def by_row() -> Value:
            return tokens.listed(partial(tokens.row, tokens.spread(value, layout), layout), empty())

        return tokens.unless_whole(by_row, empty)


def _dequantizer(value: Value) -> Node | None:
    node = producer(value, *DEQUANTIZE)
    return node if node and QuantParams.of(node).per_tensor else None


def _codes(value: Value) -> Value:
    return operand(node) if (node := _dequantizer(value)) else value
