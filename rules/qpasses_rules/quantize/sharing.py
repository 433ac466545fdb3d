"""Layers that share a weight change form together and round it alike, so it is stored once."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from qpasses.quantization.problem import Statistics, Tap
from qpasses.rewrite import Array
from qpasses_rules.quantize.fitting import Fit, error_of, fitted
from qpasses_rules.quantize.recipes import Quantizer
from qpasses_rules.quantize.schemes import Scheme

_T = TypeVar("_T")


def clusters(items: Sequence[_T], keys_of: Callable[[_T], Iterable[Hashable]]) -> list[list[_T]]:
    """Group the items that have a key in common, directly or through others. Order is kept."""
    from networkx.utils import UnionFind  # Late, since every run loads this module.

    joined: UnionFind[Hashable] = UnionFind()
    found: dict[Hashable, list[_T]] = {}
    for number, item in enumerate(items):
        joined.union(number, *keys_of(item))
    for number, item in enumerate(items):
        found.setdefault(joined[number], []).append(item)
    return list(found.values())


def fitted_together(
    schemes: Sequence[Scheme], seen: Mapping[Tap, Statistics], weight: Array
) -> Iterator[tuple[Fit, Mapping[Tap, Quantizer]]]:
    """Fit each scheme to several activations, and give the quantizer of each.

    They share what shapes the weight's codes: the conditioner, and GPTQ's rows. Each has its own
    range and bias, and its error counts against its own size, so a loud one hides no quiet one.
    """
    if len(seen) == 1:
        (only,) = seen.values()
        yield from ((fit, {}) for fit in fitted(schemes, only, weight))
        return
    whole = _pooled([*seen.values()])
    powers = {tap: float((own.rows @ weight).var(dtype=float)) or 1 for tap, own in seen.items()}
    for fit in fitted(schemes, whole, weight):
        quantizers = {tap: _refitted(fit.quantizer, own) for tap, own in seen.items()}
        error = sum(
            error_of(replace(own, rows=None), seen[tap], weight) / powers[tap]
            for tap, own in quantizers.items()
        )
        ratio = error / (error_of(replace(fit.quantizer, rows=None), whole, weight) or 1)
        yield Fit(fit.quantizer, fit.error * ratio, fit.unseen_error * ratio), quantizers


def _refitted(quantizer: Quantizer, seen: Statistics) -> Quantizer:
    conditioner = quantizer.conditioner
    scheme = quantizer.scheme.fit(conditioner, seen, conditioner.activation(seen.rows))
    return replace(quantizer, scheme=scheme, mean=seen.mean)


def _pooled(parts: Sequence[Statistics]) -> Statistics:
    """Give the statistics of several taps as one, with about as many rows as each has."""
    earlier = [part.earlier for part in parts if part.earlier]
    has_earlier = len(earlier) == len(parts)
    cuts = [len(part.earlier.rows) if part.earlier and has_earlier else 0 for part in parts]
    pairs = list(zip(parts, cuts, strict=True))
    rows = [part.rows[:cut] for part, cut in pairs] + [part.rows[cut:] for part, cut in pairs]
    return Statistics(
        np.vstack([some[:: len(parts)] for some in rows]),
        np.vstack([part.peaks for part in parts]),
        np.min([part.low for part in parts], axis=0),
        np.max([part.high for part in parts], axis=0),
        float(np.mean([part.count for part in parts])),
        _pooled(earlier) if has_earlier else None,
    )
