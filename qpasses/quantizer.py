"""`quantize`: clean, calibrate, choose a form for each layer, rewrite for the target, judge.

The model is rewritten three times, and each time validated as `optimize` does it: by the rules
that clean it, by the lossy rules, and by the target's own. The budget is checked on the last.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import isfinite
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from qpasses import progress
from qpasses.benchmark import compare_speed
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
from qpasses.optimizer import optimized
from qpasses.options import Options, StrPath
from qpasses.planning import sampling
from qpasses.planning.account import account
from qpasses.planning.calibration import calibrate
from qpasses.planning.problem import PLAN, Observations, Plan, Planner, Problem, recipes_of
from qpasses.planning.search import LEAST_GAIN, Search, harms_of
from qpasses.planning.selection import Selector
from qpasses.planning.trials import HeldOut, Loaded, Rewriter, Score, probe
from qpasses.report.data import Report
from qpasses.runtime.client import RunFailure
from qpasses.samples.completion import is_cache
from qpasses.samples.declared import declared_inputs
from qpasses.samples.given import GivenSamples


@contextmanager
def quantized(source: ModelSource, output: StrPath | None, job: Job) -> Iterator[Result]:
    """Give the validated result. It moves to `output` only if the block ends without an error."""
    options, planner = job.options, _planner(job)
    progress.doing("reading")
    original = specialize(read(source), options)
    staging = Staging(output, original, options.external_data, job.reserved)
    try:
        result, report = _Run(source, original, planner, job).finish()
        progress.doing("writing")
        staging.write(result)
        original.check_unchanged()
        written = read(staging.path)
        report["after"]["bytes"] = written.size
        if options.benchmark:
            progress.doing("timing")
            first = replace(options, inputs=options.inputs[:1])
            report["benchmark"] = compare_speed(original, written, first, job.runtime)
        yield Result(report, staging, original)
        staging.commit()
    except RunFailure as failure:
        staging.discard()
        raise UnverifiedError(f"{original.label} cannot be run on --inputs: {failure}") from failure
    except BaseException:
        staging.discard()
        raise


def _planner(job: Job) -> Planner:
    job.library.select(job.options)  # This checks the names of the target, rules and options.
    planners = {name: found for found in job.library.exported(Planner) for name in found.targets}
    if (planner := planners.get(job.options.target)) is None:
        raise UsageError(
            f"quantize has no forms for the target {job.options.target!r}; choose one of "
            + ", ".join(sorted(planners))
        )
    min_snr, max_kl = job.options.min_snr, job.options.max_kl
    if not isfinite(min_snr or 0) or (max_kl is not None and not 0 < max_kl < np.inf):
        raise UsageError("--min-snr takes a finite number, and --max-kl one above 0")
    return planner


class _Stage(NamedTuple):
    model: StoredModel
    report: Report
    result: Result
    """Keeps the model's file in being."""


