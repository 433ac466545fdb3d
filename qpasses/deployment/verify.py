"""`verify --runtime`: judge a candidate on OpenVINO, tract, OpenCV or WebGPU."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from qpasses.deployment.localize import localize
from qpasses.deployment.probe import Fault, Kind, Probe
from qpasses.deployment.regions import Cutter
from qpasses.errors import UnverifiedError
from qpasses.execution.copies import program_of
from qpasses.job import Job
from qpasses.model.stored import StoredModel
from qpasses.options import Options
from qpasses.pipeline import Pipeline
from qpasses.report.data import Report
from qpasses.runtime.client import Runtime
from qpasses.runtime.extras import check_usable, extra_runtime
from qpasses.runtime.messages import RunFailure
from qpasses.validation.baseline import samples_for
from qpasses.validation.validator import Validator
from qpasses.validation.verdict import Verdict


def judge_elsewhere(
    original: StoredModel,
    candidate: StoredModel,
    options: Options,
    onnxruntime: Runtime,
    report: Report,
) -> Verdict:
    """Judge the candidate on the runtime that the options name."""
    job = Job.of(options, onnxruntime)
    with extra_runtime(options.runtime) as runtime:
        check_usable(runtime)
        probe = Probe(runtime, job.runtime, options)
        if (fault := probe.placement_fault(candidate, {})) and fault.kind == Kind.MISPLACED:
            return _failure(candidate, fault, probe)
        with _in_scheme_of_runtime(original, job, report) as reference:
            validator = Validator(reference, options, job.runtime, candidate_runtime=runtime)
            verdict = validator.judge(candidate, None)
        if verdict.status == "failed" and "failure" not in verdict.details:
            with contextlib.suppress(RunFailure, UnverifiedError):
                sample = samples_for(candidate, options, job.runtime)[0]
                if (fault := probe.gross_fault(candidate, sample)) and (
                    finding := localize(
                        Cutter(candidate, sample, job.runtime), candidate, fault, probe
                    )
                ):
                    place = f"the smallest region that shows it ends at {finding.node}"
                    return verdict.overturned(f"{verdict.summary}; {place}")
        return verdict


def _failure(candidate: StoredModel, fault: Fault, probe: Probe) -> Verdict:
    node = program_of(candidate).producers[fault.values[0]]
    advice = f"optimize it with --target {probe.runtime.name}"
    return Verdict("failed", f"{node} {fault.reason}; {advice}", {"on_cpu": list(fault.values)})


@contextlib.contextmanager
def _in_scheme_of_runtime(original: StoredModel, job: Job, report: Report) -> Iterator[StoredModel]:
    """Give the original after the lossy steps without which nothing runs on the runtime."""
    job = replace(job, options=replace(job.options, target=job.options.runtime))
    target, changes = job.library.select(job.options), dict[str, Any]()
    if len(target.phases()) == 1:
        yield original
        return
    pipeline = Pipeline(original, None, job, changes)
    try:
        lowered = pipeline.lower(target, must_be_legal=False)
        if remarks := changes.get("remarks"):
            report["remarks"] = [*remarks, "The candidate is held to the original so changed."]
        yield lowered if remarks else original
    finally:
        pipeline.staging.discard()
