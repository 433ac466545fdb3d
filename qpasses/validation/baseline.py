"""The original's half of validation: samples that it can run, and what it makes of them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx

from qpasses.errors import UnverifiedError
from qpasses.execution import copies, tensors
from qpasses.execution.executor import Values, by_name, fed_to, run_whole, session
from qpasses.execution.program import Program
from qpasses.graph.operators import RANDOM
from qpasses.model.stored import StoredModel
from qpasses.options import Options
from qpasses.runtime.client import Runtime
from qpasses.runtime.messages import Cause, RunFailure, Sample
from qpasses.samples.declared import declared_inputs
from qpasses.samples.generator import Generator
from qpasses.samples.given import GivenSamples, check_named_sizes
from qpasses.validation.handover import Handover
from qpasses.validation.whole import Noise

_TRIES_FOR_NUMBERS = 4
"""Runs that may end in NaN or in nothing before the search settles for the first of them."""
_MAX_ABORTS = 2
_LARGER_SIZES = 7


@dataclass(frozen=True)
class Run:
    program: Program
    """The exact copy of the original."""
    samples: list[Sample]
    outputs: Values | RunFailure
    edges: Sequence[Sample] = ()
    """More that it runs on, at unusual sizes. Only the pieces are compared on these."""
    noise: Noise | None = None
    """For the one sample on which the two models are also run as deployed."""

    @property
    def failure(self) -> RunFailure | None:
        return self.outputs if isinstance(self.outputs, RunFailure) else None


class _Outcome(NamedTuple):
    sample: Sample
    outputs: dict[str, Any] | RunFailure
    turn: int = 0
    """Which of its session's runs it was, counting from 1."""

    @property
    def rank(self) -> int:
        """0 if it failed; 1 if an output is empty or all NaN; 2 if it has some NaN; else 3."""
        if isinstance(self.outputs, RunFailure):
            return 0
        if any(map(tensors.shows_nothing, self.outputs.values())):
            return 1
        return 3 - any(
            np.isnan(one).any() for one in self.outputs.values() if tensors.is_float(one)
        )


_Attempt: TypeAlias = Callable[[Sample], _Outcome]


