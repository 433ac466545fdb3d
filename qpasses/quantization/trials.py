"""Measure the error of whole plans, on the runtime itself."""

from __future__ import annotations

import gc
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from qpasses.base import progress
from qpasses.base.arrays import Array, is_float
from qpasses.base.options import Options
from qpasses.base.threads import in_pairs
from qpasses.metrics.outputs import Budget, Distance, Distances
from qpasses.model.normalize import to_ir
from qpasses.model.shelved import Shelved
from qpasses.model.stored import StoredModel, read
from qpasses.quantization.margin import margin
from qpasses.quantization.problem import PLAN, Recipes
from qpasses.rewrite.manager import rewrite
from qpasses.rewrite.steps import Rule
from qpasses.rewrite.target import Target
from qpasses.runtime.client import Mode, Runtime
from qpasses.runtime.copies import program_of
from qpasses.runtime.messages import Sample
from qpasses.runtime.program import Program

_LARGE_WEIGHTS = 1 << 26
_LONGEST_ROW = 1 << 15
"""One that is longer is a signal, such as a waveform, and has many positions."""


def deployed_runs(
    program: Program, samples: Iterable[Sample], runtime: Runtime
) -> Iterator[dict[str, Any]]:
    """Yield the outputs as deployed, two samples at a time unless that takes too much memory."""
    # Such defaults as bfloat16 would make the verdict depend on this CPU.
    mode = Mode.REFERENCE if runtime.backend.has_lossy_defaults else Mode.DEPLOYED
    with runtime.load(program, mode) as session:
        yield from (map if program.weights > _LARGE_WEIGHTS else in_pairs)(session.run, samples)


@dataclass(frozen=True)
class Rewriter:
    """Makes quantized copies of the prepared model."""

    prepared: StoredModel
    rules: Sequence[Rule]
    options: Options
    runtime: Runtime

    def following(self, recipes: Recipes) -> StoredModel:
        gc.collect()  # It is off while a command runs, and an earlier trial's graph is a cycle.
        return self.rewritten(to_ir(self.prepared), recipes)

    def rewritten(self, model: ir.Model, recipes: Recipes) -> StoredModel:
        options = replace(self.options, for_rules={**self.options.for_rules, PLAN.name: recipes})
        target = Target("trial", "the lossy rules alone", [self.rules])
        rewrite(model, target, options, self.runtime)
        return read(model)


@dataclass(frozen=True)
class Score:
    distances: Distances
    spent: float
    """The share of the budget, with a margin for the samples not yet seen."""
    margin: float = 1.0


class References:
    """Samples, and what the original gives for them, which waits on disk."""

    def __init__(
        self,
        original: Program,
        samples: Sequence[Sample],
        budget: Budget,
        logits: Collection[str],
        runtime: Runtime,
        target: Runtime | None = None,
    ) -> None:
        """The original runs on `runtime`, and the candidates on `target` if that is another."""
        self._samples, self._budget, self._logits = samples, budget, logits
        self._runtime = target or runtime
        self._references: list[Shelved[dict[str, Any]]] = []
        self._rows: dict[str, list[Array]] = defaultdict(list)
        for outputs in deployed_runs(
            original, progress.counted(samples, "running the original"), runtime
        ):
            self._references.append(Shelved(outputs))
            for name, value in outputs.items():
                if is_float(value) and value.size == max(value.shape, default=1) <= _LONGEST_ROW:
                    self._rows[name].append(value.ravel())

    def score(self, model: StoredModel, outputs: Collection[str] = ()) -> Score:
        """Measure the model on these outputs, or on all."""
        total, sums = Distances(self._logits), list[dict[str, float]]()
        program, samples = program_of(model), progress.counted(self._samples, "trying a plan")
        program = program.giving(outputs) if outputs else program
        for number, results in enumerate(deployed_runs(program, samples, self._runtime)):
            reference = self._references[number].fetch()
            total.add({name: reference[name] for name in results}, results)
            sums.append({output.name: self._harm(output, number + 1) for output in total})
        worst = max(total.judged, key=lambda output: output.noise).name
        each = np.diff([0, *(so_far[worst] for so_far in sums)])
        rows = self._rows[worst]
        is_one_row = len(rows) == len(each) and len({row.size for row in rows}) == 1
        factor = margin(each, rows if is_one_row else ())
        return Score(total, self._budget.spent(total) * factor, factor)

    def _harm(self, output: Distance, samples: int) -> float:
        """Give what the samples so far add up to, in the terms of the budget."""
        if self._budget.min_snr is None:
            return (output.kl or 0) * samples
        return output.error + output.unequal
