"""Why a layer adds error: the known ways in which quantizing or halving goes wrong."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from qpasses.base.arrays import Array, is_code
from qpasses.metrics.likeness import MASKED, noise
from qpasses.ops import Trait
from qpasses.runtime.program import Node, Program
from qpasses.runtime.tensors import element_type
from qpasses.validation.alignment import layers
from qpasses.validation.alignment.grid import Grid
from qpasses.validation.alignment.values import Values

_MASK = "a quantized mask"
_FLOAT16_MAX = 65504
_OUTLIER_RATIO, _UNEVEN_RATIO, _IDLE_RATIO = 8, 2.5, 4
_MIN_ROWS = 4
_MIN_EXPLAINED = 0.05
"""A cause is named only if its rounding could account for this share of the layer's noise."""


class Cause(NamedTuple):
    name: str
    evidence: str


class _Source(NamedTuple):
    """One rounding in the layer, with its noise in a typical channel."""

    noise: float
    cause: Cause | None = None


def cause_of(
    piece: Sequence[Node], values: Values, wanted: Array, error: Array, added: float
) -> Cause | None:
    """Name what is wrong with the coarsest rounding in the piece, if that explains its noise."""
    is_half = getattr(values[piece[-1].writes[0]], "dtype", None) == np.float16
    if is_half and not np.isfinite(error).all():
        return Cause(
            "a float16 overflow", f"it gives infinity or NaN; the most is {_FLOAT16_MAX:,}"
        )
    sources = _sources(piece, values, wanted)
    worst = max(sources, key=lambda source: source.noise, default=_Source(0))
    return worst.cause if worst.noise >= _MIN_EXPLAINED * min(added, 1) else None


def _sources(piece: Sequence[Node], values: Values, wanted: Array) -> Iterator[_Source]:
    program = values.program
    for node in piece:
        grid, axis = Grid.written_by(node, program), _channel_axis(node, program)
        if node.op == "DynamicQuantizeLinear" or node.definition.has(Trait.QUANTIZES_INPUT):
            array = values[node.inputs[0]]
            if array.size and (grid := Grid.spanning(array)):
                yield _activation(array, grid, axis)
        elif node.op == "QuantizeLinear" and np.isinf(values[node.inputs[1]]).any():
            if np.any(values[node.inputs[0]] <= MASKED):
                yield _Source(math.inf, Cause(_MASK, "calibration made its scale infinite"))
        elif grid and node.op == "QuantizeLinear":
            array = wanted if _only_converts(piece) else values[node.inputs[0]]
            yield _activation(array, grid, axis)
        elif grid and _only_converts(piece[piece.index(node) + 1 :]):
            yield _activation(wanted, grid, axis)
        if layers.has_weight(node, program):
            yield _weight(node, program)


def _only_converts(nodes: Sequence[Node]) -> bool:
    return all(node.op in layers.CONVERSIONS for node in nodes)


def _channel_axis(node: Node, program: Program) -> int:
    after = layers.next_weighted_layer(node.writes[0], program)
    layer = node if node.is_layer else after
    return 1 if layer and layer.definition.has(Trait.CONVOLUTION) else -1


def _activation(array: Array, grid: Grid, axis: int) -> _Source:
    low, high = grid.range
    array = np.atleast_2d(array).astype(np.float32, copy=False)
    if not array.size:
        return _Source(0)
    if low <= MASKED and grid.scale > np.abs(array[array > MASKED]).max(initial=0) / 16:
        evidence = f"the range reaches {low:.3g}, so one step is {grid.scale:.3g}"
        return _Source(math.inf, Cause(_MASK, evidence))
    # Quantizers take over a Relu or a ReLU6 before them, and what that cuts off is no error.
    if low == 0:
        array = array.clip(0, 6 if math.isclose(high, 6, rel_tol=1e-4) else None)
    live = array[array > MASKED] if array.min() <= MASKED else array
    excess = live - live.clip(low - grid.scale / 2, high + grid.scale / 2)
    rounding = grid.scale**2 / 12
    if np.square(excess, dtype=np.float64).mean() > rounding:
        evidence = (
            f"{np.count_nonzero(excess) / live.size:.2%} of the values lie outside {low:.3g} to "
            f"{high:.3g}; they run from {live.min():.3g} to {live.max():.3g}"
        )
        return _Source(noise(live, excess), Cause("a clipped range", evidence))
    peaks, power = _channels(array, axis)
    if not power:
        return _Source(0)
    typical, widest = np.median(peaks[peaks > 0]), peaks.max()
    if high - low > 2 * _IDLE_RATIO * widest:
        evidence = f"the range is {low:.3g} to {high:.3g}, but no value is beyond ±{widest:.3g}"
        return _Source(rounding / power, Cause("too wide a range", evidence))
    if widest > _OUTLIER_RATIO * typical and array.size >= _MIN_ROWS * len(peaks):
        evidence = f"channel {peaks.argmax()} reaches {widest:.4g}, a typical one {typical:.2g}"
        return _Source(rounding / power, Cause("an outlier channel", evidence))
    return _Source(rounding / power)


def _weight(layer: Node, program: Program) -> _Source:
    if (bits := layer.attribute("bits", 8)) < 8:
        return _Source(4.0 ** (1 - bits), _few_bits(bits))
    name, reader = layers.weight_of(layer), layer
    is_transposed = layer.attribute("transB", 0) or layer.definition.has(Trait.CONVOLUTION)
    axis = 1 if layer.op == "ConvTranspose" else 0 if is_transposed else -1
    while (node := program.producers.get(name)) and node.op in {
        *layers.CONVERSIONS,
        "Transpose",
    }:
        axis = -1 - axis if node.op == "Transpose" else axis
        name, reader = node.inputs[0], node if node.op == "DequantizeLinear" else reader
    operands = reader.definition.quantized_inputs
    if not operands or name not in program.constants or layer.attribute("bits"):
        return _Source(0)
    scale, zero_point = (program.array(reader.input(at)) for at in operands[-1][1:])
    stored = program.array(name)
    if stored is None or stored.ndim < 2 or not stored.size:
        return _Source(0)
    is_per_tensor = all(array is None or array.size == 1 for array in (scale, zero_point))
    if not is_code(stored):  # A float weight that the model quantizes as it loads.
        if not (is_per_tensor and scale is not None):
            return _Source(0)
        codes = stored / scale.item()
    elif element_type(stored).is_floating_point():
        return _Source(0)
    else:
        codes = stored.astype(np.float32) - (0 if zero_point is None else zero_point.mean())
    peaks, power = _channels(codes, axis)
    rounding, typical = 1 / 12 / power if power else math.inf, np.median(peaks)
    if is_per_tensor and peaks.max() > _UNEVEN_RATIO * typical:
        evidence = f"a typical channel spans {typical:.0f} of its {peaks.max():.0f} steps"
        return _Source(rounding, Cause("a per-tensor weight", evidence))
    if peaks.max() <= 16:
        return _Source(rounding, _few_bits(math.ceil(math.log2(np.ptp(codes) + 2))))
    return _Source(rounding)


def _few_bits(bits: int) -> Cause:
    return Cause("a coarse weight", f"it has {bits} bits")


def _channels(array: Array, axis: int) -> tuple[Array, float]:
    """Give each channel's largest magnitude, and the mean square of a typical channel."""
    others = tuple(other for other in range(array.ndim) if other != axis % array.ndim)
    powers = np.square(array).mean(others)
    typical = float(np.median(powers[powers > 0])) if (powers > 0).any() else 0.0
    return np.abs(array).max(others), typical
