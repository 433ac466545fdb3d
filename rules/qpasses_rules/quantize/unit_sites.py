"""Weigh the convolutions of a network, whose codes can pass from each to the next."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from math import inf

import numpy as np
from onnx_ir import Node, Value

from qpasses.graph.operators import weight_position
from qpasses.graph.structure import is_read_once
from qpasses.quantization.problem import Choice, Link, Site, Statistics, Tap, merged
from qpasses.rewrite import Array, Const
from qpasses_rules.quantize.conditioning import floored
from qpasses_rules.quantize.costs import Costs
from qpasses_rules.quantize.grids import Grid
from qpasses_rules.quantize.layers import ACTIVATIONS, GATING, Unit
from qpasses_rules.quantize.machine import Machine
from qpasses_rules.quantize.units import Coding, UnitRecipe
from qpasses_rules.quantize.windows import quantize_windows, window_choices

_FORM = "static int8"
_CHANNEL_GROUP, _NARROW = 4, 16
"""onnxruntime's quick kernel takes input channels in fours, and its matmul wants deep ones."""
_EQUALIZATION = 0.35
"""SmoothQuant's alpha for images. Below a half, since weights lose the most on few channels."""
_UNFOLDING = 10
"""The nodes that turn a convolution with a float result into a matmul."""
_FLOAT_RESULT_ERROR = 0.7
"""The share of a unit's error that does not come from rounding its result."""


_NONLINEAR = (*ACTIVATIONS, "Mul")
"""The carriers that a channel's factor does not pass through."""
_PASSES = {
    "BatchNormalization": (1, 1.5),
    "HardSwish": (0.7, 1.5),
    "Mul": (0.7, 1.4),
    "Sigmoid": (1, 1.5),
}
"""Measured on onnxruntime: in float, where it fuses some with their neighbours, and in codes."""
_PASSES_THROUGH_FLOAT = 4.5
"""Those of a HardSwish between DequantizeLinear and QuantizeLinear."""
_BROADCAST_ROW = 60
"""What QLinearMul spends on each position over which it broadcasts a gate, in elements."""
_ALIKE_STEPS = 1.5
"""A tensor that others read too takes a Concat's steps if those are at most this much coarser."""


def taps(nodes: Sequence[Node], machine: Machine) -> Iterable[Tap]:
    return _Network(nodes, machine).taps.values()


def sites(nodes: Sequence[Node], machine: Machine, costs: Costs) -> list[Site | Link]:
    return _Network(nodes, machine).sites(costs)


