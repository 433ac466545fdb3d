"""Choose the metrics of each output, from the reference's graph and a few of its runs."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from math import ceil

import numpy as np

from qpasses.base.arrays import Array, is_float, real
from qpasses.metrics.classes import Top1
from qpasses.metrics.decisions import RareLabels
from qpasses.metrics.detections import Detections
from qpasses.metrics.fills import Fills
from qpasses.metrics.heads import Heads, Kind, Segment
from qpasses.metrics.metric import Metric, by_channel
from qpasses.metrics.outputs import Distances, as_array, logits_among
from qpasses.metrics.parts import Parts
from qpasses.runtime.client import Mode, Runtime
from qpasses.runtime.copies import inlined
from qpasses.runtime.draws import with_fixed_draws
from qpasses.runtime.messages import Sample
from qpasses.runtime.program import Program

_FEWEST_SAMPLES, _MOST_SAMPLES, _ENOUGH_NUMBERS = 4, 24, 1 << 15
"""Samples are run until the smallest output has given this many numbers."""
_KEPT_NUMBERS, _KEPT_ROWS = 1 << 15, 4
"""Of each sample's output, at least."""
_NAMES_CLASSES = re.compile("logit|prob|class", re.IGNORECASE)
_NAMES_CACHE = re.compile("present|past|cache", re.IGNORECASE)
_GOLDEN = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Measure:
    """How the outputs of one model are judged."""

    logits: Sequence[str] = ()
    metrics: Mapping[str, Sequence[Metric]] = field(default_factory=dict)
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """Of each output, in one sample."""
    labels: Collection[str] = ()
    """The outputs that are decisions, and not quantities."""
    deciders: Mapping[str, str] = field(default_factory=dict)
    """For a label, the inner value that it is chosen by. That has metrics too."""
    fixed: Collection[str] = ()
    """The outputs that are neither floats nor computed by a layer, such as a length."""

    @classmethod
    def fit(
        cls, program: Program, samples: Sequence[Sample], runtime: Runtime, has_snr: bool = False
    ) -> Measure:
        """Run the reference on some of the samples. Raises RunFailure.

        A language model's logits and caches are cut into parts only if the budget `has_snr`.
        """
        if program.model.functions:
            program = Program.of(inlined(deepcopy(program.model)), program.folder, program)
        heads = Heads(program)
        tapped = dict.fromkeys(value for name in program.outputs for value in heads.values(name))
        with runtime.load(with_fixed_draws(program.giving(tapped)), Mode.DEPLOYED) as session:

            def run(number: int) -> dict[str, Array]:
                results = session.run(samples[int(number * _GOLDEN % 1 * len(samples))])
                return {name: as_array(value) for name, value in results.items()}

            first = run(0)
            outputs = {name: first[name] for name in program.outputs}
            logits = logits_among(outputs, program)
            labels = [name for name in outputs if not heads.is_quantity(name, first)]
            found = ((name, heads.decider(name)) for name in labels)
            deciders = {name: one for name, one in found if one and is_float(first.get(one))}
            skipped = () if has_snr or not logits else [*logits, *_caches(outputs)]
            fitted = [*labels, *deciders.values(), *(y for y in outputs if y not in skipped)]
            fits = {name: _Fit(name, heads, first, name in labels) for name in fitted}
            least = min((first[name].size for name in fits), default=_ENOUGH_NUMBERS)
            count = max(min(ceil(_ENOUGH_NUMBERS / max(least, 1)), _MOST_SAMPLES), _FEWEST_SAMPLES)
            for number in range(min(count, len(samples)) if fits else 0):
                seen = run(number) if number else first
                for fit in fits.values():
                    fit.add(seen)
        metrics = {name: list(fit.metrics()) for name, fit in fits.items()}
        shapes = {name: value.shape for name, value in outputs.items()}
        return cls(logits, metrics, shapes, labels, deciders, set(labels) - heads.learned)

    @property
    def limited(self) -> list[str]:
        """The outputs that the budget is for."""
        return [name for name in self.shapes if name in self.logits or name in self.metrics]

    def distances(self) -> Distances:
        return Distances(self.logits, self.metrics)

    def detects(self, outputs: Sample) -> bool | None:
        """Tell whether a dense detector finds anything in one sample. None for any other model."""
        found = {
            metric.finds(as_array(outputs[name]))
            for name in self.metrics.keys() & outputs.keys()
            for metric in self.metrics[name]
            if isinstance(metric, Detections)
        }
        return max((one for one in found if one is not None), default=None)


