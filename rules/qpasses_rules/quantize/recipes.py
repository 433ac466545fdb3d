"""A matmul in one of its forms, in numpy: fitted to what calibration saw, and then evaluated."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np

from qpasses.model.shelved import Shelved
from qpasses.planning.problem import Statistics
from qpasses.rewrite import Array
from qpasses_rules.quantize.conditioning import Conditioner
from qpasses_rules.quantize.forms import Activation, Form
from qpasses_rules.quantize.grids import Grid
from qpasses_rules.quantize.machine import Machine
from qpasses_rules.quantize.weights import Carry, Codes, carry_for, in_blocks, per_column

TOKEN_GRID = Grid(np.float32(1 / 127), np.uint8(128))
"""For a row that has been divided by its largest magnitude."""
LEAST_PEAK = np.float32(1e-30)
_CHUNK = 1 << 22
"""Weights that are rounded at once, so that a large head needs no copies of its own size."""


@dataclass(frozen=True, eq=False)
class Intake:
    """How the layers that read one activation take it in."""

    form: Form
    conditioner: Conditioner = field(default_factory=Conditioner)
    grid: Grid | None = None
    mean: Array | None = None
    """Of the activation as given."""
    loads: tuple[Array, Array] | None = None
    """The largest and the usual code of each channel, where the kernel may saturate."""
    rows: Shelved[Array] | None = None
    """Of the activation as given, if rounding errors are to be compensated."""

    @classmethod
    def fit(
        cls, form: Form, conditioner: Conditioner, seen: Statistics, rows: Array, machine: Machine
    ) -> Intake:
        """`rows` are some of those that were seen, conditioned."""
        grid, loads, mean = None, None, seen.mean
        if form.activation == Activation.STATIC:
            ends = np.concatenate([rows, conditioner.extremes(seen)])
            low, high = ends.min(0), ends.max(0)
            span = float(low.min()), float(high.max()), machine.is_symmetric
            # Only after a rotation are the extremes mere tails. Before it they carry meaning.
            rotates = conditioner.rotation
            grid = Grid.clipping(ends, *span) if rotates else Grid.covering(len(rows), *span)
            loads = grid.codes(high), grid.codes(rows.mean(0) + 2 * rows.std(0))
        elif form.activation == Activation.PER_TOKEN:
            scaled = rows / _peaks(rows)
            usual = scaled.mean(0) + 2 * scaled.std(0)
            loads = TOKEN_GRID.codes(scaled.max(0)), TOKEN_GRID.codes(usual)
        return cls(form, conditioner, grid, mean, loads if machine.saturates else None)

    def tiled(self, times: int) -> Intake:
        """Give the intake of rows that hold several of these side by side."""

        def tile(vector: Array | None) -> Array | None:
            return None if vector is None else np.tile(vector, times)

        shift, factors = tile(self.conditioner.shift), tile(self.conditioner.factors)
        loads = self.loads and (np.tile(self.loads[0], times), np.tile(self.loads[1], times))
        conditioner = replace(self.conditioner, shift=shift, factors=factors)
        return Intake(self.form, conditioner, self.grid, tile(self.mean), loads)

    def product(self, x: Array, codes: Codes) -> Array:
        """Multiply a conditioned activation by a rounded weight, as the kernel does.

        Whole numbers are summed before they are scaled, so sums that cancel stay exact.
        """
        if self.form.block:
            return np.asarray(self.in_blocks(x) @ codes.real())
        peaks = _peaks(x) if self.form.activation == Activation.PER_TOKEN else None
        grid = self.grid or (
            Grid.spanning(x.min(initial=0), x.max(initial=0)) if peaks is None else TOKEN_GRID
        )
        steps = grid.steps(x if peaks is None else x * (1 / peaks))
        # One matrix product is far quicker than one for each of a batch.
        sums = steps.reshape(-1, len(codes.codes)) @ codes.codes.astype(np.float32)
        sums = sums.reshape(*x.shape[:-1], codes.codes.shape[1])
        sums *= grid.scale * codes.scales[0]
        return np.asarray(sums if peaks is None else sums * peaks)

    def in_blocks(self, x: Array) -> Array:
        """Give the activation as MatMulNBits multiplies it."""
        if self.form.activation != Activation.PER_BLOCK:
            return x
        depth, block = x.shape[-1], self.form.block
        padded = np.pad(x.reshape(-1, depth), [(0, 0), (0, -depth % block)])
        blocks = padded.reshape(-1, block)
        steps = _peaks(blocks) / 127
        real: Array = (np.rint(blocks / steps) * steps).reshape(padded.shape)
        return real[:, :depth].reshape(x.shape)

    def codes(self, conditioned: Array) -> Codes:
        """Round a conditioned weight."""
        carry = None if self.rows is None else _carry(self)
        if self.form.block:
            return in_blocks(conditioned, self.form.bits, self.form.block, carry)
        return per_column(conditioned, self.loads, carry=carry)

    def bias(self, weight: Array, codes: Codes) -> Array | None:
        """Give the bias with which the mean activation gets the result that it had."""
        if self.mean is None:
            return None
        center = self.conditioner.activation(self.mean)
        kept = center @ codes.real() if center.any() else np.float32(0)
        return np.asarray(self.mean @ weight - kept)


@dataclass
class MatMulRecipe:
    intake: Intake
    has_contrib: bool = True
    _rounded: Shelved[tuple[Codes, Array | None]] | None = None

    @classmethod
    def parse(cls, plain: Mapping[str, Any]) -> MatMulRecipe:
        form = Form(Activation[plain["activation"]], **plain.get("weight", {}))
        factors = np.array(plain["factors"], np.float32) if "factors" in plain else None
        conditioner = Conditioner(None, factors, plain.get("rotation", 0))
        grid = Grid.spanning(*plain["range"]) if "range" in plain else None
        return cls(Intake(form, conditioner, grid), plain.get("has_contrib", True))

    def rounded(self, read_weight: Callable[[], Array]) -> Shelved[tuple[Codes, Array | None]]:
        """Give the codes and the bias. They are kept, since several plans share a recipe."""
        if self._rounded is None:
            weight, intake = read_weight(), self.intake
            parts, biases = [], []
            for some in np.array_split(
                weight, min(weight.size // _CHUNK + 1, weight.shape[1]), axis=1
            ):
                columns = np.ascontiguousarray(some)
                parts.append(intake.codes(intake.conditioner.weight(columns)))
                if (bias := intake.bias(columns, parts[-1])) is not None:
                    biases.append(bias)
            self._rounded = Shelved(
                (Codes.joined(parts), np.concatenate(biases) if biases else None)
            )
        return self._rounded


@dataclass(frozen=True)
class LookupRecipe:
    """A table is rounded as the weight of a head would be: its rows are that weight's columns."""

    head: MatMulRecipe
    is_shared: bool = False

    @classmethod
    def parse(cls, plain: Mapping[str, Any]) -> LookupRecipe:
        return cls(MatMulRecipe.parse(plain), plain.get("is_shared", False))


def _peaks(x: Array) -> Array:
    return np.asarray(np.abs(x).max(-1, keepdims=True, initial=LEAST_PEAK))


@lru_cache(maxsize=1)
def _carry(intake: Intake) -> Carry:
    """The layers of one site are rounded in turn, so the last answer is the one to keep."""
    assert intake.rows is not None
    rows = intake.conditioner.activation(intake.rows.fetch())
    return carry_for(rows - rows.mean(0))  # The bias takes care of the mean.
