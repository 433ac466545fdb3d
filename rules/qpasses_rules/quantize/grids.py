"""The 256 values that a statically quantized activation can take."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from onnx_ir import Value

from qpasses.rewrite import Array, Builder

LEAST_PEAK = np.float32(1e-30)
"""A row of zeros is divided by this."""
_SHRINKS = 0.9 ** np.arange(12)
"""The shares of the largest value at which a range may be cut."""
_CLIPPING_WEIGHT = 3
"""A clipped value does more harm than its square says: the errors all point one way."""
_KNEE, _LEAST_STEPS = 3, 4
"""HardSwish bends at -3 and 3. With fewer steps to there, a whole number of them wastes range."""


def peaks_of(x: Array) -> Array:
    """Give the largest magnitude in each row."""
    return np.asarray(np.abs(x).max(-1, keepdims=True, initial=LEAST_PEAK))


@dataclass(frozen=True)
class Grid:
    scale: np.float32
    zero_point: np.uint8 | np.int8

    @classmethod
    def spanning(cls, low: float, high: float, is_symmetric: bool = False) -> Grid:
        low, high = min(low, 0.0), max(high, 0.0)
        if is_symmetric:
            return cls(np.float32(max(-low, high) / 127 or 1), np.int8(0))
        scale = np.float32((high - low) / 255 or 1)
        return cls(scale, np.uint8(np.rint(-low / scale)))

    @classmethod
    def covering(cls, rows: int, low: float, high: float, is_symmetric: bool) -> Grid:
        """Leave room for later inputs, the more the fewer rows these extremes were seen in."""
        headroom = 1.05 + 2 / rows**0.5
        return cls.spanning(headroom * low, headroom * high, is_symmetric)

    @classmethod
    def clipping(cls, rows: Array, low: float, high: float, is_symmetric: bool) -> Grid:
        """Give up the rarest extremes, where finer steps for the other values are worth more."""
        values, largest = rows.ravel(), max(-low, high)
        tail = values[np.abs(values) > largest * _SHRINKS[-1]]
        filled = np.count_nonzero(values)

        def error(bound: float) -> float:
            grid = cls.spanning(max(low, -bound), min(high, bound), is_symmetric)
            clipped = np.square(np.maximum(np.abs(tail) - bound, 0)).sum() + (largest - bound) ** 2
            return float(filled * float(grid.scale) ** 2 / 12 + _CLIPPING_WEIGHT * clipped)

        bound = min(largest * _SHRINKS, key=error)
        return cls.covering(len(rows), max(low, -bound), min(high, bound), is_symmetric)

    def from_knee(self) -> Grid:
        """Give a grid that reaches as high, and starts at -3, below which HardSwish is zero."""
        high = (255 - int(self.zero_point)) * float(self.scale)
        steps = int(255 * _KNEE / (_KNEE + high))
        return Grid(np.float32(_KNEE / steps), np.uint8(steps)) if steps >= _LEAST_STEPS else self

    @property
    def knee(self) -> int:
        """The steps up to zero if the grid starts at -3; otherwise 0."""
        steps = int(self.zero_point)
        return steps if steps and self.scale == np.float32(_KNEE / steps) else 0

    def steps(self, real: Array) -> Array:
        """Give how many steps from zero each value is put. A NaN gets the lowest code."""
        limits, zero = np.iinfo(self.zero_point.dtype), int(self.zero_point)
        steps = np.asarray(real / self.scale)
        np.fmax(np.rint(steps, out=steps), limits.min - zero, out=steps)
        return np.asarray(np.minimum(steps, limits.max - zero, out=steps))

    def rounded(self, real: Array) -> Array:
        return self.steps(real) * self.scale

    def quantize(self, b: Builder, x: Value, within: int | None = None) -> Value:
        """Build the codes. Signed ones may be kept `within` a bound."""
        codes = b.QuantizeLinear(x, self.scale, self.zero_point)
        return codes if within is None else b.Clip(codes, np.int8(-within), np.int8(within))

    def dequantize(self, b: Builder, codes: Value) -> Value:
        return b.DequantizeLinear(codes, self.scale, self.zero_point)