def _caches(outputs: Mapping[str, Array]) -> list[str]:
    """Name the keys and values. Their error counts by what it does to later logits."""
    return [name for name, value in outputs.items() if value.ndim > 3 or _NAMES_CACHE.search(name)]


class _Fit:
    """Gathers some rows of one output, along each axis that tells its parts apart."""

    def __init__(self, name: str, heads: Heads, seen: Mapping[str, Array], is_label: bool) -> None:
        self._name, self._is_label, self._fills = name, is_label, heads.fills(name)
        self._axes = {} if is_label else _axes(name, heads, seen)
        self._residual = heads.residual(name) or ()
        self._rows: dict[tuple[str, int | None], list[Array]] = defaultdict(list)

    def add(self, seen: Mapping[str, Array]) -> None:
        output = seen[self._name]
        for axis, segments in self._axes.copy().items():
            if axis is not None and output.shape[axis:][:1] != (sum(s.size for s in segments),):
                del self._axes[axis]  # Its size varies, so it runs over positions.
        for name in (self._name, *self._residual):
            if name in seen and seen[name].size:
                for axis in [None, *(self._axes if seen[name].shape == output.shape else ())]:
                    self._rows[name, axis].append(_thinned(seen[name], axis))

    def metrics(self) -> Iterator[Metric]:
        if not (flat := self._rows[self._name, None]):
            return
        if self._is_label:
            yield from RareLabels.fit(flat)
            return
        for axis, segments in (self._axes or {None: [Segment(1, Kind.FEATURES)]}).items():
            rows = self._rows[self._name, axis]
            yield Parts.fit(rows, axis, segments, self._fills, self._variances(axis, rows[0]))
            kinds = np.repeat([part.kind.value for part in segments], [s.size for s in segments])
            if (channels := np.flatnonzero(kinds == Kind.SIGMOID.value)).size:
                yield Detections(axis, len(kinds), channels)
            elif (
                axis is not None
                and len(segments) == 1
                and segments[0].kind in (Kind.SOFTMAX, Kind.LOGITS)
            ):
                yield Top1(axis)

    def _variances(self, axis: int | None, example: Array) -> tuple[Array, Array] | None:
        """Give those of a residual sum and of its term, unless what is added is a mask."""
        some = [self._rows[name, axis] or self._rows[name, None] for name in self._residual]
        if not some or not all(some):
            return None
        total, term = (real(np.concatenate(rows)) for rows in some)
        if not np.isfinite(total).all() or Fills.fit(total).among(total.T).any():
            return None
        width = example.shape[1:]
        return np.broadcast_to(total.var(0), width), np.broadcast_to(term.var(0), width)


def _axes(name: str, heads: Heads, seen: Mapping[str, Array]) -> dict[int | None, list[Segment]]:
    """Find the axis of the channels, and any other along which unlike things are joined."""
    shape = seen[name].shape
    cuts = {axis: heads.segments(name, axis, seen) for axis in range(len(shape)) if shape[axis] > 1}
    cuts = {axis: [part for part in parts if part.size] for axis, parts in cuts.items()}
    whole = heads.segments(name, None, seen)[0]
    found = {axis: parts for axis, parts in cuts.items() if any(p.is_channels for p in parts)}
    if not any(parts[1:] for parts in found.values()):
        joined = ((axis, parts) for axis, parts in cuts.items() if parts[1:])
        found |= {
            axis: parts for axis, parts in joined if {p.kind for p in parts} != {Kind.SIGMOID}
        }
    if not found and whole.width != 1 and (guesses := [axis for axis in cuts if axis]):
        narrowest = min(guesses, key=shape.__getitem__)
        found = {axis: cuts[axis] for axis in (narrowest, guesses[-1])}
    if _NAMES_CLASSES.search(name):
        for parts in found.values():
            if len(parts) == 1 and parts[0].kind is Kind.LINEAR:
                parts[0] = parts[0]._replace(kind=Kind.LOGITS)
    return dict(found.items()) or {None: [whole._replace(size=1)]}


def _thinned(array: Array, axis: int | None) -> Array:
    """Pick rows that are spread over the positions, as [rows, channels]."""
    view = by_channel(array, axis)
    positions = (*view.shape[:2], view.shape[3])
    count, kept = view.size // view.shape[2], max(_KEPT_NUMBERS // view.shape[2], _KEPT_ROWS)
    picks = np.arange(count) if count <= kept else np.arange(kept) * _GOLDEN % 1 * count
    batch, before, after = np.unravel_index(picks.astype(int), positions)
    return np.asarray(view[batch, before, :, after])
