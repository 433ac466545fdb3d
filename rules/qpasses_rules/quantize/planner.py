"""State a model's sites, and what their forms cost on one machine."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from onnx_ir import Model, Node

from qpasses import progress
from qpasses.graph.structure import walk
from qpasses.options import Options
from qpasses.planning.problem import Observations, Planner, Problem, Tap
from qpasses_rules.quantize import matmul_sites, unit_sites
from qpasses_rules.quantize.costs import Costs
from qpasses_rules.quantize.machine import Machine
from qpasses_rules.quantize.matmuls import WEIGHTS, quantize_matmul, quantize_table
from qpasses_rules.quantize.units import quantize_unit

_BYTE_WORTH, _BYTE_WORTH_WHEN_SIZE_COMES_FIRST = 0.003, 1e4
"""In nanoseconds. The first is enough to shrink a table, but not to choose a slower form."""


@dataclass(eq=False)
class MachinePlanner(Planner):
    targets: Sequence[str]
    machine: Machine
    preparation: str = "generic"
    opset: int = 13

    def __post_init__(self) -> None:
        self.rules = quantize_matmul, quantize_table, quantize_unit

    def taps(self, model: Model, options: Options) -> list[Tap]:
        nodes = _free_nodes(model, options)
        taps = [readers.tap for readers in matmul_sites.find(nodes)[0]]
        if self.machine.has_convolutions:
            taps += unit_sites.Network(nodes).taps.values()
        return taps

    def problem(self, model: Model, options: Options, seen: Observations) -> Problem:
        machine, nodes, weights = self.machine, _free_nodes(model, options), WEIGHTS(options)
        is_timed = machine.is_timed and weights != "int4"
        if weights == "int8" or (is_timed and not seen.is_decoder):
            machine = replace(machine, forms=tuple(f for f in machine.forms if f.bits == 8))
        costs = Costs(
            machine.rates, seen, _BYTE_WORTH if is_timed else _BYTE_WORTH_WHEN_SIZE_COMES_FIRST
        )
        groups, tables = matmul_sites.find(nodes)
        found = [
            matmul_sites.matmul_site(readers, machine, costs)
            for readers in progress.counted(groups, "fitting forms")
        ]
        found += [matmul_sites.table_site(lookups, machine, costs) for lookups in tables]
        network = unit_sites.Network(nodes if machine.has_convolutions else [])
        units, links = network.sites(machine, costs)
        sites = [*filter(None, found), *units]
        others = costs.of_others(model.graph, {name for site in sites for name in site.nodes})
        return Problem(sites, links, others, is_timed)


def _free_nodes(model: Model, options: Options) -> list[Node]:
    return [node for node in walk(model.graph) if node.name not in options.keep]
