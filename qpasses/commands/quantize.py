"""`quantize`: write the fastest model that is within the budget."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from qpasses.base import progress
from qpasses.base.options import StrPath
from qpasses.commands.job import Job, Result
from qpasses.commands.optimize import opened, timed
from qpasses.commands.pipeline import Pipeline
from qpasses.commands.planning import Planning, blaming, planner_for, report_of
from qpasses.model.staging import Staging
from qpasses.model.stored import ModelSource, read


@contextmanager
def quantized(source: ModelSource, output: StrPath | None, job: Job) -> Iterator[Result]:
    """Give the validated result. It moves to `output` only if the block ends without an error."""
    options = job.options
    planner_for(job)  # This checks the target, before any work.
    original = opened(source, job)
    staging = Staging(output, original, options.external_data, job.reserved)
    try:
        with Pipeline(job, None, measures_deployed=False) as pipeline:
            with blaming(f"{original.label} fails on --inputs"):
                planning = Planning(original, pipeline)
            with blaming("a sample fails while the model is calibrated or tried"):
                outcome, account = planning.within()
            progress.doing("writing")
            staging.write(outcome.model)
        original.check_unchanged()
        outcome = replace(outcome, model=read(staging.path))
        yield Result(report_of(outcome, account) | timed(outcome, job), staging, original)
        staging.commit()
    except BaseException:
        staging.discard()
        raise
