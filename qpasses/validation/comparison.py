"""One candidate against the original: its pieces, then the whole, then the whole as deployed."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from qpasses.execution import copies, tensors
from qpasses.execution.executor import Executor, Values, try_whole
from qpasses.execution.program import Program
from qpasses.history import History
from qpasses.runtime.client import Runtime
from qpasses.runtime.extras import refusal
from qpasses.runtime.messages import Cause, RunFailure, Sample
from qpasses.validation import tolerances, wording
from qpasses.validation.background import in_background
from qpasses.validation.baseline import Baseline, Run
from qpasses.validation.checker import Checker
from qpasses.validation.difference import compare
from qpasses.validation.findings import Finding, Mismatch, Uncheckable, worst_of_each
from qpasses.validation.guessing import guessed_plan, plan_for_another_runtime
from qpasses.validation.interface import misdeclared_outputs
from qpasses.validation.lengths import lengths_to_try
from qpasses.validation.numbering import Numbering
from qpasses.validation.plan import Match, Plan, Planner, Sides
from qpasses.validation.recorded import RecordedPlanner
from qpasses.validation.structure import amplifies_rounding
from qpasses.validation.tables import every_row
from qpasses.validation.trace import Trace
from qpasses.validation.verdict import Status, Verdict
from qpasses.validation.whole import least_bound

_SAMPLES_AT_ONCE = 12
_HEAVY_BYTES = 400_000


@dataclass
class Comparison:
    baseline: Baseline
    run: Run
    """The original's."""
    written: Program
    """The candidate as it is stored."""
    history: History | None
    elsewhere: Runtime | None
    """The runtime that runs the candidate, if that is not onnxruntime."""
    is_inner: bool
    """Its distance as deployed is not one that the user will see."""
    _findings: list[Finding] = field(default_factory=list)
    _numbering: Numbering = field(default_factory=Numbering)
    _details: dict[str, Any] = field(default_factory=dict)

    def verdict(self, deployed: bool, beside: Path | None) -> Verdict:
        try:
            status, summary = self._conclude(deployed)
        except Uncheckable as problem:
            status, summary = "unverified", wording.uncheckable(problem)
            if (failure := self.run.failure) and failure.cause == Cause.INPUTS:
                summary = f"no generated input suits the original, so pass --inputs: {failure}"
        except Mismatch as mismatch:
            region = _save(mismatch, beside)
            self._findings.append(mismatch.finding)
            entry = wording.layer_entry(mismatch.finding)
            self._details["failure"] = entry | {"region": region and str(region)}
            status, summary = "failed", wording.mismatch(mismatch.finding, region)
        if status == "failed" and self.history is None:
            summary += wording.coarser(self.baseline.written, self.written)
        self._details["samples"] = [wording.sample_entry(sample) for sample in self._samples]
        self._details["layers"] = [
            wording.layer_entry(finding) for finding in worst_of_each(self._findings)
        ]
        return Verdict(status, summary, self._details)

    @property
    def _samples(self) -> list[Sample]:
        return [*self.run.samples, *self.run.edges]

    def _conclude(self, holds_deployed: bool) -> tuple[Status, str]:
        runtime = self.baseline.runtime
        if self.run.failure and self.run.failure.cause == Cause.LIMIT:
            return "unverified", f"in the original {self.run.failure}; pass --inputs or --no-verify"
        if self.elsewhere:
            return self._conclude_elsewhere(self.elsewhere)
        candidate = copies.exact_copy(self.written, runtime, self.baseline.written)
        if self.baseline.is_large and self.run.noise:
            self.run.noise.wait()
        whole = in_background(partial(self._run_whole, candidate))
        if self.baseline.is_large:
            whole.result()
            runtime.release_memory()
        light, heavy = _by_weight(self._samples)
        try:
            self._check_pieces(candidate, light, is_first=True)
        finally:
            actual, as_deployed = whole.result()
            self._describe_outputs(actual)
        # Every piece has now been run. A heavy sample has more to show only if its outputs differ.
        self._check_pieces(
            candidate, [at for at in heavy if self._differs(actual, at)], is_first=False
        )
        expected = self.run.outputs
        if isinstance(expected, RunFailure):
            return self._without_whole_run("original", expected)
        if isinstance(actual, RunFailure):
            if actual.cause == Cause.LIMIT:
                return "failed", f"the original runs, but in the candidate {actual}"
            if self.history is None and actual.cause == Cause.UNSUPPORTED:
                return self._without_whole_run(
                    "candidate", actual
                )  # It may be for another runtime.
            return "failed", wording.broken(actual, self._findings)
        self.baseline.handover.keep(candidate, self.run.samples, actual)
        faults = (
            *misdeclared_outputs(self.run.program, candidate, expected),
            *self._accumulated(expected, actual),
        )
        if faults:
            return "failed", f"the models differ: {faults[0]}"
        if as_deployed is not None and (fault := self._deploy(as_deployed)) and holds_deployed:
            return "failed", fault
        return self._agreement()

    def _conclude_elsewhere(self, runtime: Runtime) -> tuple[Status, str]:
        """onnxruntime takes sizes that others refuse, such as an image smaller than a window."""
        first = None
        for run in self.baseline.ever_larger(self.run):
            self.run = run
            actual = try_whole(self.written, self.run.samples, runtime)
            first = first or actual
            if not isinstance(actual, RunFailure) or actual.cause == Cause.INVALID:
                break
        if isinstance(actual, RunFailure):
            return "failed", refusal(
                runtime.name, first if isinstance(first, RunFailure) else actual
            )
        self._describe_outputs(actual)
        self._check(self.run.program, self.written, plan_for_another_runtime, self.run.samples)
        if isinstance(self.run.outputs, RunFailure):
            return self._without_whole_run("original", self.run.outputs)
        bounds = (
            one.difference.bound for one in self._findings if one.difference.unit == "relative"
        )
        floor = min(max(tolerances.WHOLE, *bounds, 0), tolerances.HALF_ULPS * 2.0**-10)
        noise = self.baseline.noise(self.run)
        for drift in (drift for drift in noise.drifts(actual, floor) if not drift.is_within):
            return (
                "failed",
                f"{runtime.name} computes each piece correctly but not the whole: {drift}",
            )
        return self._agreement()

    def _run_whole(
        self, candidate: Program
    ) -> tuple[Values | RunFailure, Values | RunFailure | None]:
        """Run the candidate with the optimizer off, and then as it will be deployed."""
        runtime, noise = self.baseline.runtime, self.run.noise
        actual = try_whole(candidate, self.run.samples, runtime)
        if noise is None or isinstance(actual, RunFailure):
            return actual, None
        return actual, try_whole(self.written, noise.samples, runtime, optimize=True)

    def _check_pieces(self, candidate: Program, chosen: Sequence[int], is_first: bool) -> None:
        samples = [self._samples[at] for at in chosen]
        for original, result, planner, is_lossy in self._phases(candidate) if samples else ():
            for start in range(0, len(samples), _SAMPLES_AT_ONCE):
                goes_further = is_first and not start and not is_lossy
                some = samples[start : start + _SAMPLES_AT_ONCE]
                plan = self._check(original, result, planner, some, goes_further)
                if goes_further and not self.run.failure:
                    self._check_lengths(plan, planner)
                    _check_tables(plan, planner)

    def _differs(self, actual: Values | RunFailure, sample: int) -> bool:
        expected = self.run.outputs
        if isinstance(expected, RunFailure) or isinstance(actual, RunFailure):
            return True
        if sample >= len(self.run.samples):
            return True
        return any(
            compare([expected[name][sample]], [actual[name][sample]]).share for name in expected
        )

    def _phases(self, candidate: Program) -> Iterator[tuple[Program, Program, Planner, bool]]:
        """Lossy rules are checked apart from the rest, between snapshots of the model."""
        if self.history is None:
            yield self.run.program, candidate, guessed_plan, False
            return
        before, phases = self.run.program, self.history.phases
        for phase, following in zip(phases, [*phases[1:], None], strict=True):
            after = (
                self.baseline.exact(following.before)
                if following and following.before
                else candidate
            )
            yield before, after, RecordedPlanner(self.history, phase), phase.is_lossy
            before = after

    def _check(
        self,
        original: Program,
        candidate: Program,
        planner: Planner,
        samples: Sequence[Sample],
        goes_live: bool = False,
    ) -> Plan:
        fed = {name for sample in samples for name in sample}
        original, candidate = (
            one.freezing(one.defaults.keys() - fed) for one in (original, candidate)
        )
        trace, runtime = (
            self._trace(original, samples, fed),
            self.elsewhere or self.baseline.runtime,
        )
        executor = Executor(candidate, runtime, len(samples), is_foreign=bool(self.elsewhere))
        inputs, outputs = (
            {name: Match(name) for name in fed},
            {name: name for name in candidate.outputs},
        )
        plan = planner(Sides(trace, executor, inputs, outputs, self._numbering))
        Checker(plan, planner, self._findings, goes_live).run()
        return plan

    def _trace(self, original: Program, samples: Sequence[Sample], fed: set[str]) -> Trace:
        defaults = {
            name: tensors.load(one, original.folder) for name, one in original.defaults.items()
        }
        feeds = {name: [{**defaults, **sample}[name] for sample in samples] for name in sorted(fed)}
        return Trace(Executor(original, self.baseline.runtime, len(samples)), feeds)

    def _check_lengths(self, plan: Plan, planner: Planner) -> None:
        """A difference counts only at a length at which the original runs to its end."""
        original, generator = plan.sides.original, self.baseline.generator
        for length, pieces in lengths_to_try(plan).items():
            for sample in generator.long(self.run.samples[0], length):
                trace = self._trace(original, [sample], set(plan.sides.inputs))
                try:
                    Checker(plan, planner, [], goes_live=False).run(pieces, trace)
                except (Uncheckable, RunFailure):
                    continue
                except Mismatch:
                    if not isinstance(
                        try_whole(original, [sample], self.baseline.runtime), RunFailure
                    ):
                        raise

    def _describe_outputs(self, actual: Values | RunFailure) -> None:
        expected = self.run.outputs
        if not isinstance(expected, RunFailure) and not isinstance(actual, RunFailure):
            entries = (
                wording.output_entry(name, expected[name], actual[name]) for name in expected
            )
            self._details["outputs"] = list(entries)
            self._details["notes"] = wording.constant_outputs(self.run.samples, expected)

    def _accumulated(self, expected: Values, actual: Values) -> Iterator[str]:
        """Find an output that is further off than pieces within their bounds may leave it."""
        original = self.run.program
        if not any(entry["differing"] for entry in self._details["outputs"]):
            return
        if self.history and any(phase.is_lossy for phase in self.history.phases):
            return
        if not any(finding.differs for finding in self._findings) and not original.rounds_by_run:
            for name, wanted in expected.items():
                if not (difference := compare(wanted, actual[name], tolerances.FLOAT32)).within:
                    yield f"output {name!r} {difference}"
        elif not amplifies_rounding(original):
            floor = least_bound(original)
            if any((entry["relative_error"] or 0) > floor for entry in self._details["outputs"]):
                drifts = self.baseline.noise(self.run).drifts(actual, floor)
                yield from (str(drift) for drift in drifts if not drift.is_within)

    def _deploy(self, outputs: Values | RunFailure) -> str | None:
        """Report the outputs as users will see them, and say what is wrong with them."""
        noise = self.run.noise
        assert noise is not None
        if isinstance(outputs, RunFailure):
            ran_before = not isinstance(noise.deployed, RunFailure)
            fault = f"with its optimizer on, onnxruntime cannot run the result: {outputs}"
            return fault if ran_before else None
        is_lossy = self.history is not None and any(one.is_lossy for one in self.history.phases)
        if is_lossy:  # Its error was asked for. What counts is what the optimizer adds to that.
            noise = self.baseline.noise_of(self.written, noise.samples)
        drifts = noise.drifts(outputs)
        if not self.is_inner:
            entries = wording.deployed_entries(self.run.noise or noise, outputs, drifts)
            self._details["deployed"] = entries
            self._details["notes"][:0] = wording.deployed_notes(entries, is_lossy)
        for drift in (drift for drift in drifts if not drift.is_within):
            return f"with onnxruntime's optimizer on, {drift}; use another target"
        return None

    def _without_whole_run(self, model: str, failure: RunFailure) -> tuple[Status, str]:
        self._details["not_run_whole"] = str(failure)
        why = f"onnxruntime cannot run the {model} whole"
        if any(finding.differs for finding in self._findings):
            return "close", f"{why}; {wording.within(worst_of_each(self._findings))}"
        return "exact", f"{why}; each piece is unchanged or has the same bits"

    def _agreement(self) -> tuple[Status, str]:
        on_samples = f"on {wording.counted(len(self.run.samples), 'sample')}"
        is_lossy = any(finding.loss is not None for finding in self._findings)
        if is_lossy or any(entry["differing"] for entry in self._details["outputs"]):
            return "close", f"{wording.within(worst_of_each(self._findings))}, {on_samples}"
        pieces = f", and {wording.within(worst_of_each(self._findings))}" if self._findings else ""
        return (
            "exact",
            f"with the optimizer off every output has the same bits {on_samples}{pieces}",
        )


def _check_tables(plan: Plan, planner: Planner) -> None:
    for piece, trace in every_row(plan):
        with contextlib.suppress(Uncheckable):  # The original's side may take only its own shape.
            Checker(plan, planner, [], goes_live=False).run([piece], trace)


def _by_weight(samples: Sequence[Sample]) -> tuple[list[int], list[int]]:
    """Part the samples into the small ones, or else the smallest, and the rest."""
    sizes = [tensors.total_size(sample) for sample in samples]
    light = [at for at, size in enumerate(sizes) if size < _HEAVY_BYTES] or [
        sizes.index(min(sizes))
    ]
    return light, [at for at in range(len(samples)) if at not in light]


def _save(mismatch: Mismatch, beside: Path | None) -> Path | None:
    """The verdict stands even if its evidence cannot be written."""
    if mismatch.save is None:
        return None
    prefix = f"{beside.name}.failure-" if beside else "qpasses-failure-"
    with contextlib.suppress(OSError, RunFailure):
        folder = Path(tempfile.mkdtemp(prefix=prefix, dir=beside and beside.parent))
        mismatch.save(folder)
        return folder
    return None
