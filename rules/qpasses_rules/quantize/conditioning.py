"""Make an activation easier to quantize by a change that the weight undoes.

`x @ w` is `((x - shift) / factors @ R) @ (R.T @ (factors * w)) + shift @ w` for any orthogonal R.
The shift centres each channel. The factors are SmoothQuant's, and trade range between activation
and weight. The Hadamard rotation, as in QuaRot, spreads an outlier over a block of channels.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache

import numpy as np
from onnx_ir import Value

from qpasses.graph.sizes import rank
from qpasses.quantization.problem import Statistics
from qpasses.rewrite import Array, Builder

_LARGEST_ROTATION = 64
"""A rotation costs this many products for each element."""
_SPIKE = 12
"""A channel that reaches further than this many deviations is judged by its reach."""
_EXPONENTS = (0.25, 0.4, 0.55, 0.7, 0.85)
"""The values of SmoothQuant's alpha that are tried."""


class Conditioning(IntEnum):
    """What is done to the activation first, and undone in the weight. Each includes those above."""

    NONE = 0
    SMOOTHED = 1
    CENTERED = 2
    ROTATED = 3


@dataclass(frozen=True)
class Conditioner:
    shift: Array | None = None
    factors: Array | None = None
    rotation: int = 0
    """The channels in a block; 0 for no rotation."""

    @classmethod
    def fit(cls, kind: Conditioning, seen: Statistics, weight: Array) -> Conditioner:
        """`weight` has a row for each channel, and need only have some of the columns."""
        if kind == Conditioning.NONE:
            return cls()
        mean = seen.mean
        shift = mean if kind >= Conditioning.CENTERED else None
        center = 0 if shift is None else shift
        reach = floored(np.maximum(seen.high - center, center - seen.low))
        spread = floored(seen.deviation)
        strength = floored(np.sqrt(np.square(weight).mean(1)), 0.05)
        if kind == Conditioning.ROTATED:
            # After mixing, noise goes with the product of the two norms, and this minimizes that.
            # A channel with rare spikes counts by those, since they would set the range.
            factors = np.sqrt(np.maximum(spread, reach / _SPIKE) / strength)
            # All blocks share one step, so those that still reach furthest give way.
            size = rotation_for(len(mean))
            mixed = cls(shift, factors, size).activation(np.vstack([seen.rows[::4], seen.peaks]))
            reaches = np.abs(mixed).max(0).reshape(-1, size).mean(1)
            return cls(shift, _normalized(factors * floored(reaches).repeat(size) ** 0.5), size)
        candidates = (reach**power / strength ** (1 - power) for power in _EXPONENTS)
        factors = min(candidates, key=lambda factors: _noise(factors, reach, spread, weight))
        return cls(shift, _normalized(factors))

    def activation(self, x: Array) -> Array:
        x = x if self.shift is None else x - self.shift
        x = x if self.factors is None else x * (1 / self.factors)
        if not self.rotation:
            return x
        return (x.reshape(-1, self.rotation) @ hadamard(self.rotation)).reshape(x.shape)

    def weight(self, weight: Array) -> Array:
        weight = weight if self.factors is None else weight * self.factors[:, None]
        if not self.rotation:
            return weight
        blocks = weight.reshape(-1, self.rotation, weight.shape[1])
        return (hadamard(self.rotation).T @ blocks).reshape(weight.shape)

    def extremes(self, seen: Statistics) -> Array:
        """Give rows among which each conditioned channel has its extremes, as far as is known."""
        return self.activation(seen.peaks if self.rotation else np.stack([seen.low, seen.high]))

    def apart(self, b: Builder) -> tuple[list[Value], Conditioner]:
        """Give the term that shifts an activation, if there is one, and the rest of this.

        A statement takes that term as an operand, so that validation sees how much it cancels.
        """
        return [] if self.shift is None else [b.constant(-self.shift)], replace(self, shift=None)

    def build(self, b: Builder, x: Value) -> Value:
        """Smooth and rotate an activation in the graph. The caller has shifted it."""
        x = x if self.factors is None else b.Mul(x, 1 / self.factors)
        return self._rotated(b, x, hadamard(self.rotation)) if self.rotation else x

    def build_original_columns(self, b: Builder, columns: Value) -> Value:
        """Undo `weight` in the graph, for columns that lie along the last axis."""
        if self.rotation:
            columns = self._rotated(b, columns, hadamard(self.rotation).T)
        return columns if self.factors is None else b.Mul(columns, 1 / self.factors)

    def original_columns(self, columns: Array) -> Array:
        if self.rotation:
            blocks = columns.reshape(-1, self.rotation) @ hadamard(self.rotation).T
            columns = blocks.reshape(columns.shape)
        return columns if self.factors is None else columns * (1 / self.factors)

    def _rotated(self, b: Builder, x: Value, matrix: Array) -> Value:
        assert self.factors is not None
        leading, channels = [0] * ((rank(x) or 1) - 1), len(self.factors)
        blocks = b.Reshape(x, [*leading, channels // self.rotation, self.rotation])
        return b.Reshape(b.MatMul(blocks, matrix), [*leading, channels])


def rotation_for(channels: int) -> int:
    """Give the largest block that divides the channels and is a power of two."""
    return min(channels & -channels, _LARGEST_ROTATION)


@cache
def hadamard(size: int) -> Array:
    """Make an orthogonal matrix of equal magnitudes. Its signs break up a run of like channels."""
    sylvester = (-1.0) ** np.bitwise_count(np.arange(size)[:, None] & np.arange(size))
    signs = np.where(np.arange(size) ** 2 % 67 % 2, -1, 1)
    return np.asarray(signs[:, None] * sylvester / np.sqrt(size), np.float32)


def floored(magnitudes: Array, share: float = 0.5) -> Array:
    """Raise the smallest: a channel that was silent in calibration may not stay so."""
    alive = magnitudes[magnitudes > 1e-20]
    return np.maximum(magnitudes, share * np.median(alive) if alive.size else 1).astype(np.float32)


def _normalized(factors: Array) -> Array:
    return np.asarray(factors / np.median(factors), np.float32)


def _noise(factors: Array, reach: Array, spread: Array, weight: Array) -> float:
    """Estimate the error of a product whose operands are both rounded to 8 bits."""
    squares = np.square(weight * factors[:, None])
    from_activation = np.square(reach / factors).max() * squares.sum()
    return float(from_activation + squares.max(0).sum() * np.square(spread / factors).sum())