class Baseline:
    """Making one checks the caller's samples, and is quick; `run` does the work."""

    def __init__(
        self,
        stored: StoredModel,
        options: Options,
        runtime: Runtime,
        handover: Handover | None = None,
    ) -> None:
        self.handover = handover or Handover()
        self.runtime, self.is_large = runtime, stored.is_large
        program = copies.program_of(stored)
        self.given = list(GivenSamples(options.inputs, program))
        self.seeds = copies.pin_seeds(program)
        self.written = program
        """As stored, but repeatable."""
        self.generator = Generator(program)

    def run(self) -> Run:
        """Run the given samples; without any, the first generated ones that suit the model."""
        with self._attempts() as (program, attempt):
            return self._joined(program, self._given(attempt) or self._search(attempt))

    def run_for_validation(self, as_deployed: bool) -> Run:
        """Run the generated samples, those at the edges of what deployments see, and the given."""
        with self._attempts() as (program, attempt):
            given = self._given(attempt)
            try:
                found = self._search(attempt)
            except UnverifiedError:
                if not given:
                    raise
                found = []
            edges = []
            if found and found[0].rank:
                tried = map(attempt, self.generator.edges([one.sample for one in found]))
                edges = [outcome.sample for outcome in tried if outcome.rank > 1]
            elif given:
                found = []
            run = self._joined(program, found + given)
        if isinstance(run.outputs, RunFailure):
            return run
        if not as_deployed:
            return replace(run, edges=edges)
        # A user's own sample says most about what they will see.
        at = (
            len(found)
            if given
            else min(range(2 if found[1:] else 1), key=lambda k: _cost(found[k]))
        )
        exact = {name: [values[at]] for name, values in run.outputs.items()}
        noise = Noise(self.written, [run.samples[at]], exact, self.runtime)
        return replace(run, edges=edges, noise=noise)

    def growing(self) -> Iterator[Run]:
        """Run two generated samples and the given ones; then the same at larger sizes."""
        with self._attempts() as (program, attempt):
            given, size = self._given(attempt), -1
            larger = (one for one in self.generator.attempts() if tensors.total_size(one[0]) > size)
            runs = ([*map(attempt, samples[:2])] for samples in larger)
            for found in itertools.islice(
                (one for one in runs if min(o.rank for o in one) > 1), _LARGER_SIZES
            ):
                size = _cost(found[0])
                yield self._joined(program, found + given)

    def ever_larger(self, run: Run) -> Iterator[Run]:
        """Give the `growing` runs, and last the given samples alone; or else this run."""
        larger = None
        if not run.failure and len(run.samples) > len(self.given):
            for larger in self.growing():
                yield larger
        if larger is None:
            yield run
        elif self.given:
            yield self.run()

    def exact(self, stored: StoredModel) -> Program:
        """Give the exact copy of a model that was made from the original."""
        program = copies.program_of(stored)
        copies.pin_seeds(program, self.seeds)
        return copies.exact_copy(program, self.runtime, self.written)

    def noise(self, run: Run) -> Noise:
        assert not isinstance(run.outputs, RunFailure)
        return Noise(self.written, run.samples, run.outputs, self.runtime)

    def noise_of(self, program: Program, samples: Sequence[Sample]) -> Noise:
        """Give the noise of another model, about its own exact outputs."""
        return Noise(program, samples, run_whole(program, samples, self.runtime), self.runtime)

    @contextmanager
    def _attempts(self) -> Iterator[tuple[Program, _Attempt]]:
        program = copies.exact_copy(self.written, self.runtime)
        with session(program, self.runtime) as loaded:

            def attempt(sample: Sample) -> _Outcome:
                try:
                    known = self.handover.outputs(program, sample)
                    return _Outcome(sample, known or loaded.run([sample])[0], loaded.runs)
                except RunFailure as failure:
                    return _Outcome(sample, copy(failure))  # Its traceback holds the sample.

            yield program, attempt

    def _joined(self, program: Program, outcomes: Sequence[_Outcome]) -> Run:
        samples = [outcome.sample for outcome in outcomes]
        results = [outcome.outputs for outcome in outcomes]
        if failure := next((one for one in results if isinstance(one, RunFailure)), None):
            return Run(program, samples, failure)
        in_turn = all(outcome.turn == at for at, outcome in enumerate(outcomes, 1))
        if not in_turn and not program.operators.isdisjoint(RANDOM):
            # Random nodes go on drawing from run to run, and the candidate's start afresh.
            return Run(program, samples, run_whole(program, samples, self.runtime))
        return Run(program, samples, by_name([one for one in results if isinstance(one, dict)]))

    def _given(self, attempt: _Attempt) -> list[_Outcome]:
        outcomes = [attempt(sample) for sample in self.given]
        for sample, failure, _ in outcomes:
            if isinstance(failure, RunFailure) and failure.cause == Cause.INPUTS:
                check_named_sizes(sample, declared_inputs(self.written))
                raise UnverifiedError(f"the original fails on the inputs given: {failure}")
        return outcomes

    def _search(self, attempt: _Attempt) -> list[_Outcome]:
        """Find for each sample the first size and range that give numbers; failing that, that run.

        Each is sought on its own: samples take different branches, which need their own sizes.
        """
        best: dict[int, _Outcome] = {}
        tries_left = dict.fromkeys(range(256), _TRIES_FOR_NUMBERS)
        aborts = 0
        for samples in self.generator.attempts():
            for at, sample in enumerate(samples):
                if at not in best or (best[at].rank < 3 and tries_left.get(at)):
                    outcome = attempt(sample)
                    best[at] = max(best.get(at, outcome), outcome, key=lambda one: one.rank)
                    tries_left[at] = tries_left.get(at, 1) - (outcome.rank > 0)
                    if isinstance(failure := outcome.outputs, RunFailure):
                        aborts += failure.cause == Cause.ABORT
                        if (
                            failure.cause not in (Cause.INPUTS, Cause.ABORT)
                            or aborts == _MAX_ABORTS
                        ):
                            return [_Outcome(one, failure) for one in samples]
            if all(outcome.rank == 3 or not tries_left[at] for at, outcome in best.items()):
                break
        return [outcome for outcome in best.values() if outcome.rank] or list(best.values())


def _cost(outcome: _Outcome) -> int:
    return tensors.total_size(outcome.sample)


def samples_for(stored: StoredModel, options: Options, runtime: Runtime) -> list[Sample]:
    """Give the caller's samples, checked; or generated ones that the model runs on, if any can."""
    baseline = Baseline(stored, options, runtime)
    return baseline.given or baseline.run().samples


def observe(
    stored: StoredModel, value_names: Sequence[str], samples: Sequence[Sample], runtime: Runtime
) -> list[dict[str, Any]]:
    """For each sample, these values of the main graph, free of saturation. Raises RunFailure."""
    whole = copies.program_of(stored)
    del whole.graph.output[:]
    whole.graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(value_names))
    whole = Program.of(whole.model, whole.folder)
    whole = whole.freezing(whole.defaults.keys() - samples[0].keys())
    program = Program.of(whole.piece(whole.nodes, whole.inputs, whole.outputs), whole.folder)
    copies.pin_seeds(program)
    with session(copies.exact_copy(program, runtime), runtime) as loaded:
        return loaded.run([fed_to(program, sample) for sample in samples])