class _Run:
    def __init__(
        self, source: ModelSource, original: StoredModel, planner: Planner, job: Job
    ) -> None:
        self._source, self._planner, self._job = source, planner, job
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
            self._held_out = HeldOut(loaded, held, self._budget, self._logits, job.runtime)
        self._counts = {"calibration": len(self._samples), "held_out": len(held)}

    def finish(self) -> tuple[StoredModel, Report]:
        prepared = self._prepared()
        rules = [rule for rule in self._planner.rules if rule.name not in self._options.disable]
        rewriter = Rewriter(prepared.model, rules, self._options, self._job.runtime)
        problem = self._problem(prepared.model)
        few = sampling.for_probing(self._samples, self._numbers, self._program, self._logits)
        probed = probe(rewriter, problem.sites, few, self._judged, self._logits)
        search = Search(
            Selector(problem, harms_of(problem, probed, self._budget)),
            lambda plan: self._held_out.score(rewriter.following(recipes_of(plan)), self._judged),
        )
        plan, stages, score = self._first_within_budget(search.plans(), prepared)
        report = _joined([stage.report for stage in stages]) | {
            "outputs": score.distances.to_report(),
            "budget": self._budget.to_report(),
            "samples": self._counts,
            "remarks": _remarks(plan, problem, search.selector),
            **account(plan, search, probed, self._budget),
        }
        if misses := self._budget.misses(score.distances):
            error = MismatchError(f"even with no layer quantized, {misses[0]}; loosen the budget")
            error.report = report
            raise error
        return replace(stages[-1].model, owner=stages[-1]), report

    def _prepared(self) -> _Stage:
        least, opset = self._planner.opset, self._options.opset
        if opset is not None and opset < least:
            raise UsageError(f"quantize needs opset {least}; raise --opset or leave it out")
        if opset is None and self._program.opsets.get("", least) < least:
            opset = least
        prepared = self._optimized(self._source, target=self._planner.preparation, opset=opset)
        self._options = replace(
            self._options, input_shapes={}, dims={}, outputs=(), freeze_initializers=False
        )
        return prepared

    def _problem(self, prepared: StoredModel) -> Problem:
        model = to_ir(prepared)
        with inferred_view(model, Inference()):
            taps = self._planner.taps(model, self._options)
            values = (value for node in model.graph for value in node.outputs if value.name)
            floats = [value for value in values if value.type == ir.TensorType(ir.DataType.FLOAT)]
            statistics, sizes = calibrate(prepared, taps, floats, self._samples, self._job.runtime)
            has_cache = any(map(is_cache, declared_inputs(self._program).values()))
            seen = Observations(statistics, sizes, has_cache and bool(self._logits), self._job.runtime)
            return self._planner.problem(model, self._options, seen)

    def _first_within_budget(
        self, plans: Iterator[Plan], prepared: _Stage
    ) -> tuple[Plan, list[_Stage], Score]:
        """The target's rules move the error a little, so the result itself is judged again."""
        for plan in plans:
            lossy = self._optimized(
                _path(prepared),
                target="generic",
                only=[rule.name for rule in self._planner.rules],
                for_rules={PLAN.name: recipes_of(plan)},
            )
            final = self._optimized(_path(lossy))
            score = self._held_out.score(final.model)
            if not self._budget.misses(score.distances):
                return plan, [prepared, lossy, final], score
        stages = [prepared]
        if self._planner.preparation != self._options.target:
            stages.append(self._optimized(_path(prepared)))
        return {}, stages, self._held_out.score(stages[-1].model)

    def _optimized(self, source: ModelSource, **changes: Any) -> _Stage:
        job = replace(self._job, options=replace(self._options, **changes), reserved=())
        try:
            with optimized(source, None, job) as result:
                return _Stage(read(result._staging.path), result.report, result)
        except QpassesError as error:
            if error.report is not None:
                error.report["target"] = self._options.target
            raise


def _path(stage: _Stage) -> StrPath:
    assert stage.model.path is not None
    return stage.model.path


def _count(output: Any) -> int:
    return sum(map(_count, output)) if isinstance(output, list) else int(np.size(output))


def _budget(options: Options, logits: Sequence[str]) -> Budget:
    if options.max_kl is not None and not logits:
        raise UsageError("--max-kl needs a language model's logits, and no output is; use --min-snr")
    return Budget(options.min_snr, options.max_kl).or_default(logits)


def _joined(reports: Sequence[Report]) -> Report:
    """Tell the stages as one run. Its verdict is that of the last stage that was not exact."""
    verdicts = [report["validation"] for report in reports]
    inexact = [verdict for verdict in verdicts if verdict["status"] != "exact"]
    rules = sum((Counter(report["rules"]) for report in reports), Counter())
    return {key: value for report in reports for key, value in report.items()} | {
        "model": reports[0]["model"],
        "before": reports[0]["before"],
        "rules": dict(rules.most_common()),
        "examples": {k: v for report in reports for k, v in report.get("examples", {}).items()},
        "validation": (inexact or verdicts)[-1] | {"stages": [v["summary"] for v in verdicts]},
    }


def _remarks(plan: Plan, problem: Problem, selector: Selector) -> list[str]:
    if plan:
        return []
    if not problem.sites:
        return ["Nothing was quantized: no layer has float32 weights that could be."]
    if max(map(problem.gain, selector.curve()), default=1) < LEAST_GAIN:
        return ["Nothing was quantized: no layer would be quicker than it is in float."]
    return ["Nothing was quantized: no plan that pays is within the budget."]
