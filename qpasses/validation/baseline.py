"""The original's half of validation: samples that it can run, and what it makes of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx

from qpasses.errors import UnverifiedError
from qpasses.graph.operators import RANDOM
from qpasses.model.stored import StoredModel
from qpasses.options import Options
from qpasses.runtime.client import Runtime, Session
from qpasses.runtime.messages import Cause, RunFailure, Sample
from qpasses.validation import copies, tensors
from qpasses.validation.execution import Values, by_name, fed_to, run_whole, session
from qpasses.validation.inputs.declared import declared_inputs
from qpasses.validation.inputs.generator import Generator
from qpasses.validation.inputs.given import given_sample
from qpasses.validation.program import Program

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
    def shows_nothing(self) -> bool:
        """Whether some output is all NaN, or empty, in every sample."""
        if isinstance(self.outputs, RunFailure):
            return True
        return any(all(map(tensors.shows_nothing, one)) for one in self.outputs.values())


class Baseline:
    """Making one checks the caller's samples, and is quick; `run` does the work."""

    def __init__(self, stored: StoredModel, options: Options, runtime: Runtime) -> None:
        self._runtime = runtime
        self._first: Run | None = None
        program = copies.program_of(stored)
        declared = declared_inputs(program)
        self.given = [given_sample(one, declared, program.defaults) for one in options.inputs]
        self.seeds = copies.pin_seeds(program)
        self.written = self._program = program
        """As stored, but repeatable."""
        self.generator = Generator(program)

    def run(self) -> Run:
        program = self._program = copies.exact_copy(self.written, self._runtime)
        with session(program, self._runtime) as loaded:
            run = self._run_given(loaded) if self.given else self._search(loaded)
        if (
            program.operators & RANDOM
            and run is not self._first
            and not isinstance(run.outputs, RunFailure)
        ):
            # Random nodes go on drawing from run to run, and the candidate's will start afresh.
            run = replace(run, outputs=run_whole(program, run.samples, self._runtime))
        return run

    def _run_given(self, loaded: Session) -> Run:
        run = self._attempt(loaded, self.given)
        if isinstance(run.outputs, RunFailure):
            if run.outputs.cause == Cause.INPUTS:
                raise UnverifiedError(f"the original fails on the inputs given: {run.outputs}")
        elif run.shows_nothing and not isinstance(
            (other := self._search(loaded)).outputs, RunFailure
        ):
            return self._attempt(loaded, self.given + other.samples)
        return run

    def _search(self, loaded: Session) -> Run:
        """The first generated samples that give numbers; failing that, the first that run."""
        blank: list[Run] = []
        failed: list[Run] = []
        aborts = 0
        for first, second in self.generator.attempts():
            run = self._attempt_sizes(loaded, first, second)
            if not run.shows_nothing:
                return run
            if not isinstance(run.outputs, RunFailure):
                blank.append(run)
            else:
                failed = failed or [run]
                aborts += run.outputs.cause == Cause.ABORT
                if run.outputs.cause not in (Cause.INPUTS, Cause.ABORT):
                    break
            if len(blank) == _TRIES_FOR_NUMBERS or aborts == _MAX_ABORTS:
                break
        return (blank or failed)[0]

    def _attempt_sizes(self, loaded: Session, first: list[Sample], second: list[Sample]) -> Run:
        """A model that runs at the first size only gets other numbers at that size."""
        run = self._attempt(loaded, first + second)
        if not isinstance(run.outputs, RunFailure) or run.outputs.cause != Cause.INPUTS:
            return run
        others = [self.generator.like(first[0], 2 * at + 1) for at in range(len(second))]
        again = self._attempt(loaded, first + others)
        return run if isinstance(again.outputs, RunFailure) else again

    def _attempt(self, loaded: Session, samples: list[Sample]) -> Run:
        try:
            run = Run(self._program, samples, by_name(loaded.run(samples)))
        except RunFailure as failure:
            run = Run(self._program, samples, failure)
        self._first = self._first or run
        return run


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
