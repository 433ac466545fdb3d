"""Take a model through one rewrite after another, each validated against the one before."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from qpasses.base import progress
from qpasses.base.errors import QpassesError
from qpasses.base.options import Options, StrPath
from qpasses.commands.job import Job
from qpasses.commands.outcome import Outcome, Rewrite
from qpasses.metrics.outputs import Distances
from qpasses.model.normalize import former_names, to_ir
from qpasses.model.specialize import declare_outputs
from qpasses.model.staging import Staging
from qpasses.model.stored import read
from qpasses.report import blockers
from qpasses.report.data import Recorder
from qpasses.rewrite.manager import rewrite
from qpasses.rewrite.target import Analysis, Target
from qpasses.runtime import copies
from qpasses.runtime.messages import RunFailure
from qpasses.samples.stream import SampleStream
from qpasses.validation.diagnosis import suspecting
from qpasses.validation.validator import Validator
from qpasses.validation.verdict import Verdict

_WORTH_RELEASING = 1 << 27
"""Bytes of a model. Beside a smaller one, the interpreter and its libraries take most memory."""
_SKIPPED = Verdict("skipped", "the result was not run")


class Pipeline:
    """Stages each result beside `output`. Leaving the block removes what is not the result."""

    def __init__(self, job: Job, output: StrPath | None, measures_deployed: bool = True) -> None:
        self.job, self._output, self._measures_deployed = job, output, measures_deployed
        self._stagings = weakref.WeakSet[Staging]()

    def __enter__(self) -> Pipeline:
        return self

    def __exit__(self, *_: object) -> None:
        for staging in list(self._stagings):
            staging.discard()

    def keep(self, staging: Staging) -> None:
        """Let a result's files outlast the block."""
        self._stagings.discard(staging)

    def lower(
        self, source: Outcome, target: Target, options: Options, must_be_legal: bool = True
    ) -> Outcome:
        """Rewrite the latest model for the target, and validate the result."""
        outcome = self._apply(source, target, options, must_be_legal)
        if target.afterwards:
            last = replace(target, stages=[target.afterwards])
            outcome = self._apply(outcome, last, options, must_be_legal)
        if target.is_lossy and outcome.is_lossy and not source.is_lossy and options.verify:
            outcome = self._with_loss(outcome, target, options)
        self._release_memory(source)
        return outcome

    def _apply(
        self, source: Outcome, target: Target, options: Options, must_be_legal: bool
    ) -> Outcome:
        job = self.job
        staging = Staging(self._output, source.original, options.external_data, job.reserved)
        self._stagings.add(staging)
        model, recorder = to_ir(source.model), Recorder(job.library.exported(Analysis))
        # The original runs in the background while the rules work, unless they may well do nothing.
        validator = None if source.rewrites else self._validator(source, target, options)
        with reporting(source), suspecting(source.model, job.runtime):
            observers = [recorder, *job.observers]
            history, illegal = rewrite(model, target, options, job.runtime, observers)
        history.former_names = former_names(model)
        done = Rewrite.of(recorder, history)
        if illegal and must_be_legal:
            with reporting(replace(source.then(done), blockers=blockers.entries(illegal))):
                raise blockers.error(illegal, target)
        if source.rewrites and not history.applied and not target.declare:
            return source
        validator = validator or self._validator(source, target, options)
        declare_outputs(model, options)
        if target.declare:
            target.declare(model)
        progress.doing("writing")
        staging.write(model)
        del model
        self._release_memory(source)
        source.original.check_unchanged()
        result = replace(written := read(staging.path), owner=(written.owner, staging))
        progress.doing("validating")
        verdict = validator.judge(result, history) if validator else _SKIPPED
        outcome = replace(
            source.then(replace(done, verdict=verdict)), model=result, staging=staging
        )
        if failure := verdict.error():
            with reporting(outcome):
                raise failure
        return outcome

    def _release_memory(self, source: Outcome) -> None:
        if source.original.size > _WORTH_RELEASING:
            self.job.runtime.release_memory()

    def _validator(self, source: Outcome, target: Target, options: Options) -> Validator | None:
        if not options.verify:
            return None
        deployed = target.check_deployed or (False if self._measures_deployed else None)
        beside = Path(self._output) if self._output else None
        return Validator(source.model, options, self.job.runtime, deployed=deployed, beside=beside)

    def _with_loss(self, outcome: Outcome, target: Target, options: Options) -> Outcome:
        """Say how far the outputs have moved from the original's, on the caller's own samples."""
        runtime, distances = self.job.runtime, Distances()
        original, result = map(copies.program_of, (outcome.original, outcome.model))
        copies.pin_seeds(result, copies.pin_seeds(original))
        remark = f"The {target.name} target changes the quantization"
        try:
            samples = SampleStream(original, options.inputs, runtime).typical()
            runs = [runtime.run(copies.with_float_blocks(p), samples) for p in (original, result)]
        except RunFailure as failure:
            return outcome.saying(f"{remark}, by an amount that could not be measured: {failure}.")
        for outputs in zip(*runs, strict=True):
            distances.add(*outputs)
        worst = max(distances.judged, key=lambda output: output.noise)
        return replace(outcome, distances=distances).saying(
            f"{remark}: output {worst.name!r} is {math.sqrt(worst.noise):.1%} "
            f"({distances.snr_db:.1f} dB) from the original's, "
            f"on {'your' if options.inputs else 'generated'} samples."
        )


@contextmanager
def reporting(outcome: Outcome) -> Iterator[None]:
    """Give an error that leaves the block the report so far, unless it has a later one."""
    try:
        yield
    except QpassesError as error:
        error.report = error.report or outcome.to_report()
        raise
