"""One run: load, rewrite and validate, prove on the target's runtime, move into place, report."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from qpasses import progress
from qpasses.benchmark import compare_speed
from qpasses.decoding import check_last_token
from qpasses.errors import QpassesError
from qpasses.job import Job, Result
from qpasses.model.specialize import specialize
from qpasses.model.stored import ModelSource, read
from qpasses.options import Options, StrPath
from qpasses.pipeline import Pipeline
from qpasses.report.data import Report
from qpasses.runtime.client import Runtime


def run(source: ModelSource, output: Path | None, options: Options, runtime: Runtime) -> Result:
    """`optimize` on a runtime that the caller keeps for many models."""
    with optimized(source, output, Job.of(options, runtime)) as result:
        return result


@contextmanager
def optimized(source: ModelSource, output: StrPath | None, job: Job) -> Iterator[Result]:
    """Give the validated result. It moves to `output` only if the block ends without an error."""
    options, target = job.options, job.library.select(job.options)
    progress.doing("reading")
    stored = read(source)
    original = specialize(stored, options)
    check_last_token(stored, original, options, job.runtime)
    report: Report = {"model": original.label, "target": target.name}
    pipeline = Pipeline(original, output, job, report)
    try:
        lowered = pipeline.lower(target)
        if target.runtime:
            from qpasses.deployment.repair import prove  # Most runs never need it.

            prove(lowered, target, job, report, pipeline.lower)
        if options.benchmark:
            progress.doing("timing")
            report["benchmark"] = compare_speed(original, pipeline.current, options, job.runtime)
        yield Result(report, pipeline.staging, original)
        pipeline.staging.commit()
    except BaseException as error:
        pipeline.staging.discard()
        if isinstance(error, QpassesError):
            error.report = report
        raise
