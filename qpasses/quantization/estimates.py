"""Costs that remember what they come to on each kind of CPU."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any, SupportsFloat

import numpy as np


def _lifted(op: Callable[[float, float], float]) -> Any:
    def method(self: Estimate, other: Any) -> Any:
        if not isinstance(other, int | float | np.number):
            return NotImplemented
        by_cpu = {cpu: op(own, on_cpu(other, cpu)) for cpu, own in self.by_cpu.items()}
        return Estimate.of(op(float(self), float(other)), by_cpu)

    return method


class Estimate(float):
    """A figure to plan with, and beside it the figure for each CPU that the result may run on.

    As with a dual number, arithmetic carries those along. So the formulas of a cost model are
    written for plain floats, and one pass over a model prices it for every CPU.
    """

    by_cpu: Mapping[str, float]
    __array_priority__ = -1  # numpy's scalars leave the arithmetic to it, and arrays do not.

    @classmethod
    def of(cls, value: float, by_cpu: Mapping[str, float]) -> Estimate:
        estimate = cls(value)
        estimate.by_cpu = by_cpu
        return estimate

    __add__ = __radd__ = _lifted(operator.add)
    __mul__ = __rmul__ = _lifted(operator.mul)
    __sub__, __rsub__ = _lifted(operator.sub), _lifted(lambda own, other: other - own)
    __truediv__, __rtruediv__ = _lifted(operator.truediv), _lifted(lambda own, other: other / own)


def on_cpu(figure: SupportsFloat, cpu: str) -> float:
    """Give the figure for one kind of CPU. A plain number is the same on all."""
    return figure.by_cpu[cpu] if isinstance(figure, Estimate) else float(figure)
