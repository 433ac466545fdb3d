"""Run a model on the runtime that it ships on, and say what is wrong."""

from __future__ import annotations

import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np
import onnx

from qpasses.deployment.placement import misplaced
from qpasses.errors import UnverifiedError
from qpasses.execution import copies, tensors
from qpasses.execution.executor import fed_to
from qpasses.execution.program import Program
from qpasses.metrics import Distances
from qpasses.model.stored import StoredModel
from qpasses.options import Options
from qpasses.runtime.client import Runtime
from qpasses.runtime.extras import reason
from qpasses.runtime.messages import Cause, RunFailure, Sample
from qpasses.validation.baseline import observe
from qpasses.validation.validator import Validator

_ROUNDING = 1e-4
"""Outputs this close in relative L2 are right, with no look at the pieces."""
_NOISE_MARGIN, _NOISE_FLOOR = 3.0, 2e-3
_NUDGE = 2.0**-9
"""Moving scales and inputs by this share makes the quantizers round anew."""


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


@dataclass(frozen=True)
class Probe:
    """What a model means is what onnxruntime's CPU provider makes of it, optimizer off."""

    runtime: Runtime
    onnxruntime: Runtime
    options: Options

    def fault(
        self, model: StoredModel, given: Sequence[Sample], generated: Sequence[Sample] = ()
    ) -> Fault | None:
        """Give the first fault, as `verify --runtime` would find it. Raises UnverifiedError.

        A runtime may refuse a `generated` size that only onnxruntime accepts, if it takes another.
        """
        samples = [*given, *generated]
        if fault := self.placement_fault(model, samples[0]):
            return fault
        ran, refusals, error = [], [], 0.0
        with self.runtime.session(model.proto.SerializeToString(), model.folder) as session:
            for at, sample in enumerate(samples):
                expected = self._expected(model, sample)
                try:
                    (actual,) = session.run([sample])
                except RunFailure as failure:
                    refusals.append(self._refused(failure, sample))
                    if at < len(given) or failure.cause not in (Cause.INPUTS, Cause.ABORT):
                        return refusals[-1]
                else:
                    ran.append(sample)
                    error = max(error, _error(expected, actual))
        if not ran:
            return refusals[0]
        return None if error <= _ROUNDING else self._fault_in_pieces(model, ran)

    def gross_fault(self, model: StoredModel, sample: Sample) -> Fault | None:
        """Give a refusal, or an error well above the quantization noise. Takes one run."""
        try:
            (actual,) = self.runtime.run(model.proto.SerializeToString(), [sample], model.folder)
        except RunFailure as failure:
            return self._refused(failure, sample)
        expected = self._expected(model, sample)
        if (error := _error(expected, actual)) <= _NOISE_FLOOR:
            return None
        noise = _error(expected, self._expected(*_nudged(model, sample)))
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

    def _fault_in_pieces(self, model: StoredModel, samples: Sequence[Sample]) -> Fault | None:
        options = replace(self.options, inputs=samples, min_snr=None)
        validator = Validator(model, options, self.onnxruntime, candidate_runtime=self.runtime)
        verdict = validator.judge(model, None)
        if verdict.status == "unverified":
            raise UnverifiedError(verdict.summary)
        if not verdict.error():
            return None
        failure = verdict.details.get("failure") or {}
        if region := failure.get("region"):
            shutil.rmtree(region, ignore_errors=True)
        shown = (sample for sample in samples if self.gross_fault(model, sample))
        why = f"is computed wrongly by {self.runtime.name}"
        if not failure:
            why += f" ({verdict.summary})"
        values = [failure["value"]] if failure else []
        return Fault(Kind.WRONG, why, next(shown, samples[0]), values)

    def _refused(self, failure: RunFailure, sample: Sample) -> Fault:
        name = self.runtime.name
        why = f"crashes {name}" if failure.cause == Cause.ABORT else f"is refused by {name}"
        details = "" if failure.cause == Cause.ABORT else f": {reason(failure)}"
        return Fault(Kind.REFUSED, why + details, sample)

    def _expected(self, model: StoredModel, sample: Sample) -> Sample:
        outputs = [declared.name for declared in model.proto.graph.output]
        return observe(model, outputs, [sample], self.onnxruntime)[0]


def _error(expected: Sample, actual: Sample) -> float:
    """Give the relative L2 error of the worst output."""
    distances = Distances()
    distances.add(_as_floats(expected), _as_floats(actual))
    if any(output.shape_mismatches for output in distances):
        return math.inf
    return math.sqrt(max(output.noise for output in distances))


def _as_floats(values: Sample) -> Sample:
    """Make codes comparable by size. OpenCV gives a scalar one axis."""
    return {
        name: np.atleast_1d(value.astype(np.float32) if tensors.is_code(value) else value)
        if isinstance(value, np.ndarray)
        else value
        for name, value in values.items()
    }


def _nudged(model: StoredModel, sample: Sample) -> tuple[StoredModel, Sample]:
    """Move each scale and float input a little, to see what another rounding does."""
    program: Program = copies.program_of(model)
    rng = np.random.default_rng(0)

    def nudged(array: np.ndarray) -> np.ndarray:
        return np.asarray(array * (1 + _NUDGE * rng.choice([-1, 1], array.shape)), array.dtype)

    scales = (node.input(at) for node in program.nodes for at in node.definition.scale_positions)
    for name in dict.fromkeys(scales):
        if (scale := program.array(name)) is not None:
            tensor = program.constants[name]
            tensor.CopyFrom(onnx.numpy_helper.from_array(nudged(scale), tensor.name))
    moved = {
        name: nudged(value) if tensors.is_float(value) else value
        for name, value in fed_to(program, sample).items()
    }
    return replace(model, proto=program.model), moved
