"""Weigh the schemes of the matmuls that read one activation, and of embedding tables."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from onnx_ir import Node, Value

from qpasses.base import progress
from qpasses.graph.operators import operator, producer
from qpasses.graph.sizes import rank
from qpasses.graph.structure import use_count
from qpasses.quantization.problem import Choice, Site, Statistics, Tap, name_of_result
from qpasses.rewrite import Const
from qpasses_rules.quantize.conditioning import Conditioning
from qpasses_rules.quantize.costs import Costs
from qpasses_rules.quantize.fitting import TRIED_COLUMNS, Fit, fitted, suits
from qpasses_rules.quantize.layers import Linear, Lookup
from qpasses_rules.quantize.machine import Machine
from qpasses_rules.quantize.matmuls import quantize_matmul, quantize_table
from qpasses_rules.quantize.recipes import LookupRecipe, MatMulRecipe, Quantizer
from qpasses_rules.quantize.schemes import Scheme, StaticInt8, WeightOnly

_LEAST_WEIGHTS, _LEAST_TABLE = 1024, 1 << 16
_FOLDED = {"LayerNormalization": Conditioning.CENTERED, "RMSNormalization": Conditioning.SMOOTHED}
_GPTQ_PENALTY = 1e-3
"""GPTQ is free at run time. This cost keeps `quantize` from it where it gains nothing."""


@dataclass(frozen=True)
class Readers:
    """The layers that multiply one activation, and the lookups in any of their weights."""

    layers: Sequence[Linear]
    lookups: Sequence[tuple[Lookup, Linear]]
    twins: Sequence[tuple[Linear, Linear]] = ()
    """Layers that no sample reached, each with the layer here that has its weight."""

    @property
    def tap(self) -> Tap:
        return Tap(self.layers[0].x, -1, self.layers[0].shape[0])

    @property
    def nodes(self) -> list[Node]:
        layers = [*self.layers, *(twin for twin, _ in self.twins)]
        return [layer.node for layer in layers] + [lookup.node for lookup, _ in self.lookups]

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
    for readers in progress.counted(_with_twins(groups, costs.seen.statistics), "fitting schemes"):
        yield _matmul_site(readers, machine, costs)
    yield from (_table_site(lookups, machine, costs) for lookups in tables)


def _find(nodes: Iterable[Node], machine: Machine) -> tuple[list[Readers], list[list[Lookup]]]:
    """List the groups of matmuls, and by table the lookups that share no weight with one."""
    layers: dict[Value, list[Linear]] = defaultdict(list)
    tables: dict[Value, list[Lookup]] = defaultdict(list)
    for node in nodes:
        layer = Linear.of(node) if quantize_matmul in machine.rules else None
        lookup = Lookup.of(node) if quantize_table in machine.rules else None
        if layer and layer.stored.size >= _LEAST_WEIGHTS * machine.has_float:
            layers[layer.x].append(layer)
        elif lookup and lookup.table.size >= _LEAST_TABLE:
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
    return groups, list(tables.values())


def _with_twins(groups: Sequence[Readers], seen: Container[Tap]) -> list[Readers]:
    """Let a branch that did not run follow one that did, as in a decoder that merges two graphs."""

    def weights(readers: Readers) -> tuple[tuple[Value, bool], ...]:
        return tuple((layer.stored.value, layer.is_transposed) for layer in readers.layers)

    leaders = {weights(readers): k for k, readers in enumerate(groups) if readers.tap in seen}
    joined = dict(enumerate(groups))
    for number, readers in enumerate(groups):
        first = leaders.get(weights(readers))
        if readers.tap not in seen and first is not None and rank(readers.tap.value):
            leader = joined[first]
            pairs = [*zip(joined.pop(number).layers, leader.layers, strict=True)]
            tied = [(lookup, dict(pairs)[head]) for lookup, head in readers.lookups]
            joined[first] = Readers(
                leader.layers, [*leader.lookups, *tied], [*leader.twins, *pairs]
            )
    return list(joined.values())


def _is_tied(lookup: Lookup, layer: Linear) -> bool:
    if lookup.table.shape != layer.shape[::-1]:
        return False
    if lookup.table.value is layer.stored.value:
        return layer.is_transposed and layer.alpha == 1
    return np.array_equal(lookup.table.tensor.numpy().T, layer.weight())


def _matmul_site(readers: Readers, machine: Machine, costs: Costs) -> Site | None:
    seen, depth = costs.seen.statistics.get(readers.tap), readers.tap.channels
    step = -(-sum(layer.shape[1] for layer in readers.layers) // TRIED_COLUMNS)
    weight = np.hstack([layer.weight(slice(None, None, step)).copy() for layer in readers.layers])
    if not np.isfinite(weight).all():
        return None
    count = seen.count if seen else 1

    widths = [layer.shape[1] for layer in readers.layers]
    in_float = sum(costs.float_product(count, depth, columns) for columns in widths)

    def cost(scheme: Scheme) -> float:
        mixing = costs.conditioning(count, depth, scheme.conditioning, readers.folded)
        products = sum(scheme.product_cost(costs, count, depth, columns) for columns in widths)
        return mixing + scheme.activation_cost(costs, count, depth) + products

    def choice(quantizer: Quantizer, error: float) -> Choice:
        total = cost(quantizer.scheme) + (0 if quantizer.rows is None else _GPTQ_PENALTY * in_float)
        return Choice(str(quantizer.scheme), total, error, _recipes(readers, quantizer))

    schemes = [scheme for scheme in machine.schemes if _fits(scheme, readers, seen)]
    schemes = [scheme for scheme in schemes if cost(scheme) < in_float or not machine.has_float]
    if not schemes:
        return None
    fits = list(fitted(schemes, seen, weight) if seen else map(Fit.blind, schemes))
    choices = [choice(fit.quantizer, fit.unseen_error) for fit in fits]
    likeliest, same = min(
        zip(fits, choices, strict=True), key=lambda p: _unlikeness(p[0].quantizer)
    )
    probe = replace(same, error=likeliest.error)  # It is run on samples that shaped it.
    names = [node.name or "" for node in readers.nodes]
    return Site(names, in_float, choices, probe, is_observed=seen is not None)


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


def _fits(scheme: Scheme, readers: Readers, seen: Statistics | None) -> bool:
    if seen is None:
        return not scheme.conditioning and not scheme.needs_statistics
    is_ranked = scheme.conditioning != Conditioning.ROTATED or rank(readers.tap.value) is not None
    return not scheme.is_last_resort and is_ranked and suits(scheme, readers.tap.channels)


def _recipes(readers: Readers, quantizer: Quantizer) -> dict[str, object]:
    heads = {layer.node: MatMulRecipe(quantizer) for layer in readers.layers}
    heads |= {twin.node: heads[layer.node] for twin, layer in readers.twins}
    lookups = {
        lookup.node: LookupRecipe(heads[head.node], True) for lookup, head in readers.lookups
    }
    return {name_of_result(node): recipe for node, recipe in (*heads.items(), *lookups.items())}


def _unlikeness(quantizer: Quantizer) -> tuple[bool, bool, int]:
    """Rank the schemes to probe: first those that are quick to round, and often chosen."""
    scheme = quantizer.scheme
    is_usual = isinstance(scheme, StaticInt8) and scheme.conditioning == Conditioning.ROTATED
    return quantizer.rows is not None, not is_usual, -scheme.bits
