"""Judge candidates against one original."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from qpasses.errors import InvalidModelError, UnverifiedError
from qpasses.execution import copies
from qpasses.history import History
from qpasses.model.stored import StoredModel, blaming
from qpasses.options import Options
from qpasses.runtime.client import Runtime
from qpasses.runtime.messages import Cause, RunFailure
from qpasses.validation import wording
from qpasses.validation.background import in_background
from qpasses.validation.baseline import Baseline
from qpasses.validation.comparison import Comparison
from qpasses.validation.handover import Handover
from qpasses.validation.interface import interface_faults
from qpasses.validation.verdict import Verdict


class Validator:
    """Making one starts the original's runs, which go on while the caller rewrites."""

    def __init__(
        self,
        original: StoredModel,
        options: Options,
        runtime: Runtime,
        *,
        deployed: bool = False,
        candidate_runtime: Runtime | None = None,
        beside: Path | None = None,
        is_inner: bool = False,
        handover: Handover | None = None,
    ) -> None:
        """With `deployed`, a candidate must also be right with onnxruntime's optimizer on.

        With `candidate_runtime`, it runs there, as written. The region that shows a failure is
        saved next to the file `beside`, or else in a temporary folder. A rewrite that `is_inner`
        is not all the way from the user's model to the result, so its distance is not reported.
        """
        self._stored = original  # Its folder may be a temporary one that lasts as long as it does.
        self._min_snr, self._beside, self._deployed = options.min_snr, beside, deployed
        self._candidate_runtime, self._is_inner = candidate_runtime, is_inner
        self._baseline = Baseline(original, options, runtime, handover)
        as_deployed = not candidate_runtime and (deployed or not is_inner)
        self._run = in_background(lambda: self._baseline.run_for_validation(as_deployed))

    def judge(self, candidate: StoredModel, history: History | None) -> Verdict:
        """`history` is that of the rewrite which made the candidate; None if another tool did."""
        program = copies.program_of(candidate)
        if fault := next(interface_faults(self._baseline.written, program), None):
            return Verdict("failed", f"the models differ: {fault}")
        copies.pin_seeds(program, self._baseline.seeds)
        try:
            run = self._run.result()
            comparison = Comparison(
                self._baseline, run, program, history, self._candidate_runtime, self._is_inner
            )
            verdict = comparison.verdict(self._deployed, self._beside)
        except UnverifiedError as error:
            return Verdict("unverified", str(error))
        except RunFailure as failure:
            return Verdict("unverified", f"the models cannot be run: {failure}")
        if verdict.error() and run.failure and run.failure.cause == Cause.MISTYPED:
            # A model that contradicts itself has no meaning from which a candidate could differ.
            with blaming(self._stored.label):
                raise InvalidModelError(f"onnxruntime finds it invalid: {run.failure}")
        if verdict.error() or self._min_snr is None:
            return verdict
        return _held_to_snr(verdict, self._min_snr)


def _held_to_snr(verdict: Verdict, decibels: float) -> Verdict:
    if "outputs" not in verdict.details:
        reason = f"--min-snr needs a run of the whole model: {verdict.details['not_run_whole']}"
        return replace(verdict, status="unverified", summary=reason)
    for output in verdict.details["outputs"]:
        error = output["relative_error"]
        if error is None or error > 10 ** (-decibels / 20):
            return verdict.overturned(wording.noisy(output["name"], error, decibels))
    return verdict
