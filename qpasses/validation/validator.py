"""Judge candidates against one original."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from qpasses.errors import InvalidModelError, UnverifiedError
from qpasses.execution import copies
from qpasses.execution.program import Program
from qpasses.history import History
from qpasses.model.stored import StoredModel, blaming
from qpasses.options import Options
from qpasses.runtime.client import Runtime
from qpasses.runtime.messages import Cause, RunFailure
from qpasses.validation import wording
from qpasses.validation.background import in_background
from qpasses.validation.baseline import Baseline
from qpasses.validation.deployed import Deployment
from qpasses.validation.interface import interface_faults
from qpasses.validation.trial import Trial
from qpasses.validation.verdict import Verdict

_SIDE_BY_SIDE_BYTES = 1 << 28
"""A larger model is never loaded twice at once."""


class Validator:
    """Making one starts the original's run, which goes on while the caller rewrites."""

    def __init__(
        self,
        original: StoredModel,
        options: Options,
        runtime: Runtime,
        *,
        deployed: bool = False,
        candidate_runtime: Runtime | None = None,
        beside: Path | None = None,
    ) -> None:
        """With `deployed`, candidates are also run with onnxruntime's optimizer on.

        With `candidate_runtime`, they run there, as written. The region that shows a failure is
        saved next to the file `beside`, or else in a temporary folder.
        """
        self._stored = original  # Its folder may be a temporary one that lasts as long as it does.
        self._min_snr, self._beside = options.min_snr, beside
        self._runtime, self._candidate_runtime = runtime, candidate_runtime
        self._baseline = Baseline(original, options, runtime)
        self._run = in_background(self._baseline.run)
        self._deployment = in_background(self._deploy) if deployed or candidate_runtime else None

    def judge(self, candidate: StoredModel, history: History | None) -> Verdict:
        """`history` is that of the rewrite which made the candidate; None if another tool did."""
        program = copies.program_of(candidate)
        if fault := next(interface_faults(self._baseline.written, program), None):
            return Verdict("failed", f"the models differ: {fault}")
        copies.pin_seeds(program, self._baseline.seeds)
        try:
            return self._judge(program, history)
        except UnverifiedError as error:
            return Verdict("unverified", str(error))
        except RunFailure as failure:
            return Verdict("unverified", f"the models cannot be run: {failure}")

    def _judge(self, written: Program, history: History | None) -> Verdict:
        if self._deployment and self._stored.size > _SIDE_BY_SIDE_BYTES:
            self._deployment.result()
        trial = self._trial(written, history)
        verdict = trial.verdict()
        if verdict.error():
            self._blame_original(trial.run.failure)
        if not verdict.error() and self._min_snr is not None:
            verdict = _held_to_snr(verdict, self._min_snr)
        if verdict.error() or not self._deployment or isinstance(trial.outputs, RunFailure):
            return verdict
        deployment = self._deployment.result()
        if deployment and self._candidate_runtime:
            return deployment.judge_elsewhere(self._candidate_runtime.name, trial.outputs, verdict)
        return deployment.judge(written, trial.outputs, verdict) if deployment else verdict

    def _trial(self, candidate: Program, history: History | None) -> Trial:
        baseline, runtimes = self._baseline, (self._runtime, self._candidate_runtime)
        if not self._candidate_runtime:
            candidate = copies.exact_copy(candidate, self._runtime, baseline.written)
        run = self._run.result()
        return Trial(run, candidate, history, baseline.generator, *runtimes, self._beside)

    def _blame_original(self, failure: RunFailure | None) -> None:
        """A model that contradicts itself has no meaning from which a candidate could differ."""
        if failure and failure.cause == Cause.MISTYPED:
            with blaming(self._stored.label):
                raise InvalidModelError(f"onnxruntime finds it invalid: {failure}")

    def _deploy(self) -> Deployment | None:
        run = self._run.result()
        if isinstance(run.outputs, RunFailure):
            return None
        return Deployment(self._baseline.written, run.samples, run.outputs, self._runtime)


def _held_to_snr(verdict: Verdict, decibels: float) -> Verdict:
    if "outputs" not in verdict.details:
        reason = f"--min-snr needs a run of the whole model: {verdict.details['not_run_whole']}"
        return replace(verdict, status="unverified", summary=reason)
    for output in verdict.details["outputs"]:
        error = output["relative_error"]
        if error is None or error > 10 ** (-decibels / 20):
            return verdict.overturned(wording.noisy(output["name"], error, decibels))
    return verdict
