"""Run the result as it will be deployed: with onnxruntime's lossy optimizer on, or elsewhere."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from qpasses.execution.executor import Values, try_whole
from qpasses.execution.program import Program
from qpasses.runtime.client import Runtime
from qpasses.runtime.messages import RunFailure, Sample
from qpasses.validation import wording
from qpasses.validation.drift import Yardstick, excess
from qpasses.validation.verdict import Verdict


class Deployment:
    """Making one runs the original with the optimizer on."""

    def __init__(
        self, original: Program, samples: Sequence[Sample], exact: Values, runtime: Runtime
    ) -> None:
        self._run = partial(try_whole, samples=samples, runtime=runtime, optimize=True)
        self._yardstick = Yardstick(original, exact, self._run)
        self._before = self._run(original)

    def judge(self, result: Program, validated: Values, verdict: Verdict) -> Verdict:
        """`validated` are the result's outputs with the optimizer off, which `verdict` accepts."""
        after = self._run(result)
        if isinstance(after, RunFailure):
            if isinstance(self._before, RunFailure):
                return verdict
            return verdict.overturned(
                f"with its optimizer on, onnxruntime cannot run the result: {after}"
            )
        own = self._yardstick.errors(self._before)
        drifts = self._yardstick.measure(after, [own, self._yardstick.errors(validated)])
        entries = [wording.deployed_entry(one, own[one.output]) for one in drifts]
        verdict = replace(verdict, details={**verdict.details, "deployed": entries})
        if (drift := excess(drifts)) is None:
            return verdict
        return verdict.overturned(
            f"with onnxruntime's optimizer on, output {drift.output!r} is {drift.error:.2%} from "
            f"its exact values, against {own[drift.output]:.2%} for the original; "
            "use another target"
        )

    def judge_elsewhere(self, runtime: str, outputs: Values, verdict: Verdict) -> Verdict:
        """Another runtime may get every piece right, and go wrong where it fuses across pieces."""
        floats = (one["bound"] for one in verdict.details["layers"] if one["unit"] == "relative")
        rounding = dict.fromkeys(outputs, max(floats, default=0.0))
        noises = [self._yardstick.errors(self._before), rounding]
        if (drift := excess(self._yardstick.measure(outputs, noises))) is None:
            return verdict
        return verdict.overturned(
            f"{runtime} computes each piece correctly but not the whole: {wording.drifted(drift)}"
        )
