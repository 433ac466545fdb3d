"""Run the result as it will be deployed: with onnxruntime's optimizer on.

The optimizer is lossy, and one flipped code can grow to several percent, so no fixed bound will
do. The result may be as far from the exact values as other right ways of running the model are.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx

from qpasses.runtime.client import Runtime
from qpasses.runtime.messages import RunFailure, Sample
from qpasses.validation import bounds, tensors
from qpasses.validation.execution import Values, try_whole
from qpasses.validation.pieces.noise import jiggled, scales_of
from qpasses.validation.program import Program
from qpasses.validation.verdict import Verdict
from qpasses.validation.wording import number

_MARGIN = 3.0
_FLOOR = 1e-3
_REDRAWS = 2
_REDRAWN = 2.0**-7
"""Moving each scale by this share makes every quantizer round anew, and changes little else."""


class Deployment:
    """Making one runs the original with the optimizer on."""

    def __init__(
        self, original: Program, samples: Sequence[Sample], exact: Values, runtime: Runtime
    ) -> None:
        self._original, self._samples, self._exact = original, samples, exact
        self._runtime = runtime
        self._before = self._run(original)

    def judge(self, result: Program, validated: Values, verdict: Verdict) -> Verdict:
        """`validated` are the result's outputs with the optimizer off, which `verdict` accepts."""
        after = self._run(result)
        if isinstance(after, RunFailure):
            if isinstance(self._before, RunFailure):
                return verdict
            summary = f"with its optimizer on, onnxruntime cannot run the result: {after}"
            return replace(verdict, status="failed", summary=summary)
        errors, own = self._errors(after), self._errors(self._before)
        allowed = self._allowed(errors, [own, self._errors(validated)])
        entries = [
            {"name": name, "original": number(own[name]), "result": number(errors[name])}
            | {"bound": number(allowed[name])}
            for name in errors
        ]
        verdict = replace(verdict, details={**verdict.details, "deployed": entries})
        if (name := next((one for one in errors if errors[one] > allowed[one]), None)) is None:
            return verdict
        summary = (
            f"with onnxruntime's optimizer on, output {name!r} is {errors[name]:.2%} from its "
            f"exact values, against {own[name]:.2%} for the original; use another target"
        )
        return replace(verdict, status="failed", summary=summary)

    def judge_elsewhere(self, runtime: str, outputs: Values, verdict: Verdict) -> Verdict:
        """Another runtime may get every piece right, and go wrong where it fuses across pieces."""
        errors = self._errors(outputs)
        floats = (one["bound"] for one in verdict.details["layers"] if one["unit"] == "relative")
        rounding = dict.fromkeys(errors, max(floats, default=0.0))
        allowed = self._allowed(errors, [self._errors(self._before), rounding])
        if (name := next((one for one in errors if errors[one] > allowed[one]), None)) is None:
            return verdict
        summary = (
            f"{runtime} computes each piece correctly but not the whole: output {name!r} is "
            f"{errors[name]:.2%} off, where rounding explains {allowed[name]:.2%}"
        )
        return replace(verdict, status="failed", summary=summary)

    def _allowed(
        self, errors: dict[str, float], noises: list[dict[str, float]]
    ) -> dict[str, float]:
        """More noise is measured only while what is at hand does not explain the errors."""
        seeds = iter(range(_REDRAWS))
        while True:
            allowed = {name: _MARGIN * max(one[name] for one in noises) + _FLOOR for name in errors}
            explained = all(errors[name] <= allowed[name] for name in errors)
            if explained or (seed := next(seeds, None)) is None:
                return allowed
            noises.append(self._errors(self._redrawn(seed)))

    def _run(self, program: Program) -> Values | RunFailure:
        return try_whole(program, self._samples, self._runtime, optimize=True)

    def _errors(self, outputs: Values | RunFailure) -> dict[str, float]:
        """Relative L2. Classes jump, as do lengths that the data decides, so those are left."""
        found: dict[str, float] = {}
        outputs = self._exact if isinstance(outputs, RunFailure) else outputs
        for name, exact in self._exact.items():
            if tensors.is_float(exact[0]) or tensors.is_code(exact[0]):
                pairs = [
                    (a, b) for a, b in zip(exact, outputs[name], strict=True) if a.shape == b.shape
                ]
                error = bounds.distance([a for a, _ in pairs], [b for _, b in pairs])
                found[name] = error if not math.isnan(error) else math.inf
        return found

    def _redrawn(self, seed: int) -> Values | RunFailure:
        model = onnx.ModelProto()
        model.CopyFrom(self._original.model)
        copy, rng = Program.of(model, self._original.folder), np.random.default_rng(seed)
        for program in copy.nested:
            for name, scale in scales_of(program.nodes, program).items():
                tensor = program.constants[name]
                tensor.CopyFrom(
                    onnx.numpy_helper.from_array(jiggled(scale, rng, _REDRAWN), tensor.name)
                )
        return self._run(copy)
