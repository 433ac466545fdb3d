"""Judge candidates against one original: their pieces, the whole, and the whole as deployed."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from qpasses.base.arrays import total_size
from qpasses.base.errors import InvalidModelError, UnverifiedError
from qpasses.base.options import Options
from qpasses.base.text import counted
from qpasses.base.threads import in_background
from qpasses.metrics import tolerances
from qpasses.metrics.elements import compare
from qpasses.metrics.outputs import decibels, relative_error
from qpasses.model.stored import StoredModel, blaming
from qpasses.runtime import copies
from qpasses.runtime.client import Runtime
from qpasses.runtime.messages import Cause, Lost, Mode, RunFailure
from qpasses.runtime.program import Program
from qpasses.samples.stream import HEAVY_BYTES, Baseline, SampleStream
from qpasses.validation import wording
from qpasses.validation.alignment.guessed import guessed_alignment
from qpasses.validation.alignment.numbering import Numbering
from qpasses.validation.alignment.recorded import RecordedAligner
from qpasses.validation.alignment.structure import after_steps
from qpasses.validation.history import History
from qpasses.validation.interface import interface_faults, misdeclared_outputs
from qpasses.validation.pieces.findings import Finding, Mismatch, Uncheckable
from qpasses.validation.pieces.pair import Pair
from qpasses.validation.verdict import (
    DeployedDistance,
    OutputDistance,
    Status,
    Verdict,
    shapes_of,
)
from qpasses.validation.whole import Noise, Outputs, attempt, errors, least_bound, paired

_MANY_NODES = 2000
"""onnxruntime's optimizer takes about a second for these."""


class Validator:
    """Making one starts the original's runs, which go on while the caller rewrites."""

    def __init__(
        self,
        original: StoredModel,
        options: Options,
        runtime: Runtime,
        *,
        deployed: bool | None = False,
        beside: Path | None = None,
    ) -> None:
        """With `deployed`, a candidate must also be right with onnxruntime's optimizer on.

        Otherwise that is only measured, and with None not even that. The region that shows a
        failure is saved next to the file `beside`, or else in a temporary folder.
        """
        self.stored, self.runtime, self.beside = original, runtime, beside
        self.min_snr, self.deployed = options.min_snr, deployed
        self.written = copies.program_of(original)
        self.seeds = copies.pin_seeds(self.written)
        self.original = copies.with_float_blocks(self.written)
        self.stream = SampleStream(self.original, options.inputs, runtime)
        list(self.stream.given)  # A sample that does not fit is an error before any work is done.
        self.baseline = in_background(self._run_original)

    def judge(self, candidate: StoredModel, history: History | None) -> Verdict:
        """`history` is that of the rewrite which made the candidate; None if another tool did."""
        written = self.repeatable(candidate)
        if fault := next(interface_faults(self.written, written), None):
            return Verdict("failed", f"the models differ: {fault}")
        try:
            try:
                return _Trial(self, written, history).verdict()
            except Lost:  # After an abort the child holds no values, so this cannot recur.
                return _Trial(self, written, history).verdict()
        except UnverifiedError as error:
            return Verdict("unverified", str(error))
        except RunFailure as failure:
            return Verdict("unverified", f"the models cannot be run: {failure}")

    def repeatable(self, stored: StoredModel) -> Program:
        """Give a model that was made from the original, with the same random numbers."""
        program = copies.program_of(stored)
        copies.pin_seeds(program, self.seeds)
        return program

    def _run_original(self) -> tuple[Baseline, Noise | None]:
        baseline = self.stream.baseline()
        if self.deployed is None or isinstance(baseline.outputs, RunFailure):
            return baseline, None
        is_heavy = len(self.original.nodes) > _MANY_NODES or (
            baseline.work and baseline.work.is_heavy
        )
        if is_heavy and not self.deployed and not self.stream.given:
            return baseline, None  # Two more runs on generated inputs would decide nothing.
        at = slice(baseline.typical, baseline.typical + 1)
        noise = Noise(self.written, baseline.samples[at], baseline.outputs[at], self.runtime)
        if self.stored.is_large:
            _ = noise.deployed
        return baseline, noise


class _Failed(Exception):
    """The whole differs, though no piece does."""


