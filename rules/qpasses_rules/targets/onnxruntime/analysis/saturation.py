"""How far a uint8 x int8 kernel strays on x86 processors with AVX2 but no VNNI.

There each two neighbouring products are added in 16 bits, with saturation. This works the loss
out in numpy, so that the answer does not depend on the processor that we run on.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil, prod

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from onnx_ir import DataType, Graph, Value

from qpasses.base.arrays import Array
from qpasses.graph.clamps import clamp_bounds
from qpasses.graph.constants import Const
from qpasses.graph.operators import attribute, operand, producer
from qpasses.graph.quantization import Dequantized, flipped
from qpasses.graph.sizes import dims
from qpasses_rules.common.numbers import is_number
from qpasses_rules.common.saturation import SAFE_CODE, SAFE_PAIR
from qpasses_rules.targets.onnxruntime.analysis.layers import Layer, layers
from qpasses_rules.targets.onnxruntime.analysis.node_units import is_widened, reads_signed

TOLERANCE = 0.5
"""The error that matters, as a multiple of the layer's own rounding noise: it adds 12% to that."""

SAFE_CODES = 128
"""Two products with activations below this fit in 16 bits, whatever the weights."""

_SUM = np.iinfo(np.int16)
_MAX_ROWS, _MAX_PAIRS, _NOISE_COLUMNS = 128, 4096, 32


@dataclass(frozen=True, eq=False)
class Product:
    """An integer layer with a constant weight, as the matrix product that its kernel computes."""

    layer: Layer
    activation: Value
    """Codes, or the floats that the kernel quantizes for itself."""
    codes: Value
    """The weight as the layer reads it: `stored`, or a Transpose of that."""
    stored: Const

    @classmethod
    def of(cls, layer: Layer) -> Product | None:
        """For one of `mixed_layers`. None unless its weight is a stored matrix or filter."""
        activation, codes = (codes_of(value) for value in (operand(layer.node), layer.weight))
        transpose = producer(codes, "Transpose")
        stored = Const.of(operand(transpose) if transpose else codes)
        if stored is None or len(stored.shape) < 2 or (transpose and len(stored.shape) > 2):
            return None
        return cls(layer, activation, codes, stored)

    @cached_property
    def worst_case(self) -> float:
        """The error if every activation were 255. No more than `TOLERANCE` needs no samples."""
        if not self._pairs.columns.size:
            return 0.0
        return self._error(np.full((1, self._pairs.width), 255, np.uint8), spread=0.0)

    def error(self, activations: Sequence[Array]) -> float:
        """The root mean square loss on these values of `activation`, over the rounding noise."""
        rows = np.concatenate([self._rows(_unsigned(sample)) for sample in activations])
        if not rows.size or not self._pairs.columns.size:
            return 0.0
        rows = rows[:: ceil(len(rows) / _MAX_ROWS)]
        return self._error(rows, spread=float(rows.var()))

    @property
    def _is_convolution(self) -> bool:
        return self.layer.node.op_type.endswith("Conv")

    @cached_property
    def _pairs(self) -> _Pairs:
        weight = self.stored.array
        weight = weight if weight.dtype == np.int8 else flipped(weight)
        if self._is_convolution:
            # The kernel unfolds its input with the channels innermost.
            matrix = np.moveaxis(weight, 1, -1).reshape(len(weight), -1).T
            return _Pairs.of(matrix, attribute(self.layer.node, "group", 1))
        is_transposed = self.codes is not self.stored.value
        if is_transposed != bool(attribute(self.layer.node, "transB", 0)):
            weight = weight.T
        return _Pairs.of(np.moveaxis(weight, -2, 0).reshape(weight.shape[-2], -1), groups=1)

    def _rows(self, codes: Array) -> Array:
        """Some of the rows that the weight is multiplied with, the groups side by side."""
        node = self.layer.node
        if not self._is_convolution:
            rows = codes.T if attribute(node, "transA", 0) else codes
            return rows.reshape(-1, self._pairs.width)
        _, channels, *kernel = self.stored.shape
        image = codes if attribute(node, "channels_last", 0) else np.moveaxis(codes, 1, -1)
        short = [max(size - have, 0) for size, have in zip(kernel, image.shape[1:-1], strict=True)]
        image = np.pad(image, [(0, more) for more in (0, *short, 0)], mode="edge")
        windows = sliding_window_view(image, kernel, axis=tuple(range(1, image.ndim - 1)))
        places = windows.shape[: image.ndim - 1]
        chosen = np.linspace(0, prod(places) - 1, min(prod(places), _MAX_ROWS), dtype=int)
        grouped = windows[np.unravel_index(chosen, places)].reshape(-1, channels, prod(kernel))
        return grouped.swapaxes(1, 2).reshape(-1, self._pairs.width)

    def _error(self, rows: Array, spread: float) -> float:
        pairs = self._pairs
        left, right = (rows[:, pairs.positions + side].astype(np.int32) for side in (0, 1))
        sums = left * pairs.first + right * pairs.second
        starts = np.flatnonzero(np.diff(pairs.columns, prepend=-1))
        lost = np.add.reduceat(sums - sums.clip(_SUM.min, _SUM.max), starts, axis=1, dtype=float)
        # Rounding either operand adds a variance of 1/12, times the square of the other.
        noise = pairs.depth * max(spread + pairs.spread, 1.0) / 12
        return float(np.sqrt(np.square(lost).mean() * pairs.share / noise))


