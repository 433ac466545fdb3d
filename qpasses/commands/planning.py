"""Plan one graph: clean it, calibrate, choose a scheme for each layer, rewrite, judge.

The model is rewritten three times, and each time validated as `optimize` does it: by the rules
that clean it, by the lossy rules, and by the target's own. The budget is checked on the last.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from math import prod
from typing import Any, NamedTuple

import onnx_ir as ir

from qpasses.base.errors import MismatchError, UnverifiedError, UsageError
from qpasses.base.options import Options
from qpasses.commands.job import Job
from qpasses.commands.optimize import lowered
from qpasses.commands.outcome import Outcome
from qpasses.commands.pipeline import Pipeline, reporting
from qpasses.graph.inference.engine import Inference
from qpasses.metrics.measure import Measure
from qpasses.metrics.outputs import Budget, Distances
from qpasses.model.interface import inferred_view
from qpasses.model.normalize import to_ir
from qpasses.model.stored import StoredModel
from qpasses.quantization import sampling
from qpasses.quantization.account import Account
from qpasses.quantization.calibration import calibrate
from qpasses.quantization.exemptions import exemptions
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
from qpasses.quantization.variety import Variety
from qpasses.report.data import Report
from qpasses.runtime.client import RunFailure, Runtime
from qpasses.runtime.copies import program_of
from qpasses.runtime.messages import KERNELS, Kernel, Mode, Sample
from qpasses.runtime.program import Program
from qpasses.samples.completion import has_cache
from qpasses.samples.given import GivenSamples
from qpasses.validation.deployment.probe import is_unfit_host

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
    job.library.load_deferred()
    job.library.select(job.options)  # This checks the names of the target, rules and options.
    offered = (found for some in job.library.exported(Planners) for found in some)
    planners = {name: found for found in offered for name in found.targets}
    if (planner := planners.get(job.options.target)) is None:
        raise UsageError(
            f"quantize has no forms for the target {job.options.target!r}; choose one of "
            + ", ".join(sorted(planners))
        )
    return planner


class _Weighed(NamedTuple):
    prepared: Outcome
    program: Program
    rewriter: Rewriter
    selector: Selector
    probed: dict[Site, Distances]
    exempt: dict[str, str]


class Planning:
    """Making one checks the samples. What is measured serves every later call of `within`."""

    def __init__(self, original: StoredModel, pipeline: Pipeline) -> None:
        self._original, self._pipeline = original, pipeline
        self._planner, self._program = planner_for(pipeline.job), program_of(original)
        options, self._runtime = pipeline.job.options, pipeline.job.runtime
        given = self._given(options.inputs)
        sampling.require_samples(len(given))
        self._variety = Variety(given)
        samples = self._variety.distinct
        # Each piece is validated on one real sample, beside those that validation makes itself.
        self._options = replace(
            options, inputs=[samples[0]], test_inputs=(), min_snr=None, benchmark=False
        )
        has_snr = options.min_snr is not None
        self.measure = measure = Measure.fit(self._program, samples, self._runtime, has_snr)
        self.budget = _budget(options, measure.logits)
        self._judged = [y for y in measure.limited if y not in measure.fixed] or measure.limited
        self._numbers = min(prod(measure.shapes[name]) for name in self._judged)
        least = sampling.fewest(None if options.test_inputs else self._numbers)
        self._variety.check(least, measure.shapes)
        self._samples, held = self._split(samples, options)
        self._target = self._target_runtime()
        self._held_out = self._references(self._program, held)
        self._counts = {"calibration": len(self._samples), "held_out": len(held)}
        if self._held_out.detects is False and not self._seen.detects:
            raise UsageError(
                f"the model detects nothing in any sample of input {self._variety.largest!r}, so "
                "they cannot show what a detection needs; bring samples with something to find"
            )

    def within(self, share: float = 1.0) -> tuple[Outcome, Report]:
        """Give the fastest model that spends this share of the budget, and its plan's account."""
        prepared, program, rewriter, selector, probed, exempt = self._weighed
        problem = selector.problem
        share = max(share, 1) if problem.is_compulsory else share  # There is no safer plan.

        def scaled_score(plan: Plan) -> Score:
            whole = self._score(rewriter.following(recipes_of(plan)), share)
            return replace(whole, spent=whole.spent / share)

        harms = {choice: harm / share for choice, harm in selector.harms.items()}
        search = Search(Selector(problem, harms), scaled_score)
        plans = search.compulsory(self.budget) if problem.is_compulsory else search.plans()
        with reporting(prepared):
            plan, outcome, score = self._first_within_budget(plans, prepared, share)
        account = Account(plan, search, probed, self.budget, program, exempt)
        outcome = replace(outcome, distances=score.distances).saying(*account.remarks())
        if self._target.name != (backend := self._planner.backend):
            outcome = outcome.saying(
                f"The error was measured on {self._target.name}, since {backend} is not installed"
                " or this CPU is not of the kind that --cpu names."
            )
        figures = account.to_report(score.distances)
        figures |= {"budget": self.budget.to_report(), "samples": self._counts}
        if share <= 1 and (misses := self.budget.misses(score.distances)):
            error = MismatchError(f"even with no layer quantized, {misses[0]}; loosen the budget")
            error.report = report_of(outcome, figures)
            raise error
        return outcome, figures

    def _given(self, inputs: Sequence[Any]) -> GivenSamples:
        samples = GivenSamples(inputs, self._program, needs_many=True)
        sampling.check_sane(samples, self._program)
        return samples

    def _split(
        self, samples: Sequence[Sample], options: Options
    ) -> tuple[Sequence[Sample], Sequence[Sample]]:
        """Give the samples to calibrate on, and those to judge on."""
        if not options.test_inputs:
            return sampling.split(samples, self._numbers)
        if not (given := self._given(options.test_inputs)):
            raise UsageError("--test-inputs has no samples")
        try:
            (variety := Variety(given)).check(sampling.FEWEST_HELD, self.measure.shapes)
        except UsageError as error:
            raise UsageError(f"in --test-inputs, {error}") from error
        if len(given) < sampling.FEWEST_HELD:
            raise UsageError("--test-inputs has one sample, which cannot show how the error varies")
        # What is judged on must not be calibrated on.
        if len(others := self._variety.without(variety)) < sampling.FEWEST_HELD:
            raise UsageError("--test-inputs has the samples of --inputs; give it others")
        return others, variety.distinct

    def _references(self, program: Program, samples: Sequence[Sample]) -> References:
        return References(program, samples, self.budget, self.measure, self._runtime, self._target)

    @cached_property
    def _weighed(self) -> _Weighed:
        """Clean the model, calibrate it, and measure the sensitivity of each layer."""
        prepared = self._prepared()
        rewriter = Rewriter(prepared.model, self._planner.rules, self._options, self._runtime)
        problem = self._problem(prepared.model)
        self._runtime.release_memory()
        program = Program.of(prepared.model.proto, prepared.model.folder)
        exempt = exemptions(program, self._variety.constant_inputs)
        exempt |= dict.fromkeys(self._options.keep, "named by --keep")
        sites = worth_probing(problem, exempt)
        work = len(sites) * problem.cost({})
        few = sampling.for_probing(self._samples, self._numbers, work, self._program)
        # One layer changes few labels or none, so it is weighed by the scores behind them.
        behind = {label: one for label, one in self.measure.deciders.items() if program.has(one)}
        watched = {behind.get(name, name) for name in self._judged}
        probed = probe(rewriter, sites, few, sorted(watched), self.measure)
        selector = Selector(problem, harms_of(problem, probed, self.budget))
        return _Weighed(prepared, program, rewriter, selector, probed, exempt)

    def _score(self, trial: StoredModel, share: float) -> Score:
        """Where the error is erratic, a few samples may all be lucky, so the others must agree.

        A few labels may be too, so the scores behind them are also held to the budget.
        """
        watched = dict.fromkeys([*self._judged, *self.measure.deciders.values()])
        score = self._held_out.score(trial, watched)
        has_labels = not watched.keys().isdisjoint(self.measure.labels)
        is_doubtful = score.margin >= _ERRATIC or has_labels or self._held_out.detects is False
        if score.spent > share or not is_doubtful:
            return score
        return replace(score, spent=max(score.spent, self._seen.score(trial, watched).spent))

    @cached_property
    def _seen(self) -> References:
        """The samples that calibrate."""
        some = sampling.spread(self._samples, sampling.MOST_JUDGED)
        return self._references(self._program.giving(self._judged), some)

    def _target_runtime(self) -> Runtime:
        """Give the runtime that the result is for, where that is installed."""
        own = Runtime(self._planner.backend)
        if own.name == self._runtime.name or find_spec(own.backend.module) is None:
            return self._runtime
        weakref.finalize(self, own.close)
        return self._runtime if is_unfit_host(own, self._options) else own

    def _prepared(self) -> Outcome:
        least, opset = self._planner.opset, self._options.opset
        if opset is not None and opset < least:
            raise UsageError(f"quantize needs opset {least}; raise --opset or leave it out")
        must_rise = opset is None and self._program.opsets.get("", least) < least
        options = self._options_with(
            self._planner.preparation_options,
            target=self._planner.preparation,
            opset=least if must_rise else opset,
        )
        start = Outcome.of(self._original, self._options.target)
        prepared = self._pipeline.lower(start, self._pipeline.job.library.select(options), options)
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
            is_decoder = has_cache(self._program) and bool(self.measure.logits)
            seen = Observations(statistics, shapes, is_decoder, self._runtime)
            # One run says nothing of a decoder's tokens, or of what another runtime fuses.
            if self._planner.preparation == self._runtime.name and not is_decoder:
                with suppress(RunFailure):
                    both = self._kernels(self._program), self._kernels(program_of(prepared))
                    seen = replace(seen, kernels=both)
            return self._planner.problem(model, self._options, seen)

    def _kernels(self, program: Program) -> list[Kernel]:
        with self._runtime.load(program, Mode.PROFILE, as_is=True) as session:
            return list(session.run(self._samples[0])[KERNELS])

    def _first_within_budget(
        self, plans: Iterator[Plan], prepared: Outcome, share: float
    ) -> tuple[Plan, Outcome, Score]:
        """The target's rules move the error a little, so the result itself is judged again."""
        only = [rule.name for rule in self._planner.rules]
        for plan in plans:
            planned = {PLAN.name: recipes_of(plan)}
            lossy = self._lowered(prepared, planned, target=_PLAIN_TARGET, only=only)
            result = self._lowered(lossy, self._planner.final_options)
            if self.budget.spent((score := self._held_out.score(result.model)).distances) <= share:
                return plan, result, score
        # On any other runtime, the prepared model has yet to be proven.
        is_done = self._planner.preparation == self._options.target == self._runtime.name
        result = prepared if is_done else self._lowered(prepared, {})
        return {}, result, self._held_out.score(result.model)

    def _lowered(self, source: Outcome, for_rules: Mapping[str, Any], **changes: Any) -> Outcome:
        """Rewrite and validate as `optimize` does, with some options changed."""
        return lowered(source, self._options_with(for_rules, **changes), self._pipeline)

    def _options_with(self, for_rules: Mapping[str, Any], **changes: Any) -> Options:
        return replace(self._options, for_rules={**self._options.for_rules, **for_rules}, **changes)


def _budget(options: Options, logits: Sequence[str]) -> Budget:
    if options.max_kl is not None and not logits:
        raise UsageError(
            "--max-kl needs a language model's logits, and no output is; use --min-snr"
        )
    return Budget(options.min_snr, options.max_kl).or_default(logits)
