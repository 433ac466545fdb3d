"""Weigh the convolutions that read one image. Only that image is quantized, and not their results.

OpenVINO fuses the activation after a convolution, a factor for each channel and the next quantizer
into its kernel. So codes pass from layer to layer, whichever activation lies between them.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from onnx_ir import Node, Value

from qpasses.graph.operators import attribute, operand
from qpasses.graph.sizes import rank, static_dims, static_size
from qpasses.quantization.problem import Choice, Link, Site, Statistics, Tap, name_of_result
from qpasses_rules.quantize.conditioning import Conditioner, Conditioning, floored
from qpasses_rules.quantize.costs import Costs
from qpasses_rules.quantize.grids import Grid
from qpasses_rules.quantize.layers import Unit
from qpasses_rules.quantize.machine import Machine
from qpasses_rules.quantize.skips import Skip, quantize_skip, residual_sums
from qpasses_rules.quantize.units import Coding, RoundedFilters, UnitRecipe
from qpasses_rules.targets.openvino.post_ops import fused_into

_LEAST_POSITIONS = 16
"""With fewer, as in squeeze-and-excite, the quantizer's own node takes all that is saved."""
_LONGEST_SPAN = 64
"""At a free size, a longer window gets the reference kernel, which takes ten times as long."""
_CHANNEL_GROUP = 4
"""Its integer kernels take this many input channels at once."""
_WITHOUT_SKIP = 0.3
"""The share of a block's harm that is left if its skip connection stays float."""
_QUIET = 0.2
"""No channel of a depthwise layer's input is given a range below this share of the median."""


def taps(nodes: Sequence[Node], _: Machine) -> list[Tap]:
    return list(_readers(nodes))


def sites(nodes: Sequence[Node], machine: Machine, costs: Costs) -> Iterator[Site | Link]:
    """Quantizing an image takes a pass over it, unless an integer convolution writes it.

    A `Link` is paid whichever of its ends is float. So it has half of that cost, and the other
    half is added to the reader and taken off the writer.
    """
    statistics, sizes = costs.seen.statistics, costs.seen.sizes
    readers = {
        tap: units
        for tap, units in _readers(nodes).items()
        if tap in statistics and statistics[tap].count >= _LEAST_POSITIONS
        if all(unit.result in sizes for unit in units)
    }
    owners = {unit.node: tap for tap, units in readers.items() for unit in units}
    writers = {
        tap: owners[conv]
        for tap, units in readers.items()
        if len(tap.value.uses()) == len(units) + len(residual_sums(tap.value))
        for conv in fused_into(tap.value, "Conv")[:1]
        if conv in owners
    }
    halves = {
        tap: (costs.rates.conversion * statistics[tap].count * tap.channels + costs.rates.node) / 2
        for tap in readers
    }
    found = {}
    for tap, units in readers.items():
        saved = sum(halves[reader] for reader, writer in writers.items() if writer == tap)
        quantizing = halves[tap] * (1 if tap in writers else 2) - saved
        found[tap] = _site(tap, units, quantizing, machine, costs)
    yield from found.values()
    yield from (Link(found[writer], found[tap], halves[tap]) for tap, writer in writers.items())


def _site(tap: Tap, units: list[Unit], quantizing: float, machine: Machine, costs: Costs) -> Site:
    seen, rates = costs.seen.statistics[tap], costs.rates
    in_float, in_codes = 0.0, quantizing
    for unit in units:
        groups, outputs, depth, window = unit.filters().shape
        written = costs.seen.sizes[unit.result]
        result = written / (groups * outputs), groups * outputs
        in_float += costs.convolution(*result, depth, window, in_codes=False)
        if groups == 1:
            in_float += seen.count * depth * rates.element  # It reads four times the bytes.
            depth += -depth % _CHANNEL_GROUP
        # Scales and zero points take about as long to set up as another node.
        in_codes += costs.convolution(*result, depth, window, in_codes=True) + rates.node
    codings, runtime = (_coding(tap.value, seen, units),), costs.seen.runtime
    recipes = {
        unit.result.name or "": _Recipe(codings, None, runtime, saturates=machine.saturates)
        for unit in units
    }
    choice = Choice("static int8, smoothed", in_codes, 1, recipes, is_linked=True)
    names = [unit.node.name or "" for unit in units]
    if not (sums := residual_sums(tap.value)):
        return Site(names, in_float, [choice], choice)
    # A float skip takes a pass to write, and another to quantize.
    passes = seen.count * tap.channels * (rates.conversion + rates.element) + rates.node
    choices = [replace(choice, cost=in_codes + passes, error=_WITHOUT_SKIP)]
    if quantize_skip in machine.rules:
        skips = {name_of_result(add): Skip(at, codings[0]) for add, at in sums.items()}
        choices.insert(0, replace(choice, recipes=recipes | skips))
    return Site(names, in_float, choices, choices[0])


def _readers(nodes: Sequence[Node]) -> dict[Tap, list[Unit]]:
    readers, free = defaultdict(list), set(nodes)
    for unit in filter(None, map(Unit.starting_at, nodes)):
        if unit.node.op_type == "Conv" and unit.last in free and _has_kernel(unit):
            (x,) = unit.inputs
            if (channels := static_size(x, 1)) and np.isfinite(unit.filters()).all():
                readers[Tap(x, 1, channels)].append(unit)
    return readers


def _has_kernel(unit: Unit) -> bool:
    """Other groups than depthwise ones gain nothing, and without VNNI take twice as long."""
    groups, outputs, depth, _ = unit.filters().shape
    kernel = np.array(static_dims(operand(unit.node, 1)))[2:]
    span = np.max((kernel - 1) * attribute(unit.node, "dilations", 1))
    return bool(span < _LONGEST_SPAN and (depth > 1 if groups == 1 else depth == outputs == 1))


class _Recipe(UnitRecipe):
    def rounded(self, unit: Unit) -> RoundedFilters:
        """Bound the pairs as the kernel has them, which pads the channels for itself."""
        if self._rounded is None:
            padding = unit.filters().shape[2] % 2 if unit.groups == 1 else 0
            padded = UnitRecipe(self.inputs, None, self.runtime, padding, self.saturates)
            self._rounded = padded.rounded(unit)
        return self._rounded


def _coding(x: Value, seen: Statistics, units: Sequence[Unit]) -> Coding:
    """Apply SmoothQuant. Depthwise filters lose nothing to it, so they take the whole range."""
    factors = floored(np.maximum(seen.high, -seen.low), _QUIET)
    if dense := [unit.filters()[0].swapaxes(0, 1) for unit in units if unit.groups == 1]:
        weight = np.hstack([filters.reshape(len(factors), -1) for filters in dense])
        factors = np.asarray(Conditioner.fit(Conditioning.SMOOTHED, seen, weight).factors)
    rows = np.vstack([seen.rows, seen.peaks]) / factors
    grid = Grid.clipping(rows, (seen.low / factors).min(), (seen.high / factors).max(), False)
    shape = (-1, *[1] * ((rank(x) or 0) - 2))
    return Coding(grid, factors.reshape(shape), seen.mean / factors)
