"""Take a model through one rewrite after another, each validated against the one before."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from qpasses import progress
from qpasses.history import History
from qpasses.job import Job
from qpasses.metrics import Distances
from qpasses.model.normalize import former_names, to_ir
from qpasses.model.specialize import declare_outputs
from qpasses.model.staging import Staging
from qpasses.model.stored import StoredModel, read
from qpasses.options import StrPath
from qpasses.report import blockers
from qpasses.report.data import Recorder, Report
from qpasses.rewrite.manager import rewrite
from qpasses.rewrite.target import Analysis, Target
from qpasses.runtime.messages import RunFailure
from qpasses.validation.baseline import observe, samples_for
from qpasses.validation.diagnosis import suspecting
from qpasses.validation.validator import Validator
from qpasses.validation.verdict import Verdict

_WORTH_RELEASING = 1 << 27
"""Bytes of a model. Beside a smaller one, the interpreter and its libraries take most memory."""
_SKIPPED = Verdict("skipped", "the result was not run")


class Pipeline:
    """Holds the latest model, staged beside `output`, and adds each rewrite to the report."""

    def __init__(
        self,
        original: StoredModel,
        output: StrPath | None,
        job: Job,
        report: Report,
        *,
        is_inner: bool = False,
    ) -> None:
        """One that `is_inner` is a part of a longer way, and reports no distance of its own."""
        self.original, self.current, self.report = original, original, report
        self._output, self._job, self._is_inner = output, job, is_inner
        self.staging = self._new_staging()
        self._is_lossy = False

    def lower(self, target: Target, *, must_be_legal: bool = True) -> StoredModel:
        """Rewrite the latest model for the target; give the result."""
        was_lossy = self._is_lossy
        self._apply(target, must_be_legal)
        if target.afterwards:
            self._apply(replace(target, stages=[target.afterwards]), must_be_legal)
        if target.is_lossy and self._is_lossy and not was_lossy and self._job.options.verify:
            self._remark_on_loss(target)
        self._release_memory()
        return self.current

    def _apply(self, target: Target, must_be_legal: bool) -> None:
        is_first = self.current is self.original
        model = to_ir(self.current)
        # The original runs in the background while the rules work.
        validator = self._validator(target) if is_first else None
        history = self._rewrite(model, target, must_be_legal)
        if not is_first and not history.applied:
            return
        validator = validator or self._validator(target)
        progress.doing("writing")
        previous, self.staging = self.staging, self.staging if is_first else self._new_staging()
        try:
            self.staging.write(model)
            del model
            self._release_memory()
            self.original.check_unchanged()
            self.current = read(self.staging.path)
            self.report["after"]["bytes"] = self.current.size
            progress.doing("validating")
            verdict = validator.judge(self.current, history) if validator else _SKIPPED
        finally:
            if not is_first:
                previous.discard()
        self._record(verdict, is_lossy=any(phase.is_lossy for phase in history.phases))

    def _release_memory(self) -> None:
        if self.original.size > _WORTH_RELEASING:
            self._job.runtime.release_memory()

    def _new_staging(self) -> Staging:
        job = self._job
        return Staging(self._output, self.original, job.options.external_data, job.reserved)

    def _validator(self, target: Target) -> Validator | None:
        job = self._job
        if not job.options.verify:
            return None
        return Validator(
            self.current,
            job.options,
            job.runtime,
            deployed=target.check_deployed,
            beside=Path(self._output) if self._output else None,
            is_inner=self._is_inner,
            handover=job.handover,
        )

    def _rewrite(self, model: ir.Model, target: Target, must_be_legal: bool) -> History:
        job, report, recorded = self._job, self.report, dict[str, Report]()
        observers = [Recorder(recorded, job.library.exported(Analysis)), *job.observers]
        with suspecting(self.current, job.runtime):
            history, illegal = rewrite(model, target, job.options, job.runtime, observers)
        history.former_names = former_names(model)
        report.setdefault("before", recorded["before"] | {"bytes": self.original.size})
        report["after"] = report.get("after", {}) | recorded["after"]
        report["examples"] = recorded["examples"] | report.get("examples", {})
        for section, entries in history.notes.items():
            report.setdefault(section, []).extend(entries)
        report["rules"] = dict((Counter(report.get("rules")) + history.applied).most_common())
        if illegal and must_be_legal:
            report["blockers"] = blockers.entries(illegal)
            raise blockers.error(illegal, target)
        declare_outputs(model, job.options)
        if target.declare:
            target.declare(model)
        return history

    def _record(self, verdict: Verdict, is_lossy: bool) -> None:
        """Let the weakest verdict speak for the run, with the pieces of all."""
        latest, earlier = verdict.to_report(), self.report.get("validation")
        if earlier:
            is_weaker = verdict.status != "exact" and (is_lossy or not self._is_lossy)
            layers = earlier["layers"] + latest["layers"]
            latest = (latest if is_weaker or verdict.error() else earlier) | {"layers": layers}
        self.report["validation"] = latest
        self._is_lossy |= is_lossy
        if failure := verdict.error():
            raise failure

    def _remark_on_loss(self, target: Target) -> None:
        """Say how far the outputs have moved from the original's, on the caller's own samples."""
        options, runtime = self._job.options, self._job.runtime
        names, distances = [value.name for value in self.original.proto.graph.output], Distances()
        remark = f"The {target.name} target changes the quantization"
        try:
            samples = samples_for(self.original, options, runtime)
            runs = [observe(m, names, samples, runtime) for m in (self.original, self.current)]
        except RunFailure as failure:
            remark += f", by an amount that could not be measured: {failure}"
        else:
            for outputs in zip(*runs, strict=True):
                distances.add(*outputs)
            self.report["outputs"] = distances.to_report()
            worst = max(distances.judged, key=lambda output: output.noise)
            remark += (
                f": output {worst.name!r} is {math.sqrt(worst.noise):.1%} "
                f"({distances.snr_db:.1f} dB) from the original's, "
                f"on {'your' if options.inputs else 'generated'} samples"
            )
        self.report.setdefault("remarks", []).append(f"{remark}.")
