"""The samples that a model is run on: the user's, and generated ones that it turns out to take."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from typing import Any, NamedTuple

import numpy as np

from qpasses.base.arrays import is_float, shows_nothing, total_size
from qpasses.base.errors import UnverifiedError
from qpasses.graph.operators import RANDOM
from qpasses.runtime.client import Runtime
from qpasses.runtime.messages import Cause, RunFailure, Sample
from qpasses.runtime.program import Program
from qpasses.runtime.session import Session
from qpasses.samples.declared import declared_inputs, free_axes
from qpasses.samples.generator import Generator
from qpasses.samples.given import GivenSamples, check_named_sizes
from qpasses.samples.work import LIGHT, Work, counting

HEAVY_BYTES = 400_000
"""A sample as large as an image. A run on one takes longer than all else that validation does."""
_FAILED, _SHOWS_NOTHING, _HAS_NAN, _CLEAN = range(4)
_TRIES_FOR_NUMBERS = 4
"""Runs that may end in NaN or in nothing before the search settles for the first of them."""
_MAX_ABORTS = 2
"""Each costs a new process."""
_LARGER_SIZES = 7
"""From the smallest sizes, this many steps reach those of a 224 x 224 image."""


class Run(NamedTuple):
    sample: Sample
    outputs: dict[str, Any] | RunFailure
    counts: Mapping[str, Any] = {}
    """The outputs that were added to count its work."""

    @property
    def quality(self) -> int:
        if isinstance(self.outputs, RunFailure):
            return _FAILED
        if any(map(shows_nothing, self.outputs.values())):
            return _SHOWS_NOTHING
        has_nan = any(np.isnan(value).any() for value in self.outputs.values() if is_float(value))
        return _HAS_NAN if has_nan else _CLEAN


class Baseline(NamedTuple):
    """What validation runs a candidate on."""

    samples: list[Sample]
    """The generated ones, and then the user's."""
    outputs: list[dict[str, Any]] | RunFailure
    """The original's, on those."""
    typical: int
    """Which of them says most about what the user will see."""
    edges: Sequence[Sample] = ()
    """More that the original takes, at unusual sizes and values."""
    untried: Sequence[Sample] = ()
    """More that are too heavy to run whole, unless they show a difference."""
    untried_edges: Sequence[Sample] = ()
    work: Work | None = None
    """Of the first sample."""


