"""One candidate's trial: run it whole, and where that settles nothing, piece by piece."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import onnx

from qpasses import progress
from qpasses.execution import tensors
from qpasses.execution.executor import THREAD_DEPENDENT, Values, run_whole, try_whole
from qpasses.execution.program import Program
from qpasses.history import History
from qpasses.runtime.client import Runtime
from qpasses.runtime.extras import refusal
from qpasses.runtime.messages import Cause, RunFailure, Sample
from qpasses.samples.generator import Generator
from qpasses.validation import bounds, wording
from qpasses.validation.baseline import Run
from qpasses.validation.drift import Yardstick, excess
from qpasses.validation.interface import misdeclared_outputs
from qpasses.validation.pieces.findings import Layer, Mismatch, Uncheckable, any_differs
from qpasses.validation.pieces.piecewise import compare_in_pieces
from qpasses.validation.tables import aimed_samples
from qpasses.validation.verdict import Status, Verdict


@dataclass
class Trial:
    run: Run
    """The original's."""
    candidate: Program
    history: History | None
    generator: Generator
    runtime: Runtime
    candidate_runtime: Runtime | None
    beside: Path | None
    _layers: list[Layer] = field(default_factory=list)
    _details: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def outputs(self) -> Values | RunFailure:
        """The candidate's, on the original's samples."""
        return try_whole(self.candidate, self.run.samples, self.candidate_runtime or self.runtime)

    def verdict(self) -> Verdict:
        self._details["samples"] = [wording.sample_entry(one) for one in self.run.samples]
        try:
            status, summary = self._conclude()
        except Uncheckable as problem:
            status, summary = "unverified", wording.uncheckable(problem)
            if (failure := self.run.failure) and failure.cause == Cause.INPUTS:
                summary = f"no generated input suits the original, so pass --inputs: {failure}"
        except Mismatch as mismatch:
            region = self._save(mismatch)
            self._layers.append(mismatch.layer)
            entry = wording.layer_entry(mismatch.layer)
            self._details["failure"] = entry | {"region": region and str(region)}
            status, summary = "failed", wording.mismatch(mismatch.layer, region)
        self._details["layers"] = [wording.layer_entry(layer) for layer in self._layers]
        return Verdict(status, summary, self._details)

    def _conclude(self) -> tuple[Status, str]:
        expected = self.run.outputs
        if isinstance(expected, RunFailure) and expected.cause == Cause.LIMIT:
            return "unverified", f"in the original {expected}; pass --inputs or --no-verify"
        actual = self.outputs
        if isinstance(actual, RunFailure) and self.candidate_runtime:
            return "failed", refusal(self.candidate_runtime.name, actual)
        if isinstance(expected, RunFailure):
            return self._without_whole_run("original", expected)
        if not isinstance(actual, RunFailure):
            return self._from_outputs(expected, actual)
        if actual.cause == Cause.LIMIT:
            return "failed", f"the original runs, but in the candidate {actual}"
        conclusion = self._without_whole_run("candidate", actual)
        if self.history is None and actual.cause == Cause.UNSUPPORTED:
            return conclusion  # Another tool may well be aiming at another runtime.
        return "failed", wording.broken(actual, self._layers)

    def _without_whole_run(self, model: str, failure: RunFailure) -> tuple[Status, str]:
        self._in_pieces(self.run.samples)
        self._details["not_run_whole"] = str(failure)
        why = f"onnxruntime cannot run the {model} whole"
        if self._some_piece_differs():
            return "close", f"{why}; {wording.within(self._layers)}"
        return "exact", f"{why}; each piece is unchanged or has the same bits"

    def _from_outputs(self, expected: Values, actual: Values) -> tuple[Status, str]:
        samples = self.run.samples
        self._details["outputs"] = [
            wording.output_entry(name, expected[name], actual[name]) for name in expected
        ]
        if fault := next(misdeclared_outputs(self.run.program, self.candidate, expected), None):
            return "failed", f"the models differ: {fault}"
        aimed = self._aimed_and_differing()
        differing = [samples[at] for at in _telling(expected, actual)] + aimed
        on_samples = f"on {wording.counted(len(samples), 'sample')}"
        if self.run.shows_nothing or self._may_have_unreached_changes():
            self._in_pieces(samples + aimed)
        elif differing:
            self._in_pieces(differing)
        if self._some_piece_differs():
            return "close", f"{wording.within(self._layers)}, {on_samples}"
        if not differing:
            return "exact", f"every output has the same bits {on_samples}"
        if not self.candidate_runtime and (fault := self._unexplained(expected, actual)):
            return "failed", f"the models differ: {fault}"
        return "close", f"each changed piece has the same bits {on_samples}"

    def _may_have_unreached_changes(self) -> bool:
        """A branch may not have been taken, nor a loop entered."""
        owners = [node for node in self.candidate.nodes if node.bodies]
        if self.history is None:
            return bool(owners)
        return any(name in self.history.touched for node in owners for name in node.all_writes())

    def _in_pieces(self, samples: Sequence[Sample]) -> None:
        progress.doing("validating piece by piece")
        runtimes = self.runtime, self.candidate_runtime
        programs = self.run.program, self.candidate
        compare_in_pieces(*programs, samples, self.history, *runtimes, self._layers)

    def _some_piece_differs(self) -> bool:
        is_lossy = self.history is not None and bool(self.history.statements)
        return is_lossy or any_differs(self._layers)

    def _aimed_and_differing(self) -> list[Sample]:
        """Further samples, aimed at table rows that have changed, on which the outputs differ."""
        original, base, found = self.run.program, self.run.samples[0], []
        for sample in aimed_samples(original, self.candidate, self.history, self.generator, base):
            with contextlib.suppress(RunFailure):
                expected = run_whole(original, [sample], self.runtime)
                actual = run_whole(self.candidate, [sample], self.candidate_runtime or self.runtime)
                found += [sample] * len(_telling(expected, actual))
        return found

    def _unexplained(self, expected: Values, actual: Values) -> str | None:
        """No piece differs, yet outputs do.

        Half precision explains some of that: onnxruntime rounds to it only where a piece ends. So
        does a kernel whose result changes with the threads of a whole run.
        """
        original = self.run.program
        if original.halves or THREAD_DEPENDENT in original.operators:
            run = partial(try_whole, samples=self.run.samples, runtime=self.runtime)
            dtypes = map(onnx.helper.tensor_dtype_to_np_dtype, original.halves)
            rounding = dict.fromkeys(expected, max(map(tensors.epsilon, dtypes), default=0.0))
            drift = excess(Yardstick(original, expected, run).measure(actual, [rounding]))
            return wording.drifted(drift) if drift else None
        for name, wanted in expected.items():
            difference = bounds.compare(wanted, actual[name], bounds.rounding_bound(wanted))
            if not difference.within:
                return f"output {name!r} {difference}"
        return None

    def _save(self, mismatch: Mismatch) -> Path | None:
        """The verdict stands even if its evidence cannot be written."""
        if mismatch.save is None:
            return None
        prefix = f"{self.beside.name}.failure-" if self.beside else "qpasses-failure-"
        with contextlib.suppress(OSError, RunFailure):
            folder = Path(tempfile.mkdtemp(prefix=prefix, dir=self.beside and self.beside.parent))
            mismatch.save(folder)
            return folder
        return None


def _telling(expected: Values, actual: Values) -> list[int]:
    """The samples whose outputs differ by more than rounding, else the smallest that differs."""
    differing: dict[int, int] = {}
    beyond: set[int] = set()
    for name, values in expected.items():
        for at, pair in enumerate(zip(values, actual[name], strict=True)):
            difference = bounds.compare(pair[:1], pair[1:], bounds.rounding_bound(pair[:1]))
            if difference.share:
                differing[at] = differing.get(at, 0) + tensors.size_of(pair[0])
            if not difference.within:
                beyond.add(at)
    return sorted(beyond) or sorted(differing, key=differing.__getitem__)[:1]
