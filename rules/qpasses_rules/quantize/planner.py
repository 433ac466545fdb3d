"""State a model's sites, and what their forms cost on one machine."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from onnx_ir import Model, Node

from qpasses import progress
from qpasses.graph.structure import walk
from qpasses.options import Options
from qpasses.planning.problem import (
    Observations,
    Planner,
    Problem,
    Site,
    Tap,
    in_groups,
    merged,
)
from qpasses.rewrite import Rule
from qpasses_rules.quantize import attention, matmul_sites, products, recurrent
from qpasses_rules.quantize.accuracy_levels import level_sites, raise_accuracy_level
from qpasses_rules.quantize.costs import Costs
from qpasses_rules.quantize.filters import filter_sites, quantize_filters
from qpasses_rules.quantize.halves import WIDEN
from qpasses_rules.quantize.machine import Machine
from qpasses_rules.quantize.matmuls import WEIGHTS, quantize_matmul, quantize_table
from qpasses_rules.quantize.unit_sites import Network
from qpasses_rules.quantize.units import quantize_unit
from qpasses_rules.quantize.windows import quantize_windows

_GROUP = 6
_BYTE_WORTH, _BYTE_WORTH_WHEN_SIZE_COMES_FIRST = 0.003, 1e4
"""In nanoseconds. The first is enough to shrink a table, but not to choose a slower form."""


@dataclass(eq=False)
class MachinePlanner(Planner):
    targets: Sequence[str]
    machine: Machine
    preparation: str = "generic"
    opset: int = 13
    rules: Sequence[Rule] = (
        quantize_matmul,
        quantize_table,
        quantize_unit,
        quantize_windows,
        quantize_filters,
        products.quantize_product,
        attention.quantize_attention,
        recurrent.quantize_lstm,
        recurrent.quantize_steps,
        raise_accuracy_level,
    )

    @property
    def preparation_options(self) -> dict[str, object]:
        return {WIDEN.name: self.machine.widens_halves}

    def taps(self, model: Model, options: Options) -> list[Tap]:
        nodes, machine = _free_nodes(model, options), self.machine
        taps = [readers.tap for readers in matmul_sites.find(nodes, machine)[0]]
        if machine.has_int8_activations:
            taps += Network(nodes, machine).taps.values()
            taps += (tap for pair in products.find(nodes).values() for tap in pair)
        if machine.has_contrib:
            taps += recurrent.find(nodes).values()
            taps += (tap for operands in attention.find(nodes).values() for tap in operands)
        return list(dict.fromkeys(taps))

    def problem(self, model: Model, options: Options, seen: Observations) -> Problem:
        machine, nodes, weights = self.machine, _free_nodes(model, options), WEIGHTS(options)
        is_timed = machine.is_timed and weights != "int4"
        if weights == "int8" or (is_timed and not seen.is_decoder):
            machine = replace(machine, forms=tuple(f for f in machine.forms if f.bits == 8))
        byte = _BYTE_WORTH if is_timed else _BYTE_WORTH_WHEN_SIZE_COMES_FIRST
        costs = Costs(machine.rates, seen, byte)
        units, links = Network(nodes if machine.has_int8_activations else [], machine).sites(costs)
        sites = [*filter(None, _unlinked_sites(nodes, machine, costs)), *units]
        others = costs.of_others(model.graph, {name for site in sites for name in site.nodes})
        if machine.has_float:
            return Problem(sites, links, others, is_timed)
        return Problem([merged(sites)] if sites else [], (), others, is_compulsory=True)


def _free_nodes(model: Model, options: Options) -> list[Node]:
    return [node for node in walk(model.graph) if node.name not in options.keep]


def _unlinked_sites(nodes: Sequence[Node], machine: Machine, costs: Costs) -> Iterator[Site | None]:
    groups, tables = matmul_sites.find(nodes, machine)
    groups = matmul_sites.with_twins(groups, costs.seen.statistics)
    for readers in progress.counted(groups, "fitting forms"):
        yield matmul_sites.matmul_site(readers, machine, costs)
    for lookups in tables:
        yield matmul_sites.table_site(lookups, machine, costs)
    # Attention's two products take turns, and only like layers are grouped.
    pairs = [products.product_site(*pair, machine, costs) for pair in products.find(nodes).items()]
    yield from (*in_groups(pairs[::2], _GROUP), *in_groups(pairs[1::2], _GROUP))
    if machine.has_contrib:
        yield from in_groups(level_sites(nodes, costs), _GROUP)
        yield from (
            recurrent.recurrent_site(*layer, costs) for layer in recurrent.find(nodes).items()
        )
        for node, taps in attention.find(nodes).items():
            yield attention.attention_site(node, taps, costs)
    if not machine.has_int8_activations:
        yield from filter_sites(nodes, costs)
