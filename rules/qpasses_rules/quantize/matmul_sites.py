"""Weigh the schemes of the matmuls that read one activation, and of embedding tables."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from onnx_ir import Node, Value

from qpasses.base import progress
from qpasses.graph.operators import operator, producer
from qpasses.graph.sizes import rank
from qpasses.graph.structure import use_count
from qpasses.quantization.problem import Choice, Site, Tap, name_of_result
from qpasses.rewrite import Const
from qpasses_rules.quantize import sharing
from qpasses_rules.quantize.conditioning import Conditioning
from qpasses_rules.quantize.costs import Costs
from qpasses_rules.quantize.fitting import TRIED_COLUMNS, Fit, suits
from qpasses_rules.quantize.layers import Linear, Lookup
from qpasses_rules.quantize.machine import Machine
from qpasses_rules.quantize.matmuls import quantize_matmul, quantize_table
from qpasses_rules.quantize.recipes import LookupRecipe, MatMulRecipe, Quantizer
from qpasses_rules.quantize.schemes import Scheme, StaticInt8, WeightOnly

_LEAST_WEIGHTS, _LEAST_TABLE = 1024, 1 << 16
_FOLDED = {"LayerNormalization": Conditioning.CENTERED, "RMSNormalization": Conditioning.SMOOTHED}
_FEED_FORWARD = 2, 32
"""The least and the most that the first layers of a feed-forward block widen a row, together."""
_FEW_ROWS, _MANY_ROWS = 4, 64
"""In a run. A head, which has few where other layers have many, takes no static range: its rows say
little about the next ones, and a scale for each costs next to nothing."""
_GPTQ_PENALTY = 1e-3
"""GPTQ is free at run time. This cost keeps `quantize` from it where it gains nothing."""


@dataclass(frozen=True)
class Readers:
    """The layers that multiply one activation, and the lookups in any of their weights."""

    layers: Sequence[Linear]
    lookups: Sequence[tuple[Lookup, Linear]]

    @property
    def tap(self) -> Tap:
        return self.layers[0].tap

    @property
    def nodes(self) -> list[Node]:
        return [layer.node for layer in self.layers] + [lookup.node for lookup, _ in self.lookups]

    @property
    def weights(self) -> set[Hashable]:
        return set(map(_weight_of, self.layers))

    @property
    def folded(self) -> Conditioning:
        """How much conditioning can join the node that makes the activation."""
        source = self.tap.value.producer()
        if source is None or use_count(self.tap.value) != len(self.layers):
            return Conditioning.NONE
        if operator(source) == "Mul":  # The gain of an RMS normalization, or a gate.
            is_taken = any(Const.of(x) or producer(x, "MatMul") for x in source.inputs)
            return Conditioning.SMOOTHED if is_taken else Conditioning.NONE
        is_stored = all(map(Const.of, source.inputs[1:]))
        return _FOLDED.get(operator(source), Conditioning.NONE) if is_stored else Conditioning.NONE


def taps(nodes: Sequence[Node], machine: Machine) -> list[Tap]:
    return [readers.tap for readers in _find(nodes, machine)[0]]


def sites(nodes: Sequence[Node], machine: Machine, costs: Costs) -> Iterator[Site | None]:
    groups, tables = _find(nodes, machine)
    for sharers in progress.counted(_by_weights(groups, costs.seen.statistics), "fitting schemes"):
        yield _matmul_site(sharers, machine, costs)
    yield from (_table_site(lookups, machine, costs) for lookups in tables)


def _find(nodes: Iterable[Node], machine: Machine) -> tuple[list[Readers], list[list[Lookup]]]:
    """List the groups of matmuls, and by table the lookups that share no weight with one."""
    layers: dict[Tap, list[Linear]] = defaultdict(list)
    tables: dict[Value, list[Lookup]] = defaultdict(list)
    for node in nodes:
        layer = Linear.of(node) if quantize_matmul in machine.rules else None
        lookup = Lookup.of(node) if quantize_table in machine.rules else None
        if layer and layer.stored.size >= _LEAST_WEIGHTS * machine.has_float:
            layers[layer.tap].append(layer)
        elif lookup:
            tables[lookup.table.value].append(lookup)
    groups = []
    for readers in layers.values():
        tied = [
            (lookup, layer)
            for layer in readers
            for table in [table for table in tables if _is_tied(tables[table][0], layer)]
            for lookup in tables.pop(table)
        ]
        groups.append(Readers(readers, tied))
    # A small table is worth its codes only if they are a head's, whose float copy then goes too.
    return groups, [some for some in tables.values() if some[0].table.size >= _LEAST_TABLE]


def _weight_of(layer: Linear) -> Hashable:
    return layer.stored.value, layer.is_transposed, layer.alpha


def _by_weights(groups: Sequence[Readers], seen: Container[Tap]) -> list[list[Readers]]:
    """Join the groups that share a weight, so that it is stored once.

    A branch that did not run follows one that did, as in a decoder that merges two graphs.
    """
    observed = {weight for readers in groups if readers.tap in seen for weight in readers.weights}

    def shared(readers: Readers) -> Iterable[Hashable]:
        follows = readers.tap in seen or (readers.weights <= observed and rank(readers.tap.value))
        return readers.weights if follows else ()

    return sharing.clusters(groups, shared)


def _is_tied(lookup: Lookup, layer: Linear) -> bool:
    if lookup.table.shape != layer.shape[::-1]:
        return False
    if lookup.table.value is layer.stored.value:
        return layer.is_transposed and layer.alpha == 1
    return np.array_equal(lookup.table.tensor.numpy().T, layer.weight())


def _matmul_site(sharers: Sequence[Readers], machine: Machine, costs: Costs) -> Site | None:
    statistics = costs.seen.statistics
    seen = {
        readers.tap: statistics[readers.tap] for readers in sharers if readers.tap in statistics
    }
    layers = {_weight_of(layer): layer for readers in sharers for layer in readers.layers}.values()
    step = -(-sum(layer.shape[1] for layer in layers) // TRIED_COLUMNS)
    weight = np.hstack([layer.weight(slice(None, None, step)).copy() for layer in layers])
    if not np.isfinite(weight).all():
        return None
    runs = [(readers, seen[readers.tap].count) for readers in sharers if readers.tap in seen]
    runs = runs or [(sharers[0], 1)]
    in_float = sum(
        costs.float_product(count, *layer.shape)
        for readers, count in runs
        for layer in readers.layers
    )

    def cost(scheme: Scheme) -> float:
        return sum(_cost(scheme, readers, count, costs) for readers, count in runs)

    def choice(fit: Fit, own: Mapping[Tap, Quantizer]) -> Choice:
        scheme, rows = fit.quantizer.scheme, fit.quantizer.rows
        total = cost(scheme) + (0 if rows is None else _GPTQ_PENALTY * in_float)
        return Choice(str(scheme), total, fit.unseen_error, _recipes(sharers, fit.quantizer, own))

    schemes = [s for s in machine.schemes if all(_fits(s, own, bool(seen)) for own in sharers)]
    widening = sum(layer.shape[1] for layer in layers) / len(weight)
    if costs.is_timed and not _may_take_4_bits(widening, rows=runs[0][1]):
        schemes = [scheme for scheme in schemes if scheme.bits == 8]
    schemes = [scheme for scheme in schemes if cost(scheme) < in_float or not machine.has_float]
    is_head = runs[0][1] <= _FEW_ROWS and not costs.seen.is_decoder
    if is_head and any(other.count >= _MANY_ROWS for other in statistics.values()):
        schemes = [scheme for scheme in schemes if not scheme.needs_statistics] or schemes
    if not schemes:
        return None
    blind = ((Fit.blind(scheme), dict[Tap, Quantizer]()) for scheme in schemes)
    fits = list(sharing.fitted_together(schemes, seen, weight) if seen else blind)
    choices = [choice(*pair) for pair in fits]
    (likeliest, _), same = min(
        zip(fits, choices, strict=True), key=lambda p: _unlikeness(p[0][0].quantizer)
    )
    probe = replace(same, error=likeliest.error)  # It is run on samples that shaped it.
    names = [node.name or "" for readers in sharers for node in readers.nodes]
    return Site(names, in_float, choices, probe, is_observed=bool(seen))


def _may_take_4_bits(widening: float, rows: float) -> bool:
    """Keep over half of a prompt's products in int8, since 4 bits quicken a token but slow those.

    Layers that widen their rows save the most bytes for one activation. A head, which is wider
    still, is one of them only if it gives the logits of the last position alone.
    """
    least, most = _FEED_FORWARD
    return widening >= least and (widening <= most or rows <= 1)


def _cost(scheme: Scheme, readers: Readers, count: float, costs: Costs) -> float:
    depth = readers.tap.channels
    total = costs.conditioning(count, depth, scheme.conditioning, readers.folded)
    for layer in readers.layers:
        moved = layer.transposed_width
        total += scheme.product_cost(costs, count, *layer.shape)
        total += costs.passes(count, moved, passes=1, nodes=bool(moved))
    return total + scheme.activation_cost(costs, count, depth)


def _table_site(lookups: Sequence[Lookup], machine: Machine, costs: Costs) -> Site | None:
    table = lookups[0].table
    if not np.isfinite(table.tensor.numpy()).all():
        return None
    schemes = [WeightOnly()] + [WeightOnly(bits=4, block=32)] * any(
        s.bits < 8 for s in machine.schemes
    )
    choices = []
    for quantizer, error, _ in map(Fit.blind, schemes):
        recipe = LookupRecipe(MatMulRecipe(quantizer))
        size = table.size * (
            quantizer.scheme.bits / 8 + 4 / (quantizer.scheme.block or table.shape[1])
        )
        recipes = {name_of_result(lookup.node): recipe for lookup in lookups}
        choices.append(
            Choice(f"{quantizer.scheme.bits}-bit table", size * costs.byte, error, recipes)
        )
    names = [lookup.node.name or "" for lookup in lookups]
    return Site(names, 4 * table.size * costs.byte, choices, choices[0])


def _fits(scheme: Scheme, readers: Readers, is_observed: bool) -> bool:
    if not is_observed:
        return not scheme.conditioning and not scheme.needs_statistics
    is_ranked = scheme.conditioning != Conditioning.ROTATED or rank(readers.tap.value) is not None
    return not scheme.is_last_resort and is_ranked and suits(scheme, readers.tap.channels)


def _recipes(
    sharers: Sequence[Readers], common: Quantizer, own: Mapping[Tap, Quantizer]
) -> dict[str, object]:
    recipes: dict[str, object] = {}
    recipe_for = cache(lambda quantizer, _: MatMulRecipe(quantizer))  # Each is rounded once.
    for readers in sharers:
        quantizer = own.get(readers.tap, common)
        heads = {layer.node: recipe_for(quantizer, _weight_of(layer)) for layer in readers.layers}
        recipes |= {name_of_result(node): recipe for node, recipe in heads.items()}
        for lookup, head in readers.lookups:
            recipes[name_of_result(lookup.node)] = LookupRecipe(heads[head.node], True)
    return recipes


def _unlikeness(quantizer: Quantizer) -> tuple[bool, bool, int]:
    """Rank the schemes to probe: first those that are quick to round, and often chosen."""
    scheme = quantizer.scheme
    is_usual = isinstance(scheme, StaticInt8) and scheme.conditioning == Conditioning.ROTATED
    return quantizer.rows is not None, not is_usual, -scheme.bits
