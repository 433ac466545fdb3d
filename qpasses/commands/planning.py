"""Plan one graph: clean it, calibrate, choose a scheme for each layer, rewrite, judge.

The model is rewritten three times, and each time validated as `optimize` does it: by the rules
that clean it, by the lossy rules, and by the target's own. The budget is checked on the last.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import numpy as np
import onnx_ir as ir

from qpasses.base.arrays import is_float
from qpasses.base.errors import MismatchError, UnverifiedError, UsageError
from qpasses.base.options import Options
from qpasses.commands.job import Job
from qpasses.commands.optimize import lowered
from qpasses.commands.outcome import Outcome
from qpasses.commands.pipeline import Pipeline, reporting
from qpasses.graph.inference.engine import Inference
from qpasses.metrics.outputs import Budget, Distances, logits_among
from qpasses.model.interface import inferred_view
from qpasses.model.normalize import to_ir
from qpasses.model.stored import StoredModel
from qpasses.quantization import sampling
from qpasses.quantization.account import account, remarks
from qpasses.quantization.calibration import calibrate
from qpasses.quantization.probing import probe
from qpasses.quantization.problem import (
    PLAN,
    Observations,
    Plan,
    Planner,
    Planners,
    Problem,
    Site,
    recipes_of,
)
from qpasses.quantization.search import Search, harms_of, worth_probing
from qpasses.quantization.selection import Selector
from qpasses.quantization.trials import References, Rewriter, Score
from qpasses.report.data import Report
from qpasses.runtime.client import Mode, RunFailure, Runtime
from qpasses.runtime.copies import program_of
from qpasses.runtime.messages import Sample
from qpasses.samples.completion import has_cache
from qpasses.samples.given import GivenSamples

_PLAIN_TARGET = "generic"
"""It objects to no node, so the lossy rules can run under it alone."""
_ERRATIC = 1.2
"""A margin above this means that the error varies much from sample to sample."""


def report_of(outcome: Outcome, account: Report) -> Report:
    """Leave out the distances as deployed, which are those of single steps on the way."""
    verdicts = ((step, step.verdict) for step in outcome.rewrites)
    steps = [replace(step, verdict=v and replace(v, deployed=())) for step, v in verdicts]
    return replace(outcome, rewrites=steps).to_report() | account


@contextmanager
def blaming(cause: str) -> Iterator[None]:
    try:
        yield
    except RunFailure as failure:
        raise UnverifiedError(f"{cause}: {failure}") from failure


def planner_for(job: Job) -> Planner:
    job.library.select(job.options)  # This checks the names of the target, rules and options.
    offered = (found for some in job.library.exported(Planners) for found in some)
    planners = {name: found for found in offered for name in found.targets}
    if (planner := planners.get(job.options.target)) is None:
        raise UsageError(
            f"quantize has no forms for the target {job.options.target!r}; choose one of "
            + ", ".join(sorted(planners))
        )
    return planner


class Planning:
    """Making one checks the samples. What is measured serves every later call of `within`."""

    def __init__(self, original: StoredModel, pipeline: Pipeline) -> None:
        self._original, self._planner, self._pipeline = (
            original,
            planner_for(pipeline.job),
            pipeline,
        )
        options, self._runtime = pipeline.job.options, pipeline.job.runtime
        self._program = program_of(original)
        samples = GivenSamples(options.inputs, self._program, needs_many=True)
        sampling.require_samples(len(samples))
        sampling.check_sane(samples, self._program)
        # Each piece is validated on one real sample, beside those that validation makes itself.
        self._options = replace(
            options, inputs=[samples[0]], test_inputs=(), min_snr=None, benchmark=False
        )
        (outputs,) = self._runtime.run(self._program, [samples[0]], Mode.DEPLOYED)
        self._logits = logits_among(outputs, self._program)
        self._budget = _budget(options, self._logits)
        floats = [name for name, value in outputs.items() if is_float(value)]
        self._judged = self._logits if self._budget.min_snr is None else floats or [*outputs]
        self._numbers = min(_count(outputs[name]) for name in self._judged)
        self._samples: Sequence[Sample]
        held: Sequence[Sample]
        self._samples, held = sampling.split(samples, self._numbers)
        if options.test_inputs:
            held = GivenSamples(options.test_inputs, self._program, needs_many=True)
            sampling.check_sane(held, self._program)
            self._samples = samples
        self._target = self._target_runtime()
        self._held_out = References(
            self._program, held, self._budget, self._logits, self._runtime, self._target
        )
        self._counts = {"calibration": len(self._samples), "held_out": len(held)}

    def within(self, share: float = 1.0) -> tuple[Outcome, Report]:
        """Give the fastest model that spends this share of the budget, and its plan's account."""
        prepared, rewriter, selector, probed = self._weighed
        problem = selector.problem

        def scaled_score(plan: Plan) -> Score:
            whole = self._score(rewriter.following(recipes_of(plan)))
            return replace(whole, spent=whole.spent / share)

        harms = {choice: harm / share for choice, harm in selector.harms.items()}
        search = Search(Selector(problem, harms), scaled_score)
        plans = search.compulsory(self._budget) if problem.is_compulsory else search.plans()
        with reporting(prepared):
            plan, outcome, score = self._first_within_budget(plans, prepared, share)
        outcome = replace(outcome, distances=score.distances)
        outcome = outcome.saying(*remarks(plan, search.selector, probed))
        if self._target.name != (backend := self._planner.backend):
            outcome = outcome.saying(
                f"The error was measured on {self._target.name}, since {backend} is not installed."
            )
        figures = account(plan, search, probed, self._budget)
        figures |= {"budget": self._budget.to_report(), "samples": self._counts}
        if share <= 1 and (misses := self._budget.misses(score.distances)):
            error = MismatchError(f"even with no layer quantized, {misses[0]}; loosen the budget")
            error.report = report_of(outcome, figures)
            raise error
        return outcome, figures

    @cached_property
    def _weighed(self) -> tuple[Outcome, Rewriter, Selector, dict[Site, Distances]]:
        """Clean the model, calibrate it, and measure the sensitivity of each layer."""
        prepared = self._prepared()
        rewriter = Rewriter(prepared.model, self._planner.rules, self._options, self._runtime)
        problem = self._problem(prepared.model)
        self._runtime.release_memory()
        sites = worth_probing(problem)
        work = len(sites) * problem.cost({})
        few = sampling.for_probing(self._samples, self._numbers, work, self._program)
        probed = probe(rewriter, sites, few, self._judged, self._logits)
        return (
            prepared,
            rewriter,
            Selector(problem, harms_of(problem, probed, self._budget)),
            probed,
        )

    def _score(self, trial: StoredModel) -> Score:
        """Where the error is erratic, a few samples may all be lucky, so the others must agree."""
        score = self._held_out.score(trial, self._judged)
        if score.spent > 1 or score.margin < _ERRATIC:
            return score
        return replace(score, spent=max(score.spent, self._seen.score(trial, self._judged).spent))

    @cached_property
    def _seen(self) -> References:
        """The samples that calibrate."""
        some, program = sampling.spread(self._samples, sampling.MOST_JUDGED), self._program
        program = program.giving(self._judged)
        return References(program, some, self._budget, self._logits, self._runtime, self._target)

    def _target_runtime(self) -> Runtime:
        """Give the runtime that the result is for, where that is installed."""
        own = Runtime(self._planner.backend)
        if own.name == self._runtime.name or find_spec(own.backend.module) is None:
            return self._runtime
        weakref.finalize(self, own.close)
        return own

    def _prepared(self) -> Outcome:
        least, opset = self._planner.opset, self._options.opset
        if opset is not None and opset < least:
            raise UsageError(f"quantize needs opset {least}; raise --opset or leave it out")
        must_rise = opset is None and self._program.opsets.get("", least) < least
        prepared = self._lowered(
            Outcome.of(self._original, self._options.target),
            self._planner.preparation_options,
            target=self._planner.preparation,
            opset=least if must_rise else opset,
        )
        for rise in prepared.rewrites[0].notes.get("opset", [])[:1] if must_rise else ():
            rise["reason"] = "quantizing needs it"
        return prepared

    def _problem(self, prepared: StoredModel) -> Problem:
        model = to_ir(prepared)
        with inferred_view(model, Inference()):
            taps = self._planner.taps(model, self._options)
            values = (value for node in model.graph for value in node.outputs if value.name)
            floats = [value for value in values if value.type == ir.TensorType(ir.DataType.FLOAT)]
            samples = sampling.WithPadding.where_needed(self._samples, self._program)
            statistics, shapes = calibrate(prepared, taps, floats, samples, self._runtime)
            is_decoder = has_cache(self._program) and bool(self._logits)
            seen = Observations(statistics, shapes, is_decoder, self._runtime)
            return self._planner.problem(model, self._options, seen)

    def _first_within_budget(
        self, plans: Iterator[Plan], prepared: Outcome, share: float
    ) -> tuple[Plan, Outcome, Score]:
        """The target's rules move the error a little, so the result itself is judged again."""
        only = [rule.name for rule in self._planner.rules]
        for plan in plans:
            planned = {PLAN.name: recipes_of(plan)}
            lossy = self._lowered(prepared, planned, target=_PLAIN_TARGET, only=only)
            result = self._lowered(lossy, self._planner.final_options)
            if self._budget.spent((score := self._held_out.score(result.model)).distances) <= share:
                return plan, result, score
        is_done = self._planner.preparation == self._options.target
        result = prepared if is_done else self._lowered(prepared, {})
        return {}, result, self._held_out.score(result.model)

    def _lowered(self, source: Outcome, for_rules: Mapping[str, Any], **changes: Any) -> Outcome:
        """Rewrite and validate as `optimize` does, with some options changed."""
        for_rules = {**self._options.for_rules, **for_rules}
        return lowered(
            source, replace(self._options, for_rules=for_rules, **changes), self._pipeline
        )


def _count(output: Any) -> int:
    return sum(map(_count, output)) if isinstance(output, list) else int(np.size(output))


def _budget(options: Options, logits: Sequence[str]) -> Budget:
    if options.max_kl is not None and not logits:
        raise UsageError(
            "--max-kl needs a language model's logits, and no output is; use --min-snr"
        )
    return Budget(options.min_snr, options.max_kl).or_default(logits)
