"""Weigh the forms of the matmuls that read one activation, and of embedding tables."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from onnx_ir import Node, Value

from qpasses.graph.operators import operator, producer
from qpasses.graph.sizes import rank
from qpasses.graph.structure import use_count
from qpasses.planning.problem import Choice, Site, Statistics, Tap, name_of_result
from qpasses.rewrite import Const
from qpasses_rules.quantize.costs import Costs
from qpasses_rules.quantize.fitting import TRIED_COLUMNS, Fit, fitted, suits
from qpasses_rules.quantize.forms import DYNAMIC, Activation, Conditioning, Form
from qpasses_rules.quantize.layers import Linear, Lookup
from qpasses_rules.quantize.machine import Machine
from qpasses_rules.quantize.recipes import Intake, LookupRecipe, MatMulRecipe

_LEAST_WEIGHTS, _LEAST_TABLE = 1024, 1 << 16
_FOLDED = {"LayerNormalization": Conditioning.CENTERED, "RMSNormalization": Conditioning.SMOOTHED}
_TROUBLE = 1e-3
"""Compensation is free at run time. This cost keeps `quantize` from it where it gains nothing."""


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


def find(nodes: Iterable[Node], machine: Machine) -> tuple[list[Readers], list[list[Lookup]]]:
    """List the groups of matmuls, and by table the lookups that share no weight with one."""
    layers: dict[Value, list[Linear]] = defaultdict(list)
    tables: dict[Value, list[Lookup]] = defaultdict(list)
    for node in nodes:
        if (layer := Linear.of(node)) and layer.stored.size >= _LEAST_WEIGHTS * machine.has_float:
            layers[layer.x].append(layer)
        elif (
            machine.has_tables and (lookup := Lookup.of(node)) and lookup.table.size >= _LEAST_TABLE
        ):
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


def with_twins(groups: Sequence[Readers], seen: Container[Tap]) -> list[Readers]:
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


def matmul_site(readers: Readers, machine: Machine, costs: Costs) -> Site | None:
    seen, depth = costs.seen.statistics.get(readers.tap), readers.tap.channels
    step = -(-sum(layer.shape[1] for layer in readers.layers) // TRIED_COLUMNS)
    weight = np.hstack([layer.weight(slice(None, None, step)).copy() for layer in readers.layers])
    if not np.isfinite(weight).all():
        return None
    count = seen.count if seen else 1

    def cost(form: Form | None) -> float:
        total = sum(costs.product(count, depth, layer.shape[1], form) for layer in readers.layers)
        if form:
            total += costs.conditioning(count, depth, form, readers.folded)
            total += costs.rounding(count, depth, form)
        return total

    forms = [form for form in machine.forms if _fits(form, readers, seen)]
    forms = [form for form in forms if cost(form) < cost(None) or not machine.has_float]

    def choice(intake: Intake, error: float) -> Choice:
        total = cost(intake.form) + (0 if intake.rows is None else _TROUBLE * cost(None))
        return Choice(str(intake.form), total, error, _recipes(readers, intake, machine))

    if not forms:
        return None
    fits = list(fitted(forms, seen, weight, machine) if seen else map(Fit.blind, forms))
    choices = [choice(fit.intake, fit.unseen_error) for fit in fits]
    likeliest, same = min(zip(fits, choices, strict=True), key=lambda p: _unlikeness(p[0].intake))
    probe = replace(same, error=likeliest.error)  # It is run on samples that shaped it.
    names = [node.name or "" for node in readers.nodes]
    return Site(names, cost(None), choices, probe, is_observed=seen is not None)


def table_site(lookups: Sequence[Lookup], machine: Machine, costs: Costs) -> Site | None:
    table = lookups[0].table
    if not np.isfinite(table.tensor.numpy()).all():
        return None
    forms = [Form(Activation.FLOAT)]
    forms += [Form(Activation.FLOAT, bits=4, block=32)] * any(f.bits < 8 for f in machine.forms)
    choices = []
    for intake, error, _ in map(Fit.blind, forms):
        recipe = LookupRecipe(MatMulRecipe(intake))
        size = table.size * (intake.form.bits / 8 + 4 / (intake.form.block or table.shape[1]))
        recipes = {name_of_result(lookup.node): recipe for lookup in lookups}
        choices.append(Choice(f"{intake.form.bits}-bit table", size * costs.byte, error, recipes))
    names = [lookup.node.name or "" for lookup in lookups]
    return Site(names, 4 * table.size * costs.byte, choices, choices[0])


def _fits(form: Form, readers: Readers, seen: Statistics | None) -> bool:
    if seen is None:
        return not form.conditioning and form.activation != Activation.STATIC
    is_ranked = form.conditioning != Conditioning.ROTATED or rank(readers.tap.value) is not None
    return form != DYNAMIC and is_ranked and suits(form, readers.tap.channels)


def _recipes(readers: Readers, intake: Intake, machine: Machine) -> dict[str, object]:
    if intake.form == DYNAMIC and machine.saturates:
        largest = np.full(readers.tap.channels, 255, np.float32)
        intake = replace(intake, loads=(largest, largest))
    heads = {layer.node: MatMulRecipe(intake, machine.has_contrib) for layer in readers.layers}
    heads |= {twin.node: heads[layer.node] for twin, layer in readers.twins}
    lookups = {
        lookup.node: LookupRecipe(heads[head.node], True) for lookup, head in readers.lookups
    }
    return {name_of_result(node): recipe for node, recipe in (*heads.items(), *lookups.items())}


def _unlikeness(intake: Intake) -> tuple[bool, bool, int]:
    """Rank the forms to probe: first those that are quick to round, and often chosen."""
    usual = Form(Activation.STATIC, Conditioning.ROTATED)
    return intake.rows is not None, intake.form != usual, -intake.form.bits