@dataclass(frozen=True)
class _Pairs:
    """Neighbouring weights that are large enough to overflow, from all columns or a selection."""

    columns: Array
    positions: Array
    """Where in a row the activation of the first of the two is."""
    first: Array
    second: Array
    share: float
    """The part of all columns that have such a pair."""
    depth: int
    width: int
    spread: float
    """The variance of the weights."""

    @classmethod
    def of(cls, matrix: Array, groups: int) -> _Pairs:
        depth, count = matrix.shape
        first, second = matrix[: depth - 1 : 2], matrix[1::2]
        risky = np.abs(np.add(first, second, dtype=np.int16)) > SAFE_PAIR
        affected = np.flatnonzero(risky.any(axis=0))
        chosen = affected[:: max(ceil(np.count_nonzero(risky) / _MAX_PAIRS), 1)]
        among_chosen, pair = np.nonzero(risky[:, chosen].T)
        column = chosen[among_chosen]
        return cls(
            column,
            2 * pair + column // (count // groups) * depth,
            first[pair, column],
            second[pair, column],
            share=len(affected) / count,
            depth=depth,
            width=depth * groups,
            spread=float(matrix[:, :: ceil(count / _NOISE_COLUMNS)].var()),
        )


def mixed_layers(graph: Graph) -> list[Layer]:
    """The layers that can saturate if their weight is int8."""
    return [layer for layer in layers(graph) if _is_mixed_kernel(layer)]


def products(graph: Graph) -> list[Product]:
    return [product for layer in mixed_layers(graph) if (product := Product.of(layer))]


def exposed_weights(mixed: Iterable[Layer]) -> Counter[str | None]:
    """By name, how many of these layers read each int8 weight."""
    weights = (codes_of(layer.weight) for layer in mixed)
    return Counter(codes.name for codes in weights if codes.dtype == DataType.INT8)


def _is_mixed_kernel(layer: Layer) -> bool:
    """Tell whether the layer runs on the uint8 x int8 kernel with codes that can overflow it.

    ConvInteger swaps its operands, MatMulNBits has kernels of its own, a depthwise kernel adds no
    pairs, and 4 bits are too few.
    """
    node, codes = layer.node, codes_of(layer.weight)
    if not layer.integer or node.op_type in ("ConvInteger", "MatMulNBits") or reads_signed(node):
        return False
    is_depthwise = (dims(codes) or ())[:2] == (attribute(node, "group"), 1)
    is_safe = is_widened(codes) or _is_clipped(codes) or _has_safe_codes(operand(node))
    return not is_depthwise and not is_safe


def _is_clipped(codes: Value) -> bool:
    """Tell whether a Clip, before any movement of the codes, keeps each pair from overflowing."""
    while (node := codes.producer()) and node.op_type in ("Reshape", "Split", "Transpose"):
        codes = operand(node)
    bounds = clamp_bounds(node) if node and node.op_type == "Clip" else None
    return (
        codes.dtype == DataType.INT8 and bounds is not None and max(map(abs, bounds)) <= SAFE_CODE
    )


def _has_safe_codes(activation: Value) -> bool:
    cast = producer(activation, "Cast")
    remainder = producer(operand(cast), "Mod") if cast else None
    if remainder is None or attribute(remainder, "fmod"):
        return False
    return is_number(operand(remainder, 1), SAFE_CODES)


def codes_of(value: Value) -> Value:
    return dequantized.codes if (dequantized := Dequantized.of(value)) else value


def _unsigned(activation: Array) -> Array:
    """As the kernel sees it. Floats are spread over the codes as DynamicQuantizeLinear does."""
    if activation.dtype.kind in "iu":
        return activation if activation.dtype == np.uint8 else flipped(activation)
    real = np.nan_to_num(activation, posinf=0, neginf=0)
    low, high = real.min(initial=0), real.max(initial=0)
    return np.asarray(np.rint((real - low) / ((high - low) or 1) * 255), np.uint8)
