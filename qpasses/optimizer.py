"""One run: load, rewrite to a fixed point, write aside, validate, move into place, report."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from qpasses import progress
from qpasses.benchmark import compare_speed
from qpasses.errors import QpassesError
from qpasses.history import History
from qpasses.job import Job, Result
from qpasses.model.normalize import former_names, to_ir
from qpasses.model.specialize import declare_outputs, specialize
from qpasses.model.staging import Staging
from qpasses.model.stored import ModelSource, StoredModel, read
from qpasses.options import Options, StrPath
from qpasses.report import blockers
from qpasses.report.data import Recorder, Report
from qpasses.rewrite.manager import rewrite
from qpasses.rewrite.observer import Observer
from qpasses.rewrite.target import Analysis, Target
from qpasses.runtime.client import Runtime
from qpasses.validation.diagnosis import suspecting
from qpasses.validation.validator import Validator
from qpasses.validation.verdict import Verdict

_SKIPPED = Verdict("skipped", "the result was not run")


def run(source: ModelSource, output: Path | None, options: Options, runtime: Runtime) -> Result:
    """`optimize` on a runtime that the caller keeps for many models."""
    with optimized(source, output, Job.of(options, runtime)) as result:
        return result


@contextmanager
def optimized(source: ModelSource, output: StrPath | None, job: Job) -> Iterator[Result]:
    """The validated result. It moves to `output` only if the block ends without an error."""
    options, target = job.options, job.library.select(job.options)
    progress.doing("reading")
    original = specialize(read(source), options)
    staging = Staging(output, original, options.external_data, job.reserved)
    phases = _Phases(original, Path(output) if output else None, target, options, job.runtime)
    try:
        model = to_ir(original)
        validator = phases.start_validation()
        history = phases.rewrite(
            model, [Recorder(phases.report, job.library.exported(Analysis)), *job.observers]
        )
        candidate = phases.write(model, staging)
        phases.validate(validator, candidate, history)
        phases.benchmark(candidate)
        yield Result(phases.report, staging, original)
        staging.commit()
    except BaseException as error:
        staging.discard()
        if isinstance(error, QpassesError):
            error.report = phases.report
        raise


@dataclass
class _Phases:
    """The phases of a run, each of which adds to the report."""

    original: StoredModel
    output: Path | None
    target: Target
    options: Options
    runtime: Runtime

    @cached_property
    def report(self) -> Report:
        return {"model": self.original.label, "target": self.target.name}

    def start_validation(self) -> Validator | None:
        """The original runs in the background while the rules work."""
        if not self.options.verify:
            return None
        deployed = self.target.check_deployed
        return Validator(
            self.original, self.options, self.runtime, deployed=deployed, beside=self.output
        )

    def rewrite(self, model: ir.Model, observers: Sequence[Observer]) -> History:
        with suspecting(self.original, self.runtime):
            history, illegal = rewrite(model, self.target, self.options, self.runtime, observers)
        history.former_names = former_names(model)
        self.report["before"]["bytes"] = self.original.size
        self.report.update(history.notes, rules=dict(history.applied.most_common()))
        if illegal:
            self.report["blockers"] = blockers.entries(illegal)
            raise blockers.error(illegal, self.target)
        declare_outputs(model, self.options)
        return history

    def write(self, model: ir.Model, staging: Staging) -> StoredModel:
        progress.doing("writing")
        staging.write(model)
        self.original.check_unchanged()
        candidate = read(staging.path)
        self.report["after"]["bytes"] = candidate.size
        return candidate

    def validate(
        self, validator: Validator | None, candidate: StoredModel, history: History
    ) -> None:
        progress.doing("validating")
        verdict = validator.judge(candidate, history) if validator else _SKIPPED
        self.report["validation"] = verdict.to_report()
        if failure := verdict.error():
            raise failure

    def benchmark(self, candidate: StoredModel) -> None:
        if self.options.benchmark:
            progress.doing("timing")
            timing = compare_speed(self.original, candidate, self.options, self.runtime)
            self.report["benchmark"] = timing
