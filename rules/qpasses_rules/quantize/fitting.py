"""Fit the forms of a matmul to what calibration saw, and try each on some rows and columns."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from qpasses.model.shelved import Shelved
from qpasses.planning.problem import Statistics
from qpasses.rewrite import Array
from qpasses_rules.quantize.conditioning import Conditioner, rotation_for
from qpasses_rules.quantize.forms import Conditioning, Form
from qpasses_rules.quantize.machine import Machine
from qpasses_rules.quantize.recipes import Intake

TRIED_COLUMNS = 96
_TRIED_ROWS, _LEAST_ROWS_TO_COMPENSATE, _LEAST_ROTATION = 96, 192, 8
_COMPENSATED = 0.5
"""About what compensation takes off the error of rounded weights. It is too slow to try here."""


class Fit(NamedTuple):
    intake: Intake
    error: float
    """On the samples that shaped it."""
    unseen_error: float
    """What to expect on others, where a static range may clip."""

    @classmethod
    def blind(cls, form: Form) -> Fit:
        """Without statistics, error goes by the width of the codes."""
        return cls(Intake(form), 4.0**-form.bits, 4.0**-form.bits)


def suits(form: Form, channels: int) -> bool:
    """Tell whether the channels come in blocks that are worth rotating, if the form does that."""
    return form.conditioning != Conditioning.ROTATED or rotation_for(channels) >= _LEAST_ROTATION


def error_of(intake: Intake, seen: Statistics, weight: Array) -> float:
    return _errors(intake, seen.rows, seen, weight)[0]


def fitted(
    forms: Sequence[Form],
    seen: Statistics,
    weight: Array,
    machine: Machine,
    compensates: bool = True,
) -> Iterator[Fit]:
    """Yield each form as it is, and with compensated rounding. `weight` has some of the columns."""
    forms = sorted(forms, key=lambda form: form.conditioning)
    earlier = seen.earlier or seen
    later = seen.rows[len(earlier.rows) :] if seen.earlier else seen.rows
    pairs = (_intakes(forms, statistics, weight, machine) for statistics in (seen, earlier))
    has_rows = compensates and len(seen.rows) >= _LEAST_ROWS_TO_COMPENSATE
    shelved = Shelved(seen.rows) if has_rows else None
    for intake, early in zip(*pairs, strict=True):
        error, from_weight = _errors(intake, seen.rows, seen, weight)
        unseen = max(error, _errors(early, later, seen, weight)[0])
        yield Fit(intake, error, unseen)
        if shelved:
            saved = _COMPENSATED * min(from_weight, error)
            yield Fit(replace(intake, rows=shelved), error - saved, unseen - saved)


def _intakes(
    forms: Sequence[Form], seen: Statistics, weight: Array, machine: Machine
) -> Iterator[Intake]:
    for kind, alike in groupby(forms, key=lambda form: form.conditioning):
        conditioner = Conditioner.fit(kind, seen, weight)
        rows = conditioner.activation(_spread(seen.rows, 8 * _TRIED_ROWS))
        yield from (Intake.fit(form, conditioner, seen, rows, machine) for form in alike)


def _errors(intake: Intake, rows: Array, seen: Statistics, weight: Array) -> tuple[float, float]:
    """Give the mean square error, and the part that comes from the weight.

    The peaks count as often as they occur, once in a run, since a selection of rows misses them.
    """
    rows, exact = _spread(rows, _TRIED_ROWS), intake.conditioner.weight(weight)
    x, codes = np.vstack([rows, seen.peaks]), intake.codes(exact)
    conditioned, real = intake.conditioner.activation(x), codes.real()
    got = intake.product(conditioned, codes) + intake.bias(weight, codes)
    errors = np.square(got - x @ weight, dtype=float).mean(1)
    usual, share = conditioned[: len(rows)], 1 / max(seen.count, 1)
    error = (1 - share) * errors[: len(rows)].mean() + share * errors[len(rows) :].mean()
    return float(error), float(((usual - usual.mean(0)) @ (real - exact)).var(dtype=float))


def _spread(rows: Array, most: int) -> Array:
    return rows[:: -(-len(rows) // most)]
