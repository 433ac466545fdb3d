"""Find attention in which a mask can give a key no weight at all."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass

from onnx_ir import DataType, Graph, Node, Value

from qpasses.graph.layout import RESHAPING
from qpasses.graph.operators import (
    attribute,
    definition,
    input_at,
    named_input,
    operand,
    operator,
    producer,
    quantized_inputs,
    weight_position,
)
from qpasses.graph.quantization import DEQUANTIZE, QUANTIZE, code_type
from qpasses.graph.sizes import rank
from qpasses.ops import MICROSOFT, Trait
from qpasses_rules.common.numbers import number
from qpasses_rules.targets.onnxruntime.padding.dependence import downstream, readers
from qpasses_rules.targets.onnxruntime.padding.subscripts import Labels, Subscripts

HIDDEN, VISIBLE = -5000.0, -1000.0
"""A key whose bias is below the first has no weight beside one whose bias is above the second.
The mildest mask in use adds -10,000, and no score comes near the gap between the two."""

_FUSED = {
    # The inputs that hold tokens, the mask of keys, and the bias of the scores.
    f"{MICROSOFT}.Attention": (1, "mask_index", "attention_bias"),
    f"{MICROSOFT}.QAttention": (1, "mask_index", ""),
    f"{MICROSOFT}.MultiHeadAttention": (3, "key_padding_mask", "attention_bias"),
    "Attention": (3, "", "attn_mask"),
}
_COUNT_MASKS = (f"{MICROSOFT}.EmbedLayerNormalization", f"{MICROSOFT}.QEmbedLayerNormalization")
_BY_POSITION = ("do_rotary", "is_causal", "softcap", "unidirectional")
_CACHES = ("past", "past_key", "nonpad_kv_seqlen")
_KEEP_SCORES = ("Cast", *RESHAPING, *QUANTIZE, *DEQUANTIZE)
_KEEP_ZERO = (*_KEEP_SCORES, "Abs", "Mul", "ThresholdedRelu")


@dataclass(frozen=True, eq=False)
class Attention:
    chain: list[Node]
    """From the product of queries and keys to the product with the values; or one fused node."""
    softmax: Node
    masks: list[tuple[Node, int]]
    """The inputs that are added to the scores, or choose among them, in order."""
    leaks: bool = False
    """A quantizer clips the masks, so that a hidden key keeps some weight."""

    @property
    def is_fused(self) -> bool:
        return len(self.chain) == 1

    @property
    def sources(self) -> list[Value]:
        """The queries, keys and values, or what a fused node projects them from."""
        if self.is_fused:
            return list(filter(None, self.softmax.inputs[: _FUSED[operator(self.softmax)][0]]))
        first, last = self.chain[0], self.chain[-1]
        return [*_factors_of(first), _factors_of(last)[1]]

    @property
    def counted(self) -> list[Value]:
        """The masks of which it knows only the sums. Their tokens are real wherever they stand."""
        sums = (producer(node.inputs[at], *_COUNT_MASKS) for node, at in self.masks)
        return [mask for node in sums if node and (mask := named_input(node, "mask"))]

    @classmethod
    def at(
        cls, node: Node, activations: Container[Value], fed: Container[Value]
    ) -> Attention | None:
        """Match at a Softmax or a fused node.

        The `activations` come after a layer, and a mask is among the values that are `fed`.
        """
        if operator(node) in _FUSED:
            given = filter(None, (named_input(node, name) for name in _FUSED[operator(node)][1:]))
            chain, masks = [node], [(node, node.inputs.index(mask)) for mask in given]
        elif operator(node) == "Softmax" and (after := _weights(node)):
            before = _scores(node, activations)
            chain, masks = [*before, node, *after], _masks(before, activations)
        else:
            return None
        # A quantizer that was calibrated without padding raises a hidden score to where it counts.
        cut = max(
            (at for at, one in enumerate(chain[: chain.index(node)]) if _raises(one)), default=0
        )
        tight = [
            (one, at)
            for one, at in masks
            if one in chain[cut:] and unclipped(operand(one, at)) is one.inputs[at]
        ]
        for some in (tight, masks):
            if any(one.inputs[at] in fed for one, at in some):
                return cls(chain, node, some, leaks=some is not tight)
        return None


def masked_attentions(graph: Graph, may_leak: bool = False) -> list[Attention]:
    """List the attentions with a mask that depends on what the inputs hold."""
    if not any("Attention" in node.op_type or node.op_type == "Softmax" for node in graph):
        return []
    layers = (n for n in graph if definition(n).has(Trait.MATMUL) or n.op_type == "Einsum")
    activations = downstream(graph, (node.outputs[0] for node in layers))
    fed = downstream(graph, graph.inputs)
    found = filter(None, (Attention.at(node, activations, fed) for node in graph))
    return [attention for attention in found if may_leak or not attention.leaks]


def unclipped(mask: Value) -> Value:
    """Give a mask as it was before a quantizer with too small a range, if it met one."""
    dequantizer = producer(mask, *DEQUANTIZE)
    quantizer = dequantizer and producer(operand(dequantizer), *QUANTIZE)
    return operand(quantizer) if quantizer and _raises(quantizer) else mask


def is_key_mask(node: Node, position: int) -> bool:
    """Tell whether an input of a fused node marks the real keys, or counts them."""
    names = _FUSED.get(operator(node))
    return names is not None and named_input(node, names[1]) is node.inputs[position]


def fused_subscripts(node: Node) -> Subscripts | None:
    """Label the axes of fused attention: batch, heads, queries, keys and depth."""
    count, mask, bias = _FUSED[operator(node)]
    uses_positions = any(attribute(node, name) for name in _BY_POSITION)
    has_cache = any(named_input(node, name) for name in _CACHES)
    ranks = {rank(input_at(node, at)) for at in range(count)}
    if uses_positions or has_cache or ranks not in ({3}, {4}) or (node.domain and ranks == {4}):
        return None
    lead, query = "b" if ranks == {3} else "bh", "k" if count == 1 else "q"
    shared = lead.replace("h", "g")  # Several heads of queries may share one of keys.
    inputs: dict[int, Labels] = dict(enumerate([f"{lead}{query}d", f"{shared}kd", f"{shared}ke"]))
    inputs = {at: labels for at, labels in inputs.items() if at < count}
    if (value := named_input(node, mask)) is not None:
        if rank(value) not in (1, 2):
            return None
        inputs[node.inputs.index(value)] = "bk"[: rank(value)]
    if (value := named_input(node, bias)) is not None:
        if not rank(value):
            return None
        inputs[node.inputs.index(value)] = f"bh{query}k"[-(rank(value) or 0) :]
    return Subscripts(inputs, f"{lead}{query}o", "k")


def _factors_of(product: Node) -> tuple[Value, Value]:
    return operand(product), operand(product, weight_position(product) or 1)


def _is_product(node: Node) -> bool:
    is_layer = definition(node).has(Trait.MATMUL) and "Dynamic" not in node.op_type
    return is_layer or (operator(node) == "Einsum" and len(node.inputs) == 2)


def _is_private(value: Value) -> bool:
    return len(readers(value)) == 1 and not value.is_graph_output()


def _scores(softmax: Node, activations: Container[Value]) -> list[Node]:
    """List the nodes from the product up to the Softmax; none if more than one way leads there."""
    chain: list[Node] = []
    value = operand(softmax)
    while (node := value.producer()) and _is_private(value):
        chain.insert(0, node)
        if _is_product(node):
            return chain
        data = [one for one in node.inputs if one is not None and one in activations]
        if len(data) != 1 or (operator(node) == "Where" and data[0] is node.inputs[0]):
            break
        value = data[0]
    return []


def _masks(scores: list[Node], activations: Container[Value]) -> list[tuple[Node, int]]:
    """List what is added to the scores, or chooses among them, once they are no longer scaled."""
    found: list[tuple[Node, int]] = []
    for node in scores[1:]:
        if operator(node) in ("Add", "Sum", "Where"):
            found += (
                (node, at) for at, value in enumerate(node.inputs) if value not in activations
            )
        elif operator(node) not in _KEEP_SCORES:
            found.clear()
    return found


def _raises(node: Node) -> bool:
    """Tell whether the node is a quantizer whose range ends above the hidden scores."""
    if operator(node) not in QUANTIZE:
        return False
    scale, zero = number(operand(node, 1)), _zero_point(input_at(node, 2))
    codes = code_type(node) or DataType.FLOAT
    if scale is None or zero is None or not codes.is_integer():
        return True
    return min((code - zero) * scale for code in (codes.min, codes.max)) >= HIDDEN


def _weights(softmax: Node) -> list[Node]:
    """Walk on to the product with the values, while a weight of 0 still stands for 0."""
    chain: list[Node] = []
    value, zero = softmax.outputs[0], _zero_point(None)
    while _is_private(value) and (node := readers(value)[0]).inputs[0] is value:
        chain.append(node)
        if operator(node) not in RESHAPING:
            places = (at.zero_point for codes, at in quantized_inputs(node) if codes is value)
            if zero is None or zero != _zero_point(input_at(node, next(places, None))):
                break
            if _is_product(node):
                return chain
            if operator(node) not in _KEEP_ZERO:
                break
            zero = _zero_point(input_at(node, 2) if operator(node) in QUANTIZE else None)
        value = node.outputs[0]
    return []


def _zero_point(value: Value | None) -> float | None:
    return 0 if value is None else number(value)