class _Trial:
    """One candidate on its way to a verdict."""

    def __init__(self, validator: Validator, written: Program, history: History | None) -> None:
        self._validator, self._runtime = validator, validator.runtime
        self._written, self._history = written, history
        self._candidate = copies.with_float_blocks(written, validator.written)
        self._is_lossy = history is not None and any(phase.is_lossy for phase in history.phases)
        self._findings: list[Finding] = []
        self._so_far = Verdict("unverified", "")
        self._pairs = list(self._phases())

    def verdict(self) -> Verdict:
        if self._is_same_expression():
            outputs = [OutputDistance(name) for name in self._candidate.outputs]
            return Verdict("exact", "every output is the same expression", outputs=outputs)
        baseline, noise = self._validator.baseline.result()
        self._note(samples=[shapes_of(sample) for sample in (*baseline.samples, *baseline.edges)])
        failure = baseline.outputs if isinstance(baseline.outputs, RunFailure) else None
        try:
            status, summary = self._conclude(baseline, noise)
        except Uncheckable as problem:
            status, summary = "unverified", wording.uncheckable(problem)
            if failure and failure.cause == Cause.INPUTS:
                summary = f"no generated input suits the original, so pass --inputs: {failure}"
        except Mismatch as mismatch:
            self._findings.append(mismatch.finding)
            self._note(
                failure=mismatch.finding, region=saved_evidence(mismatch, self._validator.beside)
            )
            status, summary = "failed", wording.mismatch(mismatch.finding, self._so_far.region)
        except _Failed as fault:
            status, summary = "failed", str(fault)
        if status == "failed" and self._history is None:
            summary += wording.coarser(self._validator.written, self._written)
        if status in ("failed", "unverified") and failure and failure.cause == Cause.MISTYPED:
            # A model that contradicts itself has no meaning from which a candidate could differ.
            with blaming(self._validator.stored.label):
                raise InvalidModelError(f"onnxruntime finds it invalid: {failure}")
        return replace(self._so_far, status=status, summary=summary, findings=self._findings)

    def _note(self, **figures: Any) -> None:
        self._so_far = replace(self._so_far, **figures)

    def _phases(self) -> Iterator[Pair]:
        """Lossy rules are checked apart from the rest, between snapshots of the model."""
        validator, numbering, history = self._validator, Numbering(), self._history
        before, runtime = validator.original, self._runtime
        if history is None:
            yield Pair(before, self._candidate, guessed_alignment, runtime, runtime, numbering)
            return
        for phase, following in zip(history.phases, [*history.phases[1:], None], strict=True):
            after = self._candidate
            if following and following.before:
                snapshot = validator.repeatable(following.before)
                after = copies.with_float_blocks(snapshot, validator.written)
            align = RecordedAligner(history, phase)
            yield Pair(before, after, align, runtime, runtime, numbering, not phase.is_lossy)
            before = after

    def _is_same_expression(self) -> bool:
        """Tell whether no run could show a difference, once the candidate is seen to load."""
        validator, (pair, *others) = self._validator, self._pairs
        if others or validator.deployed or validator.stream.given:
            return False
        if self._written.operators != validator.written.operators or not pair.is_same_expression():
            return False
        if self._written.graph.output != validator.written.graph.output:
            return False  # Only a run shows whether the new declarations are true.
        return not isinstance(attempt(self._runtime, self._written, []), RunFailure)

    def _conclude(self, baseline: Baseline, noise: Noise | None) -> tuple[Status, str]:
        expected, validator = baseline.outputs, self._validator
        if isinstance(expected, RunFailure) and expected.cause == Cause.LIMIT:
            return "unverified", f"in the original {expected}; pass --inputs or --no-verify"
        whole = in_background(lambda: self._run_whole(baseline, noise))
        if validator.stored.is_large or total_size(baseline.samples[0]) >= HEAVY_BYTES:
            whole.result()  # It keeps the cores busy alone, and the pieces can have its memory.
        if validator.stored.is_large:
            self._runtime.release_memory()
        try:
            for pair in self._pairs:
                pair.check(baseline, validator.stream.generator, self._findings)
        finally:
            actual, as_deployed = whole.result()
            if not isinstance(expected, RunFailure) and not isinstance(actual, RunFailure):
                self._note(outputs=[_distance(name, expected, actual) for name in expected[0]])
                self._note(notes=wording.constant_outputs(baseline.samples, expected))
        if isinstance(expected, RunFailure):
            return self._without_whole_run("original", expected)
        if isinstance(actual, RunFailure):
            if actual.cause == Cause.LIMIT:
                raise _Failed(f"the original runs, but in the candidate {actual}")
            if self._history is None and actual.cause == Cause.UNSUPPORTED:
                return self._without_whole_run("candidate", actual)  # It is for another runtime.
            raise _Failed(wording.broken(actual, self._findings))
        for fault in misdeclared_outputs(validator.original, self._candidate, expected):
            raise _Failed(f"the models differ: {fault}")
        if not self._is_lossy:
            self._check_accumulation(baseline, expected, actual)
        if noise and as_deployed is not None:
            self._check_deployed(noise, as_deployed)
        for output in self._so_far.outputs if validator.min_snr is not None else ():
            if (snr := decibels(1, output.relative_error**2)) < (least := validator.min_snr or 0):
                raise _Failed(wording.noisy(output.name, snr, least))
        on_samples = f"on {counted(len(baseline.samples), 'sample')}"
        if self._is_lossy or any(output.differing for output in self._so_far.outputs):
            return "close", f"{wording.within(self._findings)}, {on_samples}"
        pieces = f", and {wording.within(self._findings)}" if self._findings else ""
        return (
            "exact",
            f"with the optimizer off every output has the same bits {on_samples}{pieces}",
        )

    def _run_whole(
        self, baseline: Baseline, noise: Noise | None
    ) -> tuple[Outputs | RunFailure, Outputs | RunFailure | None]:
        """Run the candidate with the optimizer off, and then as it will be deployed."""
        actual = attempt(self._runtime, self._candidate, baseline.samples)
        if noise is None or isinstance(actual, RunFailure):
            return actual, None
        return actual, attempt(self._runtime, self._written, noise.samples, Mode.DEPLOYED)

    def _check_accumulation(self, baseline: Baseline, expected: Outputs, actual: Outputs) -> None:
        """Fail an output that is further off than pieces within their bounds may leave it."""
        original = self._validator.original
        differing = [output for output in self._so_far.outputs if output.differing]
        if not any(finding.differs for finding in self._findings) and not original.rounds_by_run:
            for name in (output.name for output in differing):
                wanted, got = paired(expected, actual, name)
                if not (difference := compare(wanted, got, tolerances.FLOAT32)).within:
                    raise _Failed(f"the models differ: output {name!r} {difference}")
            return
        floor = least_bound(original)
        smooth = {output.name for output in differing if output.relative_error > floor}
        if smooth and (smooth := smooth - after_steps(original)):
            noise = Noise(self._validator.written, baseline.samples, expected, self._runtime)
            for drift in noise.drifts(actual, floor):
                if drift.output in smooth and not drift.is_within:
                    raise _Failed(f"the models differ: {drift}")

    def _check_deployed(self, noise: Noise, outputs: Outputs | RunFailure) -> None:
        """Measure the outputs as users will see them, and hold them to the noise if asked to."""
        holds, before = self._validator.deployed, noise.deployed
        if isinstance(outputs, RunFailure):
            if holds and not isinstance(before, RunFailure):
                raise _Failed(
                    f"with its optimizer on, onnxruntime cannot run the result: {outputs}"
                )
            return
        before, own = noise.exact if isinstance(before, RunFailure) else before, noise
        if self._is_lossy:  # Its error was asked for. What counts is what the optimizer adds.
            exact = self._runtime.run(self._written, noise.samples)
            own = Noise(self._written, noise.samples, exact, self._runtime)
        drifts = own.drifts(outputs)
        apart = errors(before, outputs)
        original, result = errors(noise.exact, before), errors(noise.exact, outputs)
        deployed = [
            DeployedDistance(
                name, apart[name], original[name], result[name], noise.known(name), bound
            )
            for name, _, bound, _ in drifts
        ]
        self._note(deployed=deployed)
        for drift in (drift for drift in drifts if holds and not drift.is_within):
            raise _Failed(f"with onnxruntime's optimizer on, {drift}; use another target")

    def _without_whole_run(self, model: str, failure: RunFailure) -> tuple[Status, str]:
        self._note(not_run_whole=str(failure))
        if self._validator.min_snr is not None:
            return "unverified", f"--min-snr needs a run of the whole model: {failure}"
        why = f"onnxruntime cannot run the {model} whole"
        if any(finding.differs for finding in self._findings):
            return "close", f"{why}; {wording.within(self._findings)}"
        return "exact", f"{why}; each piece is unchanged or has the same bits"


def _distance(name: str, before: Outputs, after: Outputs) -> OutputDistance:
    expected, actual = paired(before, after, name)
    if not (difference := compare(expected, actual)).share:
        return OutputDistance(name)
    error = difference.error if difference.fault else relative_error(expected, actual)
    return OutputDistance(name, difference.largest, error, difference.share)


def saved_evidence(mismatch: Mismatch, beside: Path | None) -> Path | None:
    """Write the evidence of a failure. The verdict stands even if that cannot be done."""
    if mismatch.save is None:
        return None
    prefix = f"{beside.name}.failure-" if beside else "qpasses-failure-"
    with contextlib.suppress(OSError, RunFailure):
        folder = Path(tempfile.mkdtemp(prefix=prefix, dir=beside and beside.parent))
        mismatch.save(folder)
        return folder
    return None
