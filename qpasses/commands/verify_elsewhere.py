"""`verify --runtime`: the candidate is held to the original, and the runtime to the candidate."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from qpasses.base.errors import UnverifiedError
from qpasses.commands.job import Job
from qpasses.commands.outcome import Outcome
from qpasses.commands.pipeline import Pipeline
from qpasses.model.stored import StoredModel
from qpasses.runtime.messages import RunFailure
from qpasses.validation.deployment.comparable import comparable
from qpasses.validation.deployment.localize import localize
from qpasses.validation.deployment.probe import Fault, Probe, probing
from qpasses.validation.deployment.regions import Cutter
from qpasses.validation.validator import Validator, saved_evidence
from qpasses.validation.verdict import Verdict
from qpasses.validation.wording import mismatch


def judged_elsewhere(
    original: StoredModel, candidate: StoredModel, job: Job
) -> tuple[Verdict, Sequence[str]]:
    """Give the verdict on the runtime that the options name, and any remarks."""
    name = job.options.runtime
    with probing(name, job.runtime, job.options) as probe:
        try:
            if fault := probe.model_fault(model := comparable(candidate)):
                return _failed(fault, model, probe), []
            remarks = [extent.strip()] if (extent := probe.extent(model)) else []
        except RunFailure as failure:
            raise UnverifiedError(f"onnxruntime cannot run the candidate: {failure}") from None
    options, outcome = replace(job.options, target=name, min_snr=None), Outcome.of(original, name)
    with Pipeline(job, None) as pipeline:
        # Without a target's lossy steps nothing runs there, so the original takes them too.
        if (target := job.library.select(options)).is_lossy:
            lowered = pipeline.lower(outcome, target, options, must_be_legal=False)
            if lowered.is_lossy:
                outcome = lowered.saying("The candidate is held to the original so changed.")
        verdict = Validator(outcome.model, job.options, job.runtime).judge(candidate, None)
    if not verdict.error():
        summary = f"{verdict.summary}; {name} runs it, and agrees to rounding"
        verdict = replace(verdict, status="close", summary=summary)
    return verdict, [*outcome.remarks, *remarks]


def _failed(fault: Fault, model: StoredModel, probe: Probe) -> Verdict:
    advice = f"optimize it with --target {probe.runtime.name}"
    if fault.mismatch:
        finding, region = fault.mismatch.finding, saved_evidence(fault.mismatch, None)
        summary = f"on {probe.runtime.name} {mismatch(finding, region)}; {advice}"
        return Verdict("failed", summary, findings=[finding], failure=finding, region=region)
    culprit = localize(Cutter(model, fault.sample, probe.onnxruntime), model, fault, probe)
    return Verdict("failed", f"{culprit or f'the candidate {fault.reason}'}; {advice}")
