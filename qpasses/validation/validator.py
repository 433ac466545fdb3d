"""Run both models whole; where that settles nothing, compare them piece by piece."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qpasses.errors import UnverifiedError
from qpasses.history import History
from qpasses.model.stored import StoredModel
from qpasses.options import Options
from qpasses.runtime.client import Runtime
from qpasses.runtime.messages import Cause, RunFailure, Sample
from qpasses.validation import bounds, copies, tensors, wording
from qpasses.validation.background import in_background
from qpasses.validation.baseline import Baseline, Run
from qpasses.validation.deployed import Deployment, run_deployed
from qpasses.validation.execution import Values, run_whole
from qpasses.validation.interface import interface_faults
from qpasses.validation.pieces.findings import Layer, Mismatch, Uncheckable
from qpasses.validation.pieces.piecewise import compare_in_pieces
from qpasses.validation.program import Program
from qpasses.validation.tables import aimed_samples
from qpasses.validation.verdict import Status, Verdict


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
        self.options, self.runtime, self.beside = options, runtime, beside
        self.candidate_runtime = candidate_runtime
        self.baseline = Baseline(original, options, runtime)
        self.exact = in_background(self.baseline.run)
        self.deployed = in_background(self._deploy_original) if deployed else None

    def judge(self, candidate: StoredModel, history: History | None) -> Verdict:
        """`history` is that of the rewrite which made the candidate; None if another tool did."""
        program = copies.program_of(candidate)
        if fault := next(interface_faults(self.baseline.written, program), None):
            return Verdict("failed", f"the models differ: {fault}")
        copies.pin_seeds(program, self.baseline.seeds)
        try:
            return _Trial(self, program, history, *self.exact.result()).verdict()
        except UnverifiedError as error:
            return Verdict("unverified", str(error))
        except RunFailure as failure:
            return Verdict("unverified", f"the models cannot be run: {failure}")

    def _deploy_original(self) -> Values | RunFailure:
        return run_deployed(self.baseline.written, self.exact.result()[1].samples, self.runtime)


@dataclass
class _Trial:
    validator: Validator
    written: Program
    history: History | None
    original: Program
    run: Run
    details: dict[str, Any] = field(default_factory=dict)

    def verdict(self) -> Verdict:
        validator, expected = self.validator, self.run.outputs
        if isinstance(expected, RunFailure) and expected.cause == Cause.TIMEOUT:
            return self._conclude("unverified", f"the original cannot be run: {expected}")
        self.runtime = validator.candidate_runtime or validator.runtime
        self.candidate = self.written
        if validator.candidate_runtime is None:
            self.candidate = copies.unsaturated(self.written, self.runtime)
        self.samples = list(self.run.samples)
        self.details["samples"] = [wording.sample_entry(sample) for sample in self.samples]
        actual = self._run_candidate(self.samples)
        deployed = self._deploy_candidate() if validator.deployed else None
        verdict = self._compare(expected, actual)
        if not verdict.error() and (noisy := self._too_noisy()):
            return self._conclude("failed", noisy)
        if deployed and not verdict.error() and isinstance(expected, dict):
            assert isinstance(actual, dict)
            return self._check_deployed(expected, actual, deployed.result()) or verdict
        return verdict

    def _too_noisy(self) -> str | None:
        if (least := self.validator.options.min_snr) is None:
            return None
        for entry in self.details.get("outputs", ()):
            error = entry["relative_error"]
            if error is None or error > 10 ** (-least / 20):
                return wording.noisy(entry["name"], error, least)
        return None

    def _conclude(self, status: Status, summary: str) -> Verdict:
        return Verdict(status, summary, self.details)

    def _run_candidate(self, samples: Sequence[Sample]) -> Values | RunFailure:
        try:
            return run_whole(self.candidate, samples, self.runtime)
        except RunFailure as failure:
            return failure

    def _deploy_candidate(self) -> Future[Values | RunFailure]:
        return in_background(lambda: run_deployed(self.written, self.run.samples, self.runtime))

    def _compare(self, expected: Values | RunFailure, actual: Values | RunFailure) -> Verdict:
        if isinstance(actual, RunFailure) and self.validator.candidate_runtime:
            return self._conclude(
                "failed", f"{self.runtime.name} cannot run the candidate: {actual}"
            )
        if isinstance(actual, RunFailure) and actual.cause == Cause.TIMEOUT:
            return self._conclude("failed", f"the original ends, but in the candidate {actual}")
        if isinstance(expected, RunFailure) or isinstance(actual, RunFailure):
            return self._compare_unrun(expected, actual)
        self.details["outputs"] = [
            wording.output_entry(
                name, bounds.compare(one, actual[name], bounds.Bound()), one, actual[name]
            )
            for name, one in expected.items()
        ]
        differing = _differing(self.samples, expected, actual) + self._aimed_and_differing()
        count = wording.counted(len(self.samples), "sample")
        unreached = self.run.shows_nothing or len(self.candidate.nested) > 1
        if not differing and not unreached:
            return self._conclude("exact", f"every output has the same bits on {count}")
        layers = self._in_pieces(self.samples if unreached else differing)
        if isinstance(layers, Verdict):
            return layers
        if any(layer.difference.share or layer.loss for layer in layers):
            return self._conclude("close", f"{_within(layers)}, on {count}")
        if not differing:
            return self._conclude(
                "exact", f"every output and every piece has the same bits on {count}"
            )
        return self._judge_outputs_alone(expected, actual, count)

    def _aimed_and_differing(self) -> list[Sample]:
        """Further samples, aimed at table rows that have changed, on which the outputs differ."""
        generator, found = self.validator.baseline.generator, []
        for sample in aimed_samples(
            self.original, self.candidate, self.history, generator, self.samples[0]
        ):
            with contextlib.suppress(RunFailure):
                expected = run_whole(self.original, [sample], self.validator.runtime)
                found += _differing(
                    [sample], expected, run_whole(self.candidate, [sample], self.runtime)
                )
                self.samples.append(sample)
        return found

    def _compare_unrun(self, expected: Values | RunFailure, actual: Values | RunFailure) -> Verdict:
        layers = self._in_pieces(self.samples)
        if isinstance(layers, Verdict):
            return layers
        failure = expected if isinstance(expected, RunFailure) else actual
        assert isinstance(failure, RunFailure)
        if failure is actual and (self.history or failure.cause != Cause.UNSUPPORTED):
            rules = dict.fromkeys(rule for layer in layers for rule in layer.rules)
            advice = f"; try --disable {','.join(rules)}" if rules else ""
            return self._conclude(
                "failed", f"onnxruntime runs the original but not the candidate: {failure}{advice}"
            )
        why = f"onnxruntime cannot run the {'candidate' if failure is actual else 'original'} whole"
        if any(layer.difference.share or layer.loss for layer in layers):
            return self._conclude("close", f"{why}; {_within(layers)}")
        return self._conclude("exact", f"{why}; each piece is unchanged or has the same bits")

    def _judge_outputs_alone(self, expected: Values, actual: Values, count: str) -> Verdict:
        """No piece differs, yet the outputs do, as with half precision or a loop's late trips."""
        constants = self.original.constants.values()
        halves = any(one.data_type in tensors.WIDE_FLOATS[1:] for one in constants)
        for name, wanted in expected.items():
            bound = bounds.Bound(
                bounds.rounding_of(one.dtype for one in wanted if tensors.is_float(one))
            )
            difference = bounds.compare(wanted, actual[name], bound)
            if not difference.within and not halves:
                return self._conclude("failed", f"the models differ: output {name!r} {difference}")
        return self._conclude("close", f"every changed piece has the same bits on {count}")

    def _in_pieces(self, samples: Sequence[Sample]) -> list[Layer] | Verdict:
        layers: list[Layer] = []
        runtimes = self.validator.runtime, self.validator.candidate_runtime
        try:
            compare_in_pieces(
                self.original, self.candidate, samples, self.history, *runtimes, layers
            )
        except Uncheckable as problem:
            return self._conclude("unverified", wording.uncheckable(problem))
        except Mismatch as mismatch:
            region = self._save(mismatch)
            layers.append(mismatch.layer)
            failure = wording.layer_entry(mismatch.layer) | {"region": region and str(region)}
            self.details["failure"] = failure
            return self._conclude("failed", wording.mismatch(mismatch.layer, region))
        finally:
            self.details["layers"] = [wording.layer_entry(layer) for layer in layers]
        return layers

    def _save(self, mismatch: Mismatch) -> Path | None:
        """The verdict stands even if its evidence cannot be written."""
        if mismatch.save is None:
            return None
        beside = self.validator.beside
        prefix = f"{beside.name}.failure-" if beside else "qpasses-failure-"
        with contextlib.suppress(OSError, RunFailure):
            folder = Path(tempfile.mkdtemp(prefix=prefix, dir=beside and beside.parent))
            mismatch.save(folder)
            return folder
        return None

    def _check_deployed(
        self, exact: Values, validated: Values, after: Values | RunFailure
    ) -> Verdict | None:
        assert self.validator.deployed is not None
        before = self.validator.deployed.result()
        if isinstance(after, RunFailure):
            if isinstance(before, RunFailure):
                return None
            return self._conclude(
                "failed", f"with its optimizer on, onnxruntime cannot run the result: {after}"
            )
        deployment = Deployment(
            self.validator.baseline.written, self.run.samples, exact, self.runtime
        )
        errors = deployment.measure(
            None if isinstance(before, RunFailure) else before, after, validated
        )
        self.details["deployed"] = [wording.deployed_entry(one) for one in errors]
        worst = next((one for one in errors if one.result > one.bound), None)
        return self._conclude("failed", wording.degraded(worst)) if worst else None


def _differing(samples: Sequence[Sample], expected: Values, actual: Values) -> list[Sample]:
    return [
        sample
        for at, sample in enumerate(samples[: len(next(iter(expected.values())))])
        if not all(
            bounds.compare([one[at]], [actual[name][at]], bounds.Bound()).within
            for name, one in expected.items()
        )
    ]


def _within(layers: Sequence[Layer]) -> str:
    text = f"each of {wording.counted(len(layers), 'changed piece')} is within its bound"
    lossy = sum(layer.loss is not None for layer in layers)
    return text + (f" ({lossy} lossy, and held to the rule's own definition)" if lossy else "")
