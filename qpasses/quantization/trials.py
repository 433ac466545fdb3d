"""Measure the error of whole plans, on the runtime itself."""

from __future__ import annotations

import gc
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from qpasses.base import progress
from qpasses.base.arrays import Array, is_float
from qpasses.base.options import Options
from qpasses.base.threads import in_pairs
from qpasses.graph.operators import RANDOM
from qpasses.metrics.measure import Measure
from qpasses.metrics.outputs import Budget, Charge, Distances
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
from qpasses.runtime.draws import with_fixed_draws
from qpasses.runtime.messages import Sample
from qpasses.runtime.program import Program

_LARGE_WEIGHTS = 1 << 26
_LONGEST_ROW = 1 << 15
"""One that is longer is a signal, such as a waveform, and has many positions."""


def deployed_runs(
    program: Program, samples: Iterable[Sample], runtime: Runtime, original: Program | None = None
) -> Iterator[dict[str, Any]]:
    """Yield the outputs as deployed, with the random draws of `original`.

    Two samples run at a time, unless that takes too much memory or their order matters.
    """
    # Such defaults as bfloat16 would make the verdict depend on this CPU.
    mode = Mode.REFERENCE if runtime.backend.has_lossy_defaults else Mode.DEPLOYED
    with runtime.load(program := with_fixed_draws(program, original), mode) as session:
        in_turn = program.weights > _LARGE_WEIGHTS or not program.operators.isdisjoint(RANDOM)
        yield from (map if in_turn else in_pairs)(session.run, samples)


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
        measure: Measure,
        runtime: Runtime,
        target: Runtime | None = None,
    ) -> None:
        """The original runs on `runtime`, and the candidates on `target` if that is another."""
        self._original, self._samples, self._budget = original, samples, budget
        self._measure, self._runtime = measure, target or runtime
        self._references: list[Shelved[dict[str, Any]]] = []
        self._rows: dict[str, list[Array]] = defaultdict(list)
        self.detects: bool | None = None
        """Whether a dense detector finds anything in these samples. None for any other model."""
        inner = filter(original.has, measure.deciders.values())
        program = original.giving(dict.fromkeys([*original.outputs, *inner]))
        counted = progress.counted(samples, "running the original")
        for outputs in deployed_runs(program, counted, runtime, original):
            self._references.append(Shelved(outputs))
            self.detects = self.detects or measure.detects(outputs)
            for name, value in outputs.items():
                if is_float(value) and value.size == max(value.shape, default=1) <= _LONGEST_ROW:
                    self._rows[name].append(value.ravel())

    def score(self, model: StoredModel, outputs: Collection[str] = ()) -> Score:
        """Measure the model on these values, as far as it has them, or on all its outputs."""
        total, program = self._measure.distances(), program_of(model)
        program = program.giving([*filter(program.has, outputs)]) if outputs else program
        samples = progress.counted(self._samples, "trying a plan")
        runs = deployed_runs(program, samples, self._runtime, self._original)
        for shelved, results in zip(self._references, runs, strict=True):
            reference = shelved.fetch()
            total.add({name: reference[name] for name in results}, results)
        charges = self._budget.charges(total)
        spent, factor = max(
            ((c.share * (m := self._margin(c)), m) for c in charges), default=(0, 1)
        )
        return Score(total, spent, factor)

    def _margin(self, charge: Charge) -> float:
        rows = self._rows[charge.output]
        is_one_row = len(rows) == len(charge.errors) and len({row.size for row in rows}) == 1
        return margin(charge.errors, rows if is_one_row else ())
