"""The original's half of validation: samples that it can run, and what it makes of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import onnx

from qpasses.errors import UnverifiedError
from qpasses.execution import copies, tensors
from qpasses.execution.executor import Values, by_name, fed_to, session, try_whole
from qpasses.execution.program import Program
from qpasses.graph.operators import RANDOM
from qpasses.model.stored import StoredModel
from qpasses.options import Options
from qpasses.runtime.client import Runtime, Session
from qpasses.runtime.messages import Cause, RunFailure, Sample
from qpasses.samples.declared import declared_inputs
from qpasses.samples.generator import Generator
from qpasses.samples.given import GivenSamples, check_named_sizes

_TRIES_FOR_NUMBERS = 4
"""Runs that may end in NaN or in nothing before the search settles for the first of them."""
_MAX_ABORTS = 2


@dataclass(frozen=True)
class Run:
    program: Program
    """The exact copy of the original."""
    samples: list[Sample]
    outputs: Values | RunFailure

    @property
    def failure(self) -> RunFailure | None:
        return self.outputs if isinstance(self.outputs, RunFailure) else None

    @property
    def shows_nothing(self) -> bool:
        """Whether some output is all NaN, or empty, in every sample."""
        if isinstance(self.outputs, RunFailure):
            return True
        return any(all(map(tensors.shows_nothing, one)) for one in self.outputs.values())

    @property
    def has_nan(self) -> bool:
        outputs = () if isinstance(self.outputs, RunFailure) else self.outputs.values()
        floats = (one for values in outputs for one in values if tensors.is_float(one))
        return any(np.isnan(one).any() for one in floats)


_Attempt: TypeAlias = Callable[[list[Sample]], Run]


class Baseline:
    """Making one checks the caller's samples, and is quick; `run` does the work."""

    def __init__(self, stored: StoredModel, options: Options, runtime: Runtime) -> None:
        self._runtime = runtime
        self._shuns_nan = bool(options.for_rules.get("float8"))
        """A float8 scale is taken from the whole tensor, so one NaN spoils all of it."""
        program = copies.program_of(stored)
        self.given = list(GivenSamples(options.inputs, program))
        self.seeds = copies.pin_seeds(program)
        self.written = program
        """As stored, but repeatable."""
        self.generator = Generator(program)

    def run(self) -> Run:
        program = copies.exact_copy(self.written, self._runtime)
        with session(program, self._runtime) as loaded:
            attempt = partial(_attempt, program, loaded)
            if not program.operators.isdisjoint(RANDOM):
                # Random nodes go on drawing from run to run, and the candidate's start afresh.
                attempt = partial(self._attempt_afresh, program)
            return self._run_given(attempt) if self.given else self._search(attempt)

    def _attempt_afresh(self, program: Program, samples: list[Sample]) -> Run:
        return Run(program, samples, try_whole(program, samples, self._runtime))

    def _run_given(self, attempt: _Attempt) -> Run:
        run = attempt(self.given)
        if run.failure and run.failure.cause == Cause.INPUTS:
            for sample in self.given:
                check_named_sizes(sample, declared_inputs(self.written))
            raise UnverifiedError(f"the original fails on the inputs given: {run.failure}")
        if run.shows_nothing and not run.failure and not (other := self._search(attempt)).failure:
            return attempt(self.given + other.samples)
        return run

    def _search(self, attempt: _Attempt) -> Run:
        """The first generated samples that give numbers; failing that, the first that run."""
        blank: list[Run] = []
        failed: list[Run] = []
        aborts = 0
        for run in map(attempt, self.generator.attempts()):
            if not run.shows_nothing and not (self._shuns_nan and run.has_nan):
                return run
            if run.failure is None:
                blank.append(run)
            else:
                failed = failed or [run]
                aborts += run.failure.cause == Cause.ABORT
                if run.failure.cause not in (Cause.INPUTS, Cause.ABORT):
                    break
            if len(blank) == _TRIES_FOR_NUMBERS or aborts == _MAX_ABORTS:
                break
        return (blank or failed)[0]


def _attempt(program: Program, loaded: Session, samples: list[Sample]) -> Run:
    try:
        return Run(program, samples, by_name(loaded.run(samples)))
    except RunFailure as failure:
        return Run(program, samples, failure)


def samples_for(stored: StoredModel, options: Options, runtime: Runtime) -> list[Sample]:
    """The caller's samples, checked; or generated ones that the model runs on, if any can."""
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
