"""Check all the pieces of two graphs: on the samples, and at each piece's own boundaries."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from qpasses.base.arrays import total_size
from qpasses.runtime import tensors
from qpasses.runtime.client import Runtime
from qpasses.runtime.executor import Executor
from qpasses.runtime.messages import RunFailure, Sample
from qpasses.runtime.program import Program
from qpasses.samples.generator import Generator
from qpasses.samples.stream import HEAVY_BYTES, Baseline, Run, is_telling
from qpasses.validation.alignment.match import Match
from qpasses.validation.alignment.numbering import Numbering
from qpasses.validation.alignment.pairs import Aligner, Alignment, Sides
from qpasses.validation.alignment.trace import Trace
from qpasses.validation.pieces import sizes
from qpasses.validation.pieces.checker import Checker
from qpasses.validation.pieces.findings import Finding, Mismatch, Uncheckable
from qpasses.validation.pieces.tables import every_row

_SAMPLES_AT_ONCE = 24
"""The trace holds its values for all of these."""


@dataclass(frozen=True)
class Pair:
    original: Program
    candidate: Program
    align: Aligner
    runtime: Runtime
    """Runs the original."""
    backend: Runtime
    """Runs the candidate."""
    numbering: Numbering
    seeks_boundaries: bool = True
    """Not so after lossy rules, whose ranges were fitted to real samples."""

    def is_same_expression(self) -> bool:
        """Tell whether each output is computed by the same operations from the same constants."""
        inputs = {name: self.numbering.of(name) for name in self.original.inputs}
        theirs, ours = (
            self.numbering.everything(p, inputs) for p in (self.original, self.candidate)
        )
        return all(theirs[name] == ours[name] for name in self.original.outputs)

    def check(self, baseline: Baseline, generator: Generator, findings: list[Finding]) -> None:
        """Add the pieces that agree to the findings. Raises Mismatch or Uncheckable."""
        samples = [*baseline.samples, *baseline.edges]
        light = [sample for sample in samples if total_size(sample) < HEAVY_BYTES]
        heavy = [[sample] for sample in samples if total_size(sample) >= HEAVY_BYTES]
        starts = range(0, len(light), _SAMPLES_AT_ONCE)
        first, *rest = [light[start : start + _SAMPLES_AT_ONCE] for start in starts] + heavy
        try:
            checker = self.check_on(first, findings, fuzzes=self.seeks_boundaries)
        except Mismatch as mismatch:
            full = [sample for sample in first if not _is_empty(sample)]
            if not mismatch.finding.difference.fault or len(full) in (0, len(first)):
                raise
            # A match that is right for any rows may have another shape where there are none.
            findings.clear()
            checker = self.check_on(full, findings, fuzzes=self.seeks_boundaries)
            rest += ([sample] for sample in first if _is_empty(sample))
        for some in rest:
            self.check_on(some, findings)
        if not self.seeks_boundaries or not baseline.work:
            return
        alignment, kinds = checker.alignment, checker.kinds
        for group in sizes.boundary_groups(kinds, alignment, baseline, generator):
            self._check_untried(alignment, group)
        for piece, trace in every_row(alignment):
            with contextlib.suppress(Uncheckable):  # The original may take only its own shape.
                Checker(alignment, self.align, []).run([piece], trace)

    def check_on(
        self, samples: Sequence[Sample], findings: list[Finding], fuzzes: bool = False
    ) -> Checker:
        """Align the graphs on these samples, and run every piece on them."""
        fed = {name for sample in samples for name in sample}
        original, candidate = (
            program.freezing(program.defaults.keys() - fed)
            for program in (self.original, self.candidate)
        )
        sides = Sides(
            self._trace(original, samples, fed),
            Executor(candidate, self.backend, len(samples)),
            {name: Match(name) for name in fed},
            {name: name for name in candidate.outputs},
            self.numbering,
        )
        checker = Checker(self.align(sides), self.align, findings, fuzzes)
        checker.run()
        return checker

    def _check_untried(self, alignment: Alignment, group: Sequence[sizes.Boundary]) -> None:
        """Run pieces on samples. A difference counts only if the original runs one to its end."""
        sides, samples = alignment.sides, [boundary.sample for boundary in group]
        pieces = dict.fromkeys(piece for boundary in group for piece in boundary.pieces)
        trace = self._trace(sides.original, samples, sides.inputs, is_strict=True)
        try:
            Checker(alignment, self.align, []).run([*pieces], trace)
        except (Mismatch, Uncheckable, RunFailure) as problem:
            if group[1:]:  # The sample that may be at fault goes alone.
                at = problem.sample if isinstance(problem, RunFailure) else 0
                self._check_untried(alignment, [group[at]])
                self._check_untried(alignment, [*group[:at], *group[at + 1 :]])
            elif isinstance(problem, Mismatch):
                with contextlib.suppress(RunFailure):
                    if not is_telling(Run(samples[0], *self.runtime.run(self.original, samples))):
                        return
                    if not problem.finding.difference.fault:
                        raise
                    # A match guessed for a batch of one may have another shape in any other.
                    self.check_on(samples, [])

    def _trace(
        self,
        original: Program,
        samples: Sequence[Sample],
        fed: Collection[str],
        is_strict: bool = False,
    ) -> Trace:
        defaults = {n: tensors.load(t, original.folder) for n, t in original.defaults.items()}
        feeds = {name: [{**defaults, **sample}[name] for sample in samples] for name in sorted(fed)}
        return Trace(Executor(original, self.runtime, len(samples)), feeds, is_strict)


def _is_empty(sample: Sample) -> bool:
    return any(getattr(value, "size", 1) == 0 for value in sample.values())
