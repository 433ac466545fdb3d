"""`optimize`: load, rewrite and validate, prove on the target's runtime, move into place."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from qpasses.base import progress
from qpasses.base.options import Options, StrPath
from qpasses.commands.job import Job, Result
from qpasses.commands.outcome import Outcome
from qpasses.commands.pipeline import Pipeline, reporting
from qpasses.model.repair import repaired
from qpasses.model.specialize import specialize
from qpasses.model.stored import ModelSource, StoredModel
from qpasses.report.data import Report
from qpasses.rewrite.narrowing import narrowed_by_rules
from qpasses.runtime.client import Runtime


def optimize_on(runtime: Runtime, source: ModelSource, options: Options) -> Result:
    """Optimize on a runtime that the caller keeps for many models."""
    with optimized(source, None, Job.of(options, runtime)) as result:
        return result


@contextmanager
def optimized(source: ModelSource, output: StrPath | None, job: Job) -> Iterator[Result]:
    """Give the validated result. It moves to `output` only if the block ends without an error."""
    job.library.select(job.options)  # This checks the names of the target, rules and options.
    original = opened(source, job)
    with Pipeline(job, output) as pipeline:
        with reporting(start := Outcome.of(original, job.options.target)):
            outcome = lowered(start, job.options, pipeline)
        assert outcome.staging is not None
        with reporting(outcome):
            yield Result(outcome.to_report() | timed(outcome, job), outcome.staging, original)
            outcome.staging.commit()
        pipeline.keep(outcome.staging)


def opened(source: ModelSource, job: Job) -> StoredModel:
    """Read a model, and narrow it as the options ask."""
    progress.doing("reading")
    stored = repaired(source)
    original = specialize(stored, job.options)
    if job.options.last_token and job.options.verify:
        from qpasses.commands.decoding import check_last_token  # Most runs never need these.

        check_last_token(stored, original, job.options, job.runtime)
    return narrowed_by_rules(original, job.options, job.library)


def lowered(source: Outcome, options: Options, pipeline: Pipeline) -> Outcome:
    """Rewrite for the target that the options name, and prove the result on its runtime."""
    target = pipeline.job.library.select(options)
    outcome = pipeline.lower(source, target, options)
    if not target.runtime:
        return outcome
    from qpasses.commands.repair import proven

    return proven(outcome, target, options, pipeline)


def timed(outcome: Outcome, job: Job) -> Report:
    """Give the report's `benchmark`, if that was asked for."""
    if not job.options.benchmark:
        return {}
    from qpasses.commands.benchmark import compare_speed

    progress.doing("timing")
    return {"benchmark": compare_speed(outcome.original, outcome.model, job.options, job.runtime)}
