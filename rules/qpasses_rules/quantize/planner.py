"""State a model's sites, and what their schemes cost on one machine."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from onnx_ir import Model, Node

from qpasses.base.options import Options
from qpasses.graph.caches import reads_encoder
from qpasses.graph.structure import walk
from qpasses.quantization.estimates import Estimate
from qpasses.quantization.problem import Link, Observations, Planner, Problem, Site, Tap, merged
from qpasses.rewrite import Rule
from qpasses_rules.common.saturation import PROVABLY_SAFE, may_saturate
from qpasses_rules.quantize import (
    accuracy_levels,
    attention,
    filters,
    matmul_sites,
    products,
    recurrent,
    stacks,
    unit_sites,
)
from qpasses_rules.quantize.costs import Costs
from qpasses_rules.quantize.exposing import EXPOSE
from qpasses_rules.quantize.halves import WIDEN
from qpasses_rules.quantize.machine import Machine
from qpasses_rules.quantize.matmuls import WEIGHTS, quantize_matmul, quantize_table
from qpasses_rules.quantize.units import quantize_unit

_BYTE_WORTH, _BYTE_WORTH_WHEN_SIZE_COMES_FIRST = 0.003, 1e4
"""In nanoseconds. The first is enough to shrink a table, but not to choose a slower scheme."""


class Layers(NamedTuple):
    """One kind of layer: the rules that quantize it, its choices, and what those must see."""

    rules: Sequence[Rule]
    sites: Callable[[Sequence[Node], Machine, Costs], Iterable[Site | Link | None]]
    taps: Callable[[Sequence[Node], Machine], Iterable[Tap]] = lambda *_: ()


_KINDS = (
    Layers([quantize_matmul, quantize_table], matmul_sites.sites, matmul_sites.taps),
    Layers([stacks.quantize_stack], stacks.sites, stacks.taps),
    Layers([products.quantize_product], products.sites, products.taps),
    Layers([accuracy_levels.raise_accuracy_level], accuracy_levels.sites),
    Layers([recurrent.quantize_lstm, recurrent.quantize_steps], recurrent.sites, recurrent.taps),
    Layers([attention.quantize_attention], attention.sites, attention.taps),
    Layers([filters.quantize_filters], filters.sites),
    Layers([quantize_unit], unit_sites.sites, unit_sites.taps),
)


@dataclass(eq=False)
class MachinePlanner(Planner):
    targets: Sequence[str]
    machine: Machine
    preparation: str = "generic"
    opset: int = 13
    backend: str = "onnxruntime"
    kinds: Sequence[Layers] = _KINDS

    def __post_init__(self) -> None:
        self.preparation_options = {WIDEN.name: self.machine.widens_halves, EXPOSE.name: True}
        self.final_options = {PROVABLY_SAFE.name: True}

    @property
    def rules(self) -> Sequence[Rule]:
        return self.machine.rules

    def taps(self, model: Model, options: Options) -> list[Tap]:
        nodes, machine = _free_nodes(model, options), self._machine_for(options)
        return list(
            dict.fromkeys(t for kind in self._kinds(machine) for t in kind.taps(nodes, machine))
        )

    def problem(self, model: Model, options: Options, seen: Observations) -> Problem:
        nodes, machine = _free_nodes(model, options), self._machine_for(options)
        is_timed = machine.is_timed and WEIGHTS(options) != "int4"
        # With 4 bits a decoder of translations or transcripts strays far more than its KL shows.
        is_decoder_only = seen.is_decoder and not reads_encoder(model.graph)
        if WEIGHTS(options) == "int8" or (is_timed and not is_decoder_only):
            machine = replace(machine, schemes=[s for s in machine.schemes if s.bits == 8])
        rates = machine.rates.under(options)
        byte = _BYTE_WORTH if is_timed else _BYTE_WORTH_WHEN_SIZE_COMES_FIRST
        if isinstance(rates.node, Estimate):  # Size steers the plan, but takes no time.
            byte = Estimate.of(byte, dict.fromkeys(rates.node.by_cpu, 0))
        costs = Costs(rates, seen, byte, options.threads or 1, is_timed)
        found = [
            item for kind in self._kinds(machine) for item in kind.sites(nodes, machine, costs)
        ]
        sites = [item for item in found if isinstance(item, Site)]
        others = costs.of_others(model.graph, {name for site in sites for name in site.nodes})
        if machine.has_float:
            links = [item for item in found if isinstance(item, Link)]
            before, after = map(costs.of_kernels, seen.kernels)
            return Problem(sites, links, others, is_timed, saved=max(before - after, 0))
        return Problem([merged(sites)] if sites else [], (), others, is_compulsory=True)

    def _machine_for(self, options: Options) -> Machine:
        """Leave out the disabled rules, and the care that this kind of CPU does not need."""
        disabled = {name.replace("-", "_") for name in options.disable}
        saturates = self.machine.saturates and may_saturate(options)
        return replace(
            self.machine,
            schemes=[replace(scheme, saturates=saturates) for scheme in self.machine.schemes],
            rules=[rule for rule in self.machine.rules if rule.name not in disabled],
        )

    def _kinds(self, machine: Machine) -> list[Layers]:
        return [kind for kind in self.kinds if any(rule in machine.rules for rule in kind.rules)]


def _free_nodes(model: Model, options: Options) -> list[Node]:
    return [node for node in walk(model.graph) if node.name not in options.keep]
