"""A scale from numbers to places in a plot, with round ticks."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

_MAX_TICKS = 8


@dataclass(frozen=True)
class Axis:
    ticks: dict[float, str]
    """Their labels, by the number or by its logarithm."""
    start: float
    end: float
    is_log: bool = False
    is_reversed: bool = False

    @classmethod
    def linear(cls, numbers: Iterable[float], start: float, end: float, unit: str = "") -> Axis:
        """Make an axis that has all the numbers strictly inside it."""
        ordered = sorted(numbers) or [0.0]
        low, high = ordered[0], ordered[-1]
        rough = (high - low or abs(high) or 1) / (_MAX_TICKS - 2)
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        counts = range(math.ceil(low / step - 1.1), math.floor(high / step + 1.1) + 1)
        return cls({count * step: f"{count * step:.4g}{unit}" for count in counts}, start, end)

    @classmethod
    def logarithmic(cls, numbers: Iterable[float | None], start: float, end: float) -> Axis:
        powers = [math.log10(one) for one in numbers if one and math.isfinite(one)] or [0]
        low, high = math.ceil(min(powers) - 1.1), math.floor(max(powers) + 1.1)
        step = math.ceil((high - low) / _MAX_TICKS)
        labels: dict[float, str] = {
            power: f"{10.0**power:g}" if abs(power) < 4 else f"1e{power}"
            for power in range(low, high + step, step)
        }
        return cls(labels, start, end, is_log=True)

    def __call__(self, number: float) -> float:
        """Place a number. One beyond an end, as 0 is on a logarithmic axis, goes to that end."""
        if self.is_log:
            number = math.log10(number) if number > 0 else -math.inf
        return self._place(number)

    def marks(self) -> list[tuple[float, str]]:
        return [(self._place(tick), label) for tick, label in self.ticks.items()]

    def _place(self, number: float) -> float:
        low, high = min(self.ticks), max(self.ticks)
        share = min(max((number - low) / (high - low), 0), 1)
        return self.start + (1 - share if self.is_reversed else share) * (self.end - self.start)
