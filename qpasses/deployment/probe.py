"""Run a model on the runtime that it ships on, and say what is wrong."""

from __future__ import annotations

import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from qpasses.deployment.noise import relative_error
from qpasses.deployment.placement import misplaced
from qpasses.deployment.sizes import sample_sets
from qpasses.errors import UnverifiedError
from qpasses.execution import copies, tensors
from qpasses.model.stored import StoredModel
from qpasses.options import Options
from qpasses.runtime.client import Runtime
from qpasses.runtime.extras import reason
from qpasses.runtime.messages import Cause, RunFailure, Sample
from qpasses.validation.baseline import Baseline, observe
from qpasses.validation.comparison import Comparison
from qpasses.validation.whole import redrawn

_STILL_RANDOM = ("Bernoulli", "Multinomial")
"""What `with_fixed_draws` cannot hold still."""
_ROUNDING = 1e-4
"""Outputs this close in relative L2 are right, with no look at the pieces."""
_NOISE_MARGIN, _NOISE_FLOOR = 3.0, 2e-3


class Kind(Enum):
    REFUSED = auto()
    WRONG = auto()
    MISPLACED = auto()


@dataclass(frozen=True)
class Fault:
    kind: Kind
    reason: str
    """Reads on from the node: "node 'a' (Op) ..."."""
    sample: Sample
    values: Sequence[str] = ()
    """The outputs of the nodes at fault, where those are known."""
    may_be_the_size: bool = False
    """The runtime loaded the model, and failed only as it ran."""


@dataclass(frozen=True)
class Probe:
    """What a model means is what onnxruntime's CPU provider makes of it, optimizer off."""

    runtime: Runtime
    onnxruntime: Runtime
    options: Options

    @property
    def is_emulated(self) -> bool:
        """Tell whether the runtime may be running in software, at a thousandth of its speed."""
        return self.runtime.name == "webgpu"

    def model_fault(self, model: StoredModel) -> Fault | None:
        """Give the first fault on the caller's samples and on generated ones, of other sizes.

        Raises UnverifiedError or RunFailure if onnxruntime gives nothing to compare with.
        """
        fault = None
        for samples in sample_sets(model, self.options, self.onnxruntime):
            samples = [min(samples, key=tensors.total_size)] if self.is_emulated else samples
            fault = self.fault(model, samples)
            if fault is None or not fault.may_be_the_size:
                break
        return fault

    def fault(self, model: StoredModel, samples: Sequence[Sample]) -> Fault | None:
        """Give the first fault, as `verify --runtime` would find it. Raises UnverifiedError."""
        if fault := self.placement_fault(model, samples[0]):
            return fault
        errors = []
        with self.runtime.session(model.proto.SerializeToString(), model.folder) as session:
            for sample, expected in zip(samples, self._expected(model, samples), strict=True):
                try:
                    errors.append(relative_error(expected, session.run([sample])[0]))
                except RunFailure as failure:
                    return self._refused(failure, sample)
        off = [sample for sample, error in zip(samples, errors, strict=True) if error > _ROUNDING]
        if not off or (fault := self.fault_in_pieces(model, off)) is None:
            return None
        # It can be shrunk only on a sample that shows it.
        alone = (self.fault_in_pieces(model, [sample]) for sample in off[:-1])
        return next(filter(None, alone), fault)

    def gross_fault(self, model: StoredModel, sample: Sample) -> Fault | None:
        """Give a refusal, or an error well above the quantization noise. Takes one run."""
        try:
            (actual,) = self.runtime.run(model.proto.SerializeToString(), [sample], model.folder)
        except RunFailure as failure:
            return self._refused(failure, sample)
        (expected,) = self._expected(model, [sample])
        if (error := relative_error(expected, actual)) <= _NOISE_FLOOR:
            return None
        moved, samples = redrawn(copies.program_of(model), [sample], seed=0)
        (other,) = self._expected(replace(model, proto=moved.model), samples)
        noise = relative_error(expected, other)
        if error <= _NOISE_FLOOR + _NOISE_MARGIN * noise:
            return None
        size = f"off by {error:.1%}" if math.isfinite(error) else "wrong in shape or not finite"
        return Fault(Kind.WRONG, f"is {size} on {self.runtime.name}", sample)

    def placement_fault(self, model: StoredModel, sample: Sample) -> Fault | None:
        if self.runtime.name != "webgpu":
            return None
        try:
            nodes = misplaced(model, self.runtime, self.options.keep)
        except RunFailure as failure:
            return self._refused(failure, sample)
        values = [node.outputs[0].name or "" for node in nodes]
        others = f" (as do {len(nodes) - 1} more)" if nodes[1:] else ""
        why = f"runs on the CPU instead of webgpu{others}"
        return Fault(Kind.MISPLACED, why, sample, values) if nodes else None

    def fault_in_pieces(self, model: StoredModel, samples: Sequence[Sample]) -> Fault | None:
        """Give the first piece that is off by more than rounding. Raises UnverifiedError."""
        if not copies.program_of(model).operators.isdisjoint(_STILL_RANDOM):
            raise UnverifiedError("it runs there, but draws other random numbers than onnxruntime")
        baseline = Baseline(model, replace(self.options, inputs=samples), self.onnxruntime)
        comparison = Comparison(
            baseline, baseline.run(), baseline.written, None, self.runtime, is_inner=True
        )
        verdict = comparison.verdict(deployed=False, beside=None)
        if verdict.status == "unverified":
            raise UnverifiedError(verdict.summary)
        if not verdict.error():
            return None
        failure = verdict.details.get("failure") or {}
        if region := failure.get("region"):
            shutil.rmtree(region, ignore_errors=True)
        why = f"is computed wrongly by {self.runtime.name}"
        if not failure:
            why += f" ({verdict.summary})"
        values = [failure["value"]] if failure else []
        return Fault(Kind.WRONG, why, samples[-1], values)

    def _refused(self, failure: RunFailure, sample: Sample) -> Fault:
        name = self.runtime.name
        if self.is_emulated and "f16" in str(failure):
            raise UnverifiedError("the device here has no float16, so only placement was checked")
        why = f"crashes {name}" if failure.cause == Cause.ABORT else f"is refused by {name}"
        details = "" if failure.cause == Cause.ABORT else f": {reason(failure)}"
        loaded = failure.cause in (Cause.INPUTS, Cause.ABORT)
        return Fault(Kind.REFUSED, why + details, sample, may_be_the_size=loaded)

    def _expected(self, model: StoredModel, samples: Sequence[Sample]) -> Sequence[Sample]:
        outputs = [declared.name for declared in model.proto.graph.output]
        return observe(model, outputs, samples, self.onnxruntime)
