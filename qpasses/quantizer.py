"""`quantize`: clean, calibrate, choose a form for each layer, rewrite for the target, judge.

The model is rewritten three times, and each time validated as `optimize` does it: by the rules
that clean it, by the lossy rules, and by the target's own. The budget is checked on the last.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from math import isfinite
from typing import Any

import numpy as np
import onnx_ir as ir

from qpasses import progress
from qpasses.benchmark import compare_speed
from qpasses.decoding import check_last_token
from qpasses.deployment.repair import prove
from qpasses.errors import MismatchError, QpassesError, UnverifiedError, UsageError
from qpasses.execution.copies import program_of
from qpasses.execution.tensors import is_float
from qpasses.inference.engine import Inference
from qpasses.job import Job, Result
from qpasses.metrics import Budget, logits_among
from qpasses.model.interface import inferred_view
from qpasses.model.normalize import to_ir
from qpasses.model.specialize import specialize
from qpasses.model.staging import Staging
from qpasses.model.stored import ModelSource, StoredModel, read
from qpasses.options import Options, StrPath
from qpasses.pipeline import Pipeline
from qpasses.planning import sampling
from qpasses.planning.account import account, remarks
from qpasses.planning.calibration import calibrate
from qpasses.planning.probing import probe
from qpasses.planning.problem import (
    PLAN,
    Observations,
    Plan,
    Planner,
    Planners,
    Problem,
    recipes_of,
)
from qpasses.planning.search import Search, harms_of, worth_probing
from qpasses.planning.selection import Selector
from qpasses.planning.trials import Loaded, References, Rewriter, Score
from qpasses.report.data import Report
from qpasses.runtime.client import RunFailure
from qpasses.samples.completion import has_cache
from qpasses.samples.given import GivenSamples

_PLAIN_TARGET = "generic"
"""It objects to no node, so the lossy rules can run under it alone."""
_ERRATIC = 1.2


@contextmanager
def quantized(source: ModelSource, output: StrPath | None, job: Job) -> Iterator[Result]:
    """Give the validated result. It moves to `output` only if the block ends without an error."""
    options, planner = job.options, _planner(job)
    progress.doing("reading")
    original = specialize(stored := read(source), options)
    staging = Staging(output, original, options.external_data, job.reserved)
    report: Report = {"model": original.label, "target": options.target}
    try:
        check_last_token(stored, original, options, job.runtime)
        with _blaming(f"{original.label} fails on --inputs"):
            run = _Run(original, planner, job, report)
        with _blaming("a sample fails while the model is calibrated or tried"):
            result = run.finish()
        progress.doing("writing")
        staging.write(result)
        original.check_unchanged()
        written = read(staging.path)
        report["after"]["bytes"] = written.size
        if options.benchmark:
            progress.doing("timing")
            report["benchmark"] = compare_speed(original, written, options, job.runtime)
        yield Result(report, staging, original)
        staging.commit()
    except BaseException as error:
        staging.discard()
        if isinstance(error, QpassesError) and "after" in report:
            error.report = report
        raise


@contextmanager
def _blaming(cause: str) -> Iterator[None]:
    try:
        yield
    except RunFailure as failure:
        raise UnverifiedError(f"{cause}: {failure}") from failure


def _planner(job: Job) -> Planner:
    job.library.select(job.options)  # This checks the names of the target, rules and options.
    offered = (found for some in job.library.exported(Planners) for found in some)
    planners = {name: found for found in offered for name in found.targets}
    if (planner := planners.get(job.options.target)) is None:
        raise UsageError(
            f"quantize has no forms for the target {job.options.target!r}; choose one of "
            + ", ".join(sorted(planners))
        )
    min_snr, max_kl = job.options.min_snr, job.options.max_kl
    if not isfinite(min_snr or 0) or (max_kl is not None and not 0 < max_kl < np.inf):
        raise UsageError("--min-snr takes a finite number, and --max-kl one above 0")
    return planner


class _Run:
    def __init__(self, original: StoredModel, planner: Planner, job: Job, report: Report) -> None:
        self._original, self._planner, self._job, self._report = original, planner, job, report
        self._program = program_of(original)
        samples = GivenSamples(job.options.inputs, self._program)
        sampling.require_samples(len(samples))
        # Each piece is validated on one real sample, beside those that validation makes itself.
        self._options = replace(job.options, inputs=[samples[0]], min_snr=None, benchmark=False)
        with Loaded(original, job.runtime) as loaded:
            outputs = loaded.run(samples[0])
            self._logits = logits_among(outputs, self._program)
            self._budget = _budget(job.options, self._logits)
            floats = [name for name, value in outputs.items() if is_float(value)]
            self._judged = self._logits if self._budget.min_snr is None else floats or [*outputs]
            self._numbers = min(_count(outputs[name]) for name in self._judged)
            self._samples, held = sampling.split(samples, self._numbers)
            self._held_out = References(loaded, held, self._budget, self._logits, job.runtime)
        self._counts = {"calibration": len(self._samples), "held_out": len(held)}

    def finish(self) -> StoredModel:
        prepared = self._prepared()
        rewriter = Rewriter(prepared, self._planner.rules, self._options, self._job.runtime)
        problem = self._problem(prepared)
        self._job.runtime.release_memory()
        sites = worth_probing(problem)
        work = len(sites) * problem.cost({})
        few = sampling.for_probing(self._samples, self._numbers, work, self._program)
        probed = probe(rewriter, sites, few, self._judged, self._logits)
        search = Search(
            Selector(problem, harms_of(problem, probed, self._budget)),
            lambda plan: self._score(rewriter.following(recipes_of(plan))),
        )
        plans = search.compulsory(self._budget) if problem.is_compulsory else search.plans()
        plan, result, score = self._first_within_budget(plans, prepared)
        self._report |= account(plan, search, probed, self._budget) | {
            "outputs": score.distances.to_report(),
            "budget": self._budget.to_report(),
            "samples": self._counts,
        }
        self._report.setdefault("remarks", []).extend(remarks(plan, search.selector, probed))
        if misses := self._budget.misses(score.distances):
            raise MismatchError(f"even with no layer quantized, {misses[0]}; loosen the budget")
        return result

    def _score(self, trial: StoredModel) -> Score:
        """Where the error is erratic, a few samples may all be lucky, so the others must agree."""
        score = self._held_out.score(trial, self._judged)
        if score.spent > 1 or score.margin < _ERRATIC:
            return score
        return replace(score, spent=max(score.spent, self._seen.score(trial, self._judged).spent))

    @cached_property
    def _seen(self) -> References:
        """The samples that calibrate."""
        some = sampling.spread(self._samples, sampling.MOST_JUDGED)
        with Loaded(self._original, self._job.runtime, self._judged) as loaded:
            return References(loaded, some, self._budget, self._logits, self._job.runtime)

    def _prepared(self) -> StoredModel:
        least, opset = self._planner.opset, self._options.opset
        if opset is not None and opset < least:
            raise UsageError(f"quantize needs opset {least}; raise --opset or leave it out")
        must_rise = opset is None and self._program.opsets.get("", least) < least
        prepared = self._lowered(
            self._original,
            target=self._planner.preparation,
            opset=least if must_rise else opset,
            for_rules={**self._options.for_rules, **self._planner.preparation_options},
        )
        for rise in self._report.get("opset", [])[:1] if must_rise else ():
            rise["reason"] = "quantizing needs it"
        return prepared

    def _problem(self, prepared: StoredModel) -> Problem:
        model = to_ir(prepared)
        with inferred_view(model, Inference()):
            taps = self._planner.taps(model, self._options)
            values = (value for node in model.graph for value in node.outputs if value.name)
            floats = [value for value in values if value.type == ir.TensorType(ir.DataType.FLOAT)]
            samples = sampling.WithPadding.where_needed(self._samples, self._program)
            statistics, shapes = calibrate(prepared, taps, floats, samples, self._job.runtime)
            is_decoder = has_cache(self._program) and bool(self._logits)
            seen = Observations(statistics, shapes, is_decoder, self._job.runtime)
            return self._planner.problem(model, self._options, seen)

    def _first_within_budget(
        self, plans: Iterator[Plan], prepared: StoredModel
    ) -> tuple[Plan, StoredModel, Score]:
        """The target's rules move the error a little, so the result itself is judged again."""
        until_now = deepcopy(self._report)
        for plan in plans:
            only, recipes = [rule.name for rule in self._planner.rules], recipes_of(plan)
            lossy = self._lowered(
                prepared, target=_PLAIN_TARGET, only=only, for_rules={PLAN.name: recipes}
            )
            score = self._held_out.score(result := self._lowered(lossy))
            if not self._budget.misses(score.distances):
                return plan, result, score
            self._report.clear()
            self._report |= deepcopy(until_now)
        is_done = self._planner.preparation == self._options.target
        result = prepared if is_done else self._lowered(prepared)
        return {}, result, self._held_out.score(result)

    def _lowered(self, model: StoredModel, **changes: Any) -> StoredModel:
        """Rewrite and validate as `optimize` does, with some options changed."""
        job = replace(self._job, options=replace(self._options, **changes), reserved=())
        pipeline = Pipeline(model, None, job, self._report, is_inner=True)
        target = job.library.select(job.options)
        lowered = pipeline.lower(target)
        if target.runtime:
            prove(lowered, target, job, self._report, pipeline.lower)
        return replace(pipeline.current, owner=pipeline.staging)


def _count(output: Any) -> int:
    return sum(map(_count, output)) if isinstance(output, list) else int(np.size(output))


def _budget(options: Options, logits: Sequence[str]) -> Budget:
    if options.max_kl is not None and not logits:
        raise UsageError(
            "--max-kl needs a language model's logits, and no output is; use --min-snr"
        )
    return Budget(options.min_snr, options.max_kl).or_default(logits)