class SampleStream:
    """Each method runs the model no more than it must."""

    def __init__(self, program: Program, sources: Iterable[Any], runtime: Runtime) -> None:
        self.program, self._runtime = program, runtime
        self.given = GivenSamples(sources, program)
        self.generator = Generator(program)

    def typical(self) -> Sequence[Sample]:
        """Give the user's samples; without any, generated ones that the model runs on."""
        if self.given:
            return self.given
        with self._runtime.load(self.program) as session:
            return [run.sample for run in self._search(session, self.generator.attempts())]

    def baseline(self) -> Baseline:
        """Run the generated samples, the user's, and those at the edges of what models are fed."""
        untried: list[Sample] = []

        def lightened(samples: list[Sample]) -> list[Sample]:
            lightest = min(samples, key=total_size)
            is_kept = [total_size(s) < HEAVY_BYTES or s is lightest for s in samples]
            untried[:] = [s for s, kept in zip(samples, is_kept, strict=True) if not kept]
            return list(itertools.compress(samples, is_kept))

        with self._runtime.load(counting(self.program)) as session:
            try:
                plain = self._search(session, map(lightened, self.generator.attempts()))
            except UnverifiedError:
                if not self.given:
                    raise
                plain = []
            plain = plain if not self.given or (plain and plain[0].quality) else []
            runs = plain + [self._run_given(session, sample) for sample in self.given]
            samples, in_turn = [run.sample for run in runs], session.runs == len(runs)
            outputs = [run.outputs for run in runs if not isinstance(run.outputs, RunFailure)]
            for failure in (run.outputs for run in runs if isinstance(run.outputs, RunFailure)):
                return Baseline(samples, failure, 0)
            edges, heavy, work = [], [], Work.of(self.program, samples[0], runs[0].counts)
            for edge in self.generator.edges(samples[: len(plain)]) if plain else ():
                if total_size(edge) >= HEAVY_BYTES or work.on(edge) > LIGHT:
                    heavy.append(edge)
                elif is_telling(self._run(session, edge)):
                    edges.append(edge)
        if not in_turn and not self.program.operators.isdisjoint(RANDOM):
            # Random nodes go on drawing from run to run, and the candidate's start afresh.
            outputs = self._runtime.run(self.program, samples)
        sizes = [total_size(sample) for sample in samples[:2]]
        typical = len(plain) if self.given else sizes.index(min(sizes))
        return Baseline(samples, outputs, typical, edges, untried if plain else (), heavy, work)

    def growing(self) -> Iterator[list[Sample]]:
        """Give lists of samples for another runtime, each for when it has refused the last.

        onnxruntime takes sizes that others refuse, such as an image smaller than a window. So
        generated sizes grow; or, beside the user's samples, give way to those doubled.
        """
        free, given = free_axes(self.program), list(self.given[:2])
        with self._runtime.load(self.program) as session:
            larger = self._larger(session)
            if given:
                with contextlib.suppress(UnverifiedError):
                    yield from (found + given for found in itertools.islice(larger, bool(free)))
                last = [*given, *(_doubled(given[0], free, axis) for axis in (0, -1) if free)]
            elif first := next(larger, None):
                yield from itertools.chain([first], larger)
                return
            else:
                last = [run.sample for run in self._search(session, self.generator.attempts())[:2]]
            runs = [self._run(session, sample) for sample in last]
        for failure in (run.outputs for run in runs if isinstance(run.outputs, RunFailure)):
            if failure.cause not in (Cause.INPUTS, Cause.ABORT):
                raise failure
        if not (usable := [run.sample for run in runs if run.quality > _SHOWS_NOTHING]):
            raise UnverifiedError("no input gives numbers to compare, so pass --inputs that do")
        yield usable

    def _larger(self, session: Session) -> Iterator[list[Sample]]:
        size, steps = -1, 0
        for first, second, *_ in self.generator.attempts():
            runs = (self._run(session, sample) for sample in (first, second))
            if total_size(first) > size and all(run.quality > _SHOWS_NOTHING for run in runs):
                yield [first, second]
                size, steps = total_size(first), steps + 1
                if steps == _LARGER_SIZES:
                    return

    def _run(self, session: Session, sample: Sample) -> Run:
        try:
            results = session.run(sample)
        except RunFailure as failure:
            return Run(sample, copy(failure))  # Its traceback holds the sample.
        return Run(sample, {name: results[name] for name in self.program.outputs}, results)

    def _run_given(self, session: Session, sample: Sample) -> Run:
        run = self._run(session, sample)
        if isinstance(run.outputs, RunFailure) and run.outputs.cause == Cause.INPUTS:
            check_named_sizes(sample, declared_inputs(self.program))
            raise UnverifiedError(f"the original fails on the inputs given: {run.outputs}")
        return run

    def _search(self, session: Session, attempts: Iterable[list[Sample]]) -> list[Run]:
        """Find for each sample the first size and range that give numbers; failing that, that run.

        Each is sought on its own: samples take different branches, which need their own sizes.
        """
        best: dict[int, Run] = {}
        tries: dict[int, int] = {}
        aborts = 0

        def is_settled(at: int) -> bool:
            return at in best and (best[at].quality == _CLEAN or tries[at] == _TRIES_FOR_NUMBERS)

        for samples in attempts:
            for at, sample in enumerate(samples):
                if is_settled(at):
                    continue
                run = self._run(session, sample)
                best[at] = max(best.get(at, run), run, key=lambda run: run.quality)
                tries[at] = tries.get(at, 0) + (run.quality > _FAILED)
                if isinstance(failure := run.outputs, RunFailure):
                    aborts += failure.cause == Cause.ABORT
                    if failure.cause not in (Cause.INPUTS, Cause.ABORT) or aborts == _MAX_ABORTS:
                        return [Run(sample, failure) for sample in samples]
            if all(map(is_settled, best)):
                break
        return [run for run in best.values() if run.quality] or list(best.values())


def is_telling(run: Run) -> bool:
    """Tell whether the model takes the sample and gives numbers, or rightly gives nothing."""
    if isinstance(run.outputs, RunFailure):
        return False
    return not any(shows_nothing(value) and value.size for value in run.outputs.values())


def _doubled(sample: Sample, free: dict[str, list[int]], which: int) -> Sample:
    """Repeat each input along its first or last free axis."""
    return {
        name: np.concatenate([value, value], free[name][which]) if name in free else value
        for name, value in sample.items()
    }
