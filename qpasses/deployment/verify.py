"""`verify --runtime`: judge a candidate on OpenVINO, tract, OpenCV or WebGPU."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from qpasses.deployment.localize import localize
from qpasses.deployment.noise import sigmoid_outputs, with_fixed_draws, with_lifted
from qpasses.deployment.probe import Probe
from qpasses.deployment.regions import Cutter
from qpasses.errors import UnverifiedError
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
    lifted = sigmoid_outputs(original)
    original, candidate = (with_lifted(with_fixed_draws(m), lifted) for m in (original, candidate))
    with extra_runtime(options.runtime) as runtime:
        check_usable(runtime)
        probe = Probe(runtime, job.runtime, options)
        if not probe.is_emulated:
            validator = Validator(original, options, onnxruntime, candidate_runtime=runtime)
            verdict = validator.judge(candidate, None)
            is_located = verdict.status != "failed" or "failure" in verdict.details
            return verdict if is_located else _located(verdict, candidate, probe)
        # Running every piece there would take too long, so the CPU stands between the two.
        try:
            fault = probe.model_fault(candidate)
        except RunFailure as failure:
            raise UnverifiedError(f"onnxruntime cannot run the candidate: {failure}") from None
        if fault:
            finding = localize(
                Cutter(candidate, fault.sample, onnxruntime), candidate, fault, probe
            )
            what = finding or f"the candidate {fault.reason}"
            return Verdict("failed", f"{what}; optimize it with --target {runtime.name}")
    with _in_scheme_of_runtime(original, job, report) as reference:
        verdict = Validator(reference, options, onnxruntime).judge(candidate, None)
    summary = f"{verdict.summary}; {runtime.name} runs every layer, and agrees to rounding"
    return verdict if verdict.error() else replace(verdict, status="close", summary=summary)


def _located(verdict: Verdict, candidate: StoredModel, probe: Probe) -> Verdict:
    """Add the place of a refusal, or of a fault that only several pieces together show."""
    with contextlib.suppress(RunFailure, UnverifiedError):
        sample = samples_for(candidate, probe.options, probe.onnxruntime)[0]
        if fault := probe.gross_fault(candidate, sample):
            cutter = Cutter(candidate, sample, probe.onnxruntime)
            if finding := localize(cutter, candidate, fault, probe):
                place = f"the smallest region that shows it ends at {finding.node}"
                return verdict.overturned(f"{verdict.summary}; {place}")
    return verdict


@contextlib.contextmanager
def _in_scheme_of_runtime(original: StoredModel, job: Job, report: Report) -> Iterator[StoredModel]:
    """Give the original after the lossy steps without which nothing runs on the runtime."""
    job = replace(job, options=replace(job.options, target=job.options.runtime, min_snr=None))
    target, changes = job.library.select(job.options), dict[str, Any]()
    pipeline = Pipeline(original, None, job, changes)
    try:
        lowered = pipeline.lower(target, must_be_legal=False)
        if remarks := changes.get("remarks"):
            report["remarks"] = [*remarks, "The candidate is held to the original so changed."]
        yield lowered if remarks else original
    finally:
        pipeline.staging.discard()