class _Network:
    """The units among some nodes: the convolutions, and the carriers that they feed."""

    def __init__(self, nodes: Sequence[Node], machine: Machine) -> None:
        self._nodes, self._machine, free = nodes, machine, set(nodes)
        self._writers: dict[Value, Unit] = {}
        for unit in filter(None, map(Unit.starting_at, nodes)):
            if unit.last in free and self._takes(unit):
                self._writers[unit.result] = unit
        self._readers: dict[Value, list[Unit]] = {value: [] for value in self._writers}
        for unit in self._writers.values():
            for value in unit.inputs:
                self._readers.setdefault(value, []).append(unit)
        self._layouts = dict(
            pair for unit in self._writers.values() for pair in unit.layouts.items()
        )
        self.taps = {value: Tap(value, 1, self._layouts[value][1]) for value in self._readers}
        self._sharers: dict[Value, list[Unit]] = defaultdict(list)
        for unit in self._writers.values():
            self._sharers[unit.weight.value if unit.is_convolution else unit.result].append(unit)

    def _is_shared(self, unit: Unit) -> bool:
        return unit.is_convolution and len(self._sharers[unit.weight.value]) > 1

    def _takes(self, unit: Unit) -> bool:
        layouts = set(unit.layouts.values())
        if not all(all(layout) for layout in layouts):
            return False
        if unit.is_convolution:
            is_plain = unit.node.op_type == "Conv" or unit.groups == 1
            return is_plain and bool(np.isfinite(unit.filters()).all())
        kind, machine = unit.node.op_type, self._machine
        is_rare = kind in ACTIVATIONS or (kind in GATING and machine.has_float)
        if is_rare and not machine.has_contrib:
            return False
        readers = {node.op_type for node in unit.result.consumers()}
        if kind == "GlobalAveragePool" and machine.has_float and "Conv" not in readers:
            return False  # It gives one row for each sample, which is too few to fit a range to.
        is_alike = len(layouts) == 1 or kind == "Concat"
        is_fed = any(value in self._writers for value in unit.inputs)
        return is_alike and is_fed and unit.result in self._before_a_layer

    @cached_property
    def _before_a_layer(self) -> set[Value | None]:
        """The values that only other layers are still to work on.

        The rest are heads, and stay float, so that no range clips a rare score. A head ends at a
        residual sum that layers read too.
        """
        found: set[Value | None] = set()
        heads: set[Value | None] = set()
        for node in reversed([node for node in self._nodes if node.op_type != "Shape"]):
            heads.update(value for value in node.outputs if value.is_graph_output())
            is_layer = weight_position(node) is not None
            if is_inner := is_layer or not found.isdisjoint(node.outputs):
                found.update(node.inputs)
            is_residual = is_inner and node.op_type == "Add" and not any(map(Const.of, node.inputs))
            if not (is_layer or is_residual or heads.isdisjoint(node.outputs)):
                heads.update(node.inputs)
        return found - heads if self._machine.has_float else found

    def sites(self, costs: Costs) -> list[Site | Link]:
        observed = costs.seen.statistics
        seen = {value: observed[tap] for value, tap in self.taps.items() if tap in observed}
        codings = self._codings(seen)
        sites: dict[Node, Site] = {}
        # A weight is stored once only if all its layers are quantized, or none.
        for units in self._sharers.values():
            if all(value in seen for unit in units for value in unit.layouts):
                own = [site for unit in units if (site := self._site(unit, seen, codings, costs))]
                if len(own) == len(units):
                    sites |= dict.fromkeys((unit.node for unit in units), _joined(own))
        return [*dict.fromkeys(sites.values()), *self._links(sites, seen, costs)]

    def _site(
        self,
        unit: Unit,
        seen: Mapping[Value, Statistics],
        codings: Mapping[Value, Coding],
        costs: Costs,
    ) -> Site | None:
        inputs, name = tuple(codings[value] for value in unit.inputs), unit.result.name or ""
        result, runtime, machine = codings[unit.result], costs.seen.runtime, self._machine
        names, written = [unit.node.name or ""], _elements(seen[unit.result])
        read = sum(_elements(seen[value]) for value in unit.inputs)
        if not unit.is_convolution:
            cost = costs.rates.element * max(read, written) / len(inputs)
            in_float, in_codes = _passes(unit, seen, codings)
            recipes = {name: UnitRecipe(inputs, result, runtime)}
            choice = Choice(_FORM, in_codes * cost, 1, recipes, is_linked=True)
            is_inner = len(self._readers[unit.result]) >= len(unit.result.uses())
            return Site(names, in_float * cost, [choice], None if is_inner else choice)
        is_transposed = unit.node.op_type == "ConvTranspose"
        work = machine.transposed_work(unit.node) if is_transposed else 1
        if work is None:
            return None
        groups, outputs, depth, taps = unit.filters().shape
        count = seen[unit.inputs[0] if is_transposed else unit.result].count
        padding = (
            -depth % _CHANNEL_GROUP
            if machine.has_contrib and groups == 1 and not is_transposed
            else 0
        )
        in_float = costs.convolution(count, groups * outputs, depth, taps, in_codes=False)
        cost = work * costs.convolution(
            count, groups * outputs, depth + padding, taps, in_codes=True
        )
        choices = []
        if unit.result in self._before_a_layer:
            recipe = UnitRecipe(inputs, result, runtime, padding, machine.saturates)
            choices.append(Choice(_FORM, cost, 1, {name: recipe}, is_linked=True))
        probe = choices[0] if choices else None
        layout = costs.rates.conversion * (read + 3 * written) + _UNFOLDING * costs.rates.node
        is_dense = groups == 1 and depth >= _NARROW
        # With no unit before it but an activation, its input may well be float.
        before = self._writers.get(unit.inputs[0])
        reads_floats = before is None or before.node.op_type in _NONLINEAR
        has_windows = quantize_windows in machine.rules and not is_transposed
        if has_windows and is_dense and reads_floats and not self._is_shared(unit):
            found = window_choices(unit, seen, codings, machine, costs)
            choices += (replace(own, cost=own.cost + layout) for own in found)
            # The others' errors are only scaled from the probe's, so it is a middling one.
            by_error = sorted(choices, key=lambda choice: choice.error)
            probe = by_error[len(by_error) // 2] if by_error else None
        elif is_dense or not machine.has_contrib:
            cost += layout + costs.rates.element * count * depth * taps * (taps > 1) / 4
            recipes = {name: UnitRecipe(inputs, None, runtime, 0, machine.saturates)}
            choices.append(Choice(f"{_FORM}, float result", cost, _FLOAT_RESULT_ERROR, recipes))
        return Site(names, in_float, choices, probe or choices[0]) if choices else None

    def _links(
        self, sites: Mapping[Node, Site], seen: Mapping[Value, Statistics], costs: Costs
    ) -> Iterator[Link]:
        for value, statistics in seen.items():
            writer = sites.get(self._writers[value].node) if value in self._writers else None
            users = [node for node in value.consumers() if node.op_type != "Shape"]
            readers = dict.fromkeys([*map(sites.get, users), *[None] * value.is_graph_output()])
            cost = costs.rates.conversion * _elements(statistics) + 3 * costs.rates.node
            for reader in readers:
                if first := writer or reader:
                    yield Link(first, reader if writer else None, cost / len(readers) ** 0.5)

    def _codings(self, seen: Mapping[Value, Statistics]) -> dict[Value, Coding]:
        """Tensors that sums and pools join must share their factors."""
        import networkx as nx  # Late, since every run loads this module.

        joined: nx.Graph[Value] = nx.Graph()
        joined.add_nodes_from(seen)
        carriers = [unit for unit in self._writers.values() if not unit.is_convolution]
        joined.add_edges_from((x, unit.result) for unit in carriers for x in unit.inputs)
        order = {value: number for number, value in enumerate(self.taps)}
        codings, machine = dict[Value, Coding](), self._machine
        for component in nx.connected_components(joined):
            region = sorted(component, key=order.__getitem__)
            factors = self._factors(region, seen) if machine.has_float else None
            codings |= {
                v: _coding(self._layouts[v][0], seen[v], factors, machine)
                for v in region
                if v in seen
            }
        observed = [unit for unit in carriers if unit.layouts.keys() <= seen.keys()]
        return _tied(observed, codings)

    def _factors(self, region: Sequence[Value], seen: Mapping[Value, Statistics]) -> Array | None:
        """Even out the channels of a region, if weights on both sides can take the factors up."""
        writers = [self._writers.get(value) for value in region]
        readers = [unit for value in region for unit in self._readers[value]]
        if not all(writers) or any(value not in seen for value in region):
            return None
        if any(unit and unit.bounds not in ((0, inf), (-inf, inf)) for unit in writers):
            return None
        blocking = (*_NONLINEAR, "Concat")
        if any(self._is_shared(unit) or unit.node.op_type in blocking for unit in readers):
            return None
        if not (layers := [unit.filters() for unit in readers if unit.is_convolution]):
            return None
        reaches = [np.maximum(seen[value].high, -seen[value].low) for value in region]
        reach = floored(np.max([own / (own.max() or 1) for own in reaches], axis=0), 1)
        # A depthwise filter has a scale for each channel, so it loses nothing to any factor.
        dense = [
            np.square(filters).mean((1, 3)).ravel() for filters in layers if filters.shape[2] > 1
        ]
        if dense:
            strength = np.sqrt(np.mean([own / (own.mean() or 1) for own in dense], axis=0))
            reach = (reach / floored(strength, 0.2)) ** _EQUALIZATION
        return np.asarray(reach / np.median(reach), np.float32)


def _tied(carriers: Sequence[Unit], fitted: Mapping[Value, Coding]) -> dict[Value, Coding]:
    """Put the tensors of each carrier on the grids with which it has the least to do."""
    codings = dict(fitted)
    for unit in reversed(carriers):
        whole = codings[unit.result]
        for x in unit.inputs if unit.node.op_type == "Concat" else ():
            if is_read_once(x) or 1 <= whole.grid.scale / codings[x].grid.scale <= _ALIKE_STEPS:
                codings[x] = replace(codings[x], grid=whole.grid)
    for unit in carriers:
        source = codings[x := unit.inputs[0]]
        if unit.last.op_type == "MaxPool":
            codings[unit.result] = replace(codings[unit.result], grid=source.grid)
        elif unit.last.op_type == "Sigmoid":
            codings[unit.result] = replace(codings[unit.result], grid=Grid.spanning(0, 1))
        elif unit.node.op_type == "HardSwish" and is_read_once(x):
            codings[x] = Coding(source.grid.from_knee())
    return codings


def _passes(
    unit: Unit, seen: Mapping[Value, Statistics], codings: Mapping[Value, Coding]
) -> tuple[float, float]:
    """Give what a carrier costs in float and in codes, in simple passes over its tensor."""
    first, *others = (seen[x] for x in unit.inputs)
    if unit.node.op_type == "HardSwish" and not codings[unit.inputs[0]].grid.knee:
        return _PASSES["HardSwish"][0], _PASSES_THROUGH_FLOAT
    in_float, in_codes = _PASSES.get(unit.node.op_type, (1, 1))
    is_broadcast = unit.node.op_type == "Mul" and others[0].count != first.count
    return in_float, in_codes + is_broadcast * _BROADCAST_ROW / len(first.high)


def _joined(sites: Sequence[Site]) -> Site:
    if len(sites) == 1:
        return sites[0]
    site = merged(sites)
    choice = replace(site.choices[0], is_linked=any(own.choices[0].is_linked for own in sites))
    return replace(site, choices=[choice], probe=choice)


def _coding(axes: int, seen: Statistics, factors: Array | None, machine: Machine) -> Coding:
    divisors = np.float32(1) if factors is None else factors
    rows, high = seen.rows / divisors, seen.high / divisors
    span = float((seen.low / divisors).min()), float(high.max())
    grid, mean = (
        Grid.clipping(np.vstack([rows, seen.peaks / divisors]), *span, machine.is_symmetric),
        rows.mean(0),
    )
    shape = (-1, *[1] * (axes - 2))
    return Coding(grid, None if factors is None else factors.reshape(shape), mean)


def _elements(seen: Statistics) -> float:
    return seen.count * len(seen.high)
