"""Attention over many keys, where its two products take more time than the layers around it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import attribute, operand, operator
from qpasses.graph.sizes import rank, static_size
from qpasses.graph.structure import use_count
from qpasses.ops import MICROSOFT
from qpasses.quantization.problem import PLAN, Choice, Site, Statistics, Tap, name_of_result
from qpasses.rewrite import LOSSY, Array, Builder, any_of, known, require, rule
from qpasses.runtime.client import Runtime
from qpasses_rules.common.saturation import SAFE_CODE
from qpasses_rules.quantize.conditioning import Conditioner, floored
from qpasses_rules.quantize.costs import PASSES, Costs
from qpasses_rules.quantize.grids import Grid
from qpasses_rules.quantize.layers import UNPLANNED, name_after, planned
from qpasses_rules.quantize.machine import Machine
from qpasses_rules.quantize.schemes.static import INTEGER_MATMUL
from qpasses_rules.quantize.statements import as_function

_ATTENTION = f"{MICROSOFT}.MultiHeadAttention"
_LARGEST_WEIGHT = 255
_UNSIGNED, _SIGNED = Grid(np.float32(1), np.uint8(128)), Grid(np.float32(1), np.int8(0))
_OPERAND_PASSES = 4
"""An operand is shifted, scaled, rounded, and split into heads."""
_HEAD_NODES = 8


@dataclass(frozen=True)
class AttentionRecipe:
    """Each conditioner turns its operand into a number of steps."""

    queries: Conditioner
    keys: Conditioner
    """Its shift adds the same to all the scores of a query, which Softmax ignores."""
    values: Conditioner
    """The weights of a query add up to 1, so its shift comes out whole."""
    bound: int | None = SAFE_CODE
    """On the codes of keys and values, where the kernel may saturate."""
    runtime: Runtime = field(default_factory=Runtime)
    rounds_weights: bool = True
    """If not, the scores alone are multiplied in int8, and the values stay float."""

    @classmethod
    def parse(cls, plain: Mapping[str, Any]) -> AttentionRecipe:
        steps = np.full(plain["channels"], plain["step"], np.float32)
        centered = Conditioner(steps * plain["shift"], steps)
        return cls(
            Conditioner(None, steps),
            centered,
            centered,
            rounds_weights=plain.get("rounds_weights", True),
        )

    @classmethod
    def fit(
        cls, seen: Sequence[Statistics], heads: int, bound: int | None, runtime: Runtime
    ) -> AttentionRecipe:
        queries, keys, values = seen
        q = floored(np.maximum(queries.high, -queries.low)) / 127
        k, v = (
            floored(np.maximum(x.high - x.mean, x.mean - x.low)) / (bound or 127)
            for x in (keys, values)
        )
        # The two steps of a channel must multiply to the same throughout a head.
        products = (q * k).reshape(heads, -1)
        room = np.sqrt(products.max(1, keepdims=True) / products).ravel()
        centered = Conditioner(keys.mean, k * room), Conditioner(values.mean, v)
        return cls(Conditioner(None, q * room), *centered, bound, runtime)

    def score_steps(self, heads: int) -> Array:
        assert self.queries.factors is not None and self.keys.factors is not None
        return np.asarray((self.queries.factors * self.keys.factors).reshape(heads, -1)[:, 0])


@rule(any_of(_ATTENTION), numerics=LOSSY, when=PLAN)
def quantize_attention(b: Builder) -> Value:
    """Multiply in int8 for the scores and the context of attention, as `quantize` has planned.

    The heads take turns, so that the scores of one stay in the cache. The weights of each query
    get a scale of their own, since a spread-out row would round to nothing beside a sharp one.
    Rounding them costs about what it saves, so a plan may leave the context in float.
    """
    recipe = known(planned(b, AttentionRecipe), UNPLANNED)
    require(_is_plain(b.root), UNPLANNED)
    b.require_opset(14, "a Reshape that takes a size of 0 literally")
    q, k, v = (operand(b.root, position) for position in range(3))
    heads = attribute(b.root, "num_heads")
    scale = attribute(b.root, "scale") or ((static_size(q, -1) or 0) / heads) ** -0.5
    scales = np.float32(scale) * recipe.score_steps(heads)

    queries = _in_heads(b, q, recipe.queries, _UNSIGNED, heads)
    keys = _in_heads(b, k, recipe.keys, _SIGNED, heads, recipe.bound)
    keys = [b.Transpose(x, perm=[0, 2, 1]) for x in keys]
    if recipe.rounds_weights:
        values = _in_heads(b, v, recipe.values, _SIGNED, heads, recipe.bound)
    else:
        values = _split(b, v, heads)
    parts = zip(queries, keys, values, scales, strict=True)
    y = b.Concat(*(_head(b, *part) for part in parts), axis=2)
    softmax = as_function(next(n for n in b.nodes if n.op_type == "Softmax"), recipe.runtime)
    b.state(lambda *operands: _attend(recipe, scales, softmax, *operands), q, k, v)
    if recipe.rounds_weights:
        y = b.Add(b.Mul(y, recipe.values.factors), recipe.values.shift)
    name_after(b, b.root)
    return y


def _in_heads(
    b: Builder, x: Value, conditioner: Conditioner, grid: Grid, heads: int, bound: int | None = None
) -> Sequence[Value]:
    centered = x if conditioner.shift is None else b.Add(x, -conditioner.shift)
    return _split(b, grid.quantize(b, conditioner.build(b, centered), bound), heads)


def _split(b: Builder, x: Value, heads: int) -> Sequence[Value]:
    return b.multi("Split", heads, x, axis=2, split=[(static_size(x, 2) or 0) // heads] * heads)


def _head(b: Builder, queries: Value, keys: Value, values: Value, scale: np.float32) -> Value:
    one = np.float32(1)
    weights = b.Softmax(
        b.op(INTEGER_MATMUL, queries, keys, scale, one, _UNSIGNED.zero_point), axis=-1
    )
    if values.dtype == DataType.FLOAT:
        return b.MatMul(weights, values)
    steps = b.Mul(b.ReduceMax(weights, axes=[-1]), 1 / _LARGEST_WEIGHT)
    rows = b.QuantizeLinear(b.Flatten(weights, axis=2), b.Reshape(steps, [-1]), axis=0)
    codes = b.Reshape(rows, b.Shape(weights), allowzero=1)
    return b.Mul(b.op(INTEGER_MATMUL, codes, values, one, one), steps)


def _attend(
    recipe: AttentionRecipe,
    scales: Array,
    softmax: Callable[[Array], Array],
    q: Array,
    k: Array,
    v: Array,
) -> Array:
    low, high = (-recipe.bound, recipe.bound) if recipe.bound else (-128, 127)
    operands = (
        _SIGNED.steps(recipe.queries.activation(q)),
        _SIGNED.steps(recipe.keys.activation(k)).clip(low, high),
        _SIGNED.steps(recipe.values.activation(v)).clip(low, high) if recipe.rounds_weights else v,
    )
    in_heads = (np.split(x, len(scales), axis=2) for x in operands)
    contexts = []
    for queries, keys, values, scale in zip(*in_heads, scales, strict=True):
        scores = queries @ keys.swapaxes(1, 2)
        weights = softmax(np.multiply(scores, scale, out=scores))
        if not recipe.rounds_weights:
            contexts.append(weights @ values)
            continue
        steps = weights.max(-1, keepdims=True, initial=0) * np.float32(1 / _LARGEST_WEIGHT)
        codes = np.rint(np.divide(weights, steps, out=scores), out=scores)
        contexts.append(codes @ values * steps)
    y = np.concatenate(contexts, 2)
    return y * recipe.values.factors + recipe.values.shift if recipe.rounds_weights else y


def _is_plain(node: Node) -> bool:
    """Tell whether it attends to every key, with no bias and no cache."""
    if operator(node) != _ATTENTION or len(node.inputs) < 3 or any(node.inputs[3:]):
        return False
    if attribute(node, "unidirectional") or any(map(use_count, node.outputs[1:])):
        return False
    return all(
        x and x.dtype == DataType.FLOAT and rank(x) == 3 and static_size(x, -1)
        for x in node.inputs[:3]
    )


def _find(nodes: Iterable[Node]) -> dict[Node, list[Tap]]:
    return {
        node: [Tap(x, -1, static_size(x, -1) or 0) for x in node.inputs[:3] if x]
        for node in filter(_is_plain, nodes)
    }


def taps(nodes: Iterable[Node], _: Machine) -> list[Tap]:
    return [tap for operands in _find(nodes).values() for tap in operands]


def sites(nodes: Iterable[Node], machine: Machine, costs: Costs) -> list[Site | None]:
    return [_site(node, operands, machine, costs) for node, operands in _find(nodes).items()]


def _site(node: Node, taps: Sequence[Tap], machine: Machine, costs: Costs) -> Site | None:
    seen = [costs.seen.statistics[tap] for tap in taps if tap in costs.seen.statistics]
    if len(seen) < len(taps) or costs.seen.is_decoder:
        return None
    heads, rates, (queries, keys, _) = attribute(node, "num_heads"), costs.rates, seen
    batch = costs.seen.shapes.get(operand(node), [1])[0]
    scores = heads * queries.count * keys.count / max(batch, 1)
    to_score, to_mix = (scores * tap.channels / heads for tap in taps[::2])
    q, k, v = (x.count * tap.channels * _OPERAND_PASSES for x, tap in zip(seen, taps, strict=True))
    softmax = scores * PASSES["Softmax"] * rates.element
    # A product in float writes its scores at no less cost than one in integers.
    in_float = (to_score + to_mix) * rates.float_product + softmax + scores * rates.element
    scoring = to_score * rates.int8_product + (scores + q + k) * rates.element + softmax
    scoring += heads * _HEAD_NODES * rates.node
    # The weights are searched for their peaks, and then rounded a row at a time, on one thread.
    rounding = (scores + v) * rates.element + scores * costs.serial_element
    in_codes = to_mix * rates.int8_product + rounding + heads * _HEAD_NODES * rates.node
    rounds_weights = in_codes < to_mix * rates.float_product
    cost = scoring + min(in_codes, to_mix * rates.float_product)
    fit = AttentionRecipe.fit(
        seen, heads, SAFE_CODE if machine.saturates else None, costs.seen.runtime
    )
    recipes = {name_of_result(node): replace(fit, rounds_weights=rounds_weights)}
    choice = Choice("int8 attention", cost, 1, recipes)
    return Site([node.name or ""], in_float, [choice], choice) if cost < in_float else None
