"""Fit the schemes of a matmul to what calibration saw, and try each on some rows and columns."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from qpasses.model.shelved import Shelved
from qpasses.quantization.problem import Statistics
from qpasses.rewrite import Array
from qpasses_rules.quantize.conditioning import Conditioner, Conditioning, rotation_for
from qpasses_rules.quantize.recipes import Quantizer
from qpasses_rules.quantize.schemes import Scheme

TRIED_COLUMNS = 96
_TRIED_ROWS, _LEAST_ROWS_TO_COMPENSATE, _LEAST_ROTATION = 96, 192, 8
_COMPENSATED = 0.5
"""About what GPTQ takes off the error of rounded weights. It is too slow to try here."""


class Fit(NamedTuple):
    quantizer: Quantizer
    error: float
    """On the samples that shaped it."""
    unseen_error: float
    """What to expect on others, where a static range may clip."""

    @classmethod
    def blind(cls, scheme: Scheme) -> Fit:
        """Without statistics, error goes by the width of the codes."""
        return cls(Quantizer(scheme), 4.0**-scheme.bits, 4.0**-scheme.bits)


def suits(scheme: Scheme, channels: int) -> bool:
    """Tell whether the channels come in blocks that are worth rotating, if the scheme does that."""
    return scheme.conditioning != Conditioning.ROTATED or rotation_for(channels) >= _LEAST_ROTATION


def error_of(quantizer: Quantizer, seen: Statistics, weight: Array) -> float:
    return _errors(quantizer, seen.rows, seen, weight)[0]


def fitted(
    schemes: Sequence[Scheme],
    seen: Statistics,
    weight: Array,
    compensates: bool = True,
) -> Iterator[Fit]:
    """Yield each scheme as it is, and with GPTQ. `weight` has some of the columns."""
    schemes = sorted(schemes, key=lambda scheme: scheme.conditioning)
    earlier = seen.earlier or seen
    later = seen.rows[len(earlier.rows) :] if seen.earlier else seen.rows
    pairs = (_quantizers(schemes, statistics, weight) for statistics in (seen, earlier))
    has_rows = compensates and len(seen.rows) >= _LEAST_ROWS_TO_COMPENSATE
    shelved = Shelved(seen.rows) if has_rows else None
    for quantizer, early in zip(*pairs, strict=True):
        error, from_weight = _errors(quantizer, seen.rows, seen, weight)
        unseen = max(error, _errors(early, later, seen, weight)[0])
        yield Fit(quantizer, error, unseen)
        if shelved:
            saved = _COMPENSATED * min(from_weight, error)
            yield Fit(replace(quantizer, rows=shelved), error - saved, unseen - saved)


def _quantizers(schemes: Sequence[Scheme], seen: Statistics, weight: Array) -> Iterator[Quantizer]:
    for kind, alike in groupby(schemes, key=lambda scheme: scheme.conditioning):
        conditioner = Conditioner.fit(kind, seen, weight)
        rows = conditioner.activation(_spread(seen.rows, 8 * _TRIED_ROWS))
        yield from (
            Quantizer(scheme.fit(conditioner, seen, rows), conditioner, seen.mean)
            for scheme in alike
        )


def _errors(
    quantizer: Quantizer, rows: Array, seen: Statistics, weight: Array
) -> tuple[float, float]:
    """Give the mean square error, and the part that comes from the weight.

    The peaks count as often as they occur, once in a run, since a selection of rows misses them.
    """
    rows, exact = _spread(rows, _TRIED_ROWS), quantizer.conditioner.weight(weight)
    x, codes = np.vstack([rows, seen.peaks]), quantizer.codes(exact)
    conditioned, real = quantizer.conditioner.activation(x), codes.real()
    got = quantizer.scheme.reference(conditioned, codes) + quantizer.bias(weight, codes)
    errors = np.square(got - x @ weight, dtype=float).mean(1)
    usual, share = conditioned[: len(rows)], 1 / max(seen.count, 1)
    error = (1 - share) * errors[: len(rows)].mean() + share * errors[len(rows) :].mean()
    return float(error), float(((usual - usual.mean(0)) @ (real - exact)).var(dtype=float))


def _spread(rows: Array, most: int) -> Array:
    return rows[:: -(-len(rows) // most)]
