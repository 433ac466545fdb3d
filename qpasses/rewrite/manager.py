"""Run a target's stages over a model until nothing changes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import onnx_ir as ir

from qpasses.base import progress
from qpasses.base.errors import QpassesError
from qpasses.base.options import Options
from qpasses.base.text import spelled_right
from qpasses.graph.quantizer_check import check_quantizers
from qpasses.graph.structure import subgraphs
from qpasses.model.interface import inferred_view
from qpasses.rewrite.driver import Driver, crashed, never_settles
from qpasses.rewrite.editor import Editor
from qpasses.rewrite.observer import Observer
from qpasses.rewrite.opsets.upgrade import raise_for_lowerings, raise_opset
from qpasses.rewrite.pattern import Matcher
from qpasses.rewrite.steps import Pass, Rule, Step
from qpasses.rewrite.target import Target
from qpasses.runtime.client import Runtime
from qpasses.validation.history import History

_MAX_ROUNDS = 100

_Job = Callable[[], None]


class Blocker(NamedTuple):
    """A node that the target still objects to."""

    node: ir.Node
    objection: str
    refusal: str | None
    """Why the last lowering tried on it declined."""


class Outcome(NamedTuple):
    history: History
    blockers: list[Blocker]


def rewrite(
    model: ir.Model,
    target: Target,
    options: Options,
    runtime: Runtime,
    observers: Sequence[Observer] = (),
) -> Outcome:
    """Rewrite a normalized model in place, with every step of the target."""
    editor = Editor(model, target, options, runtime, observers)
    for name in options.keep:
        spelled_right("node", name, {node.name or "" for node in editor.nodes()})
    with inferred_view(model, editor.inference):
        check_quantizers(model.graph)
        for observer in observers:
            observer.started(model)
        _Manager(editor).run()
        for observer in observers:
            observer.finished(model)
        blockers = [
            Blocker(node, objection, editor.lowering_refusals.get(node))
            for node in editor.nodes()
            if (objection := target.objection_to(node))
        ]
    return Outcome(editor.recording.finish(), blockers)


class _Manager:
    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._may_nest = bool(editor.model.functions) or any(map(subgraphs, editor.model.graph))
        self._surveys = {
            step: step.survey(editor.model)
            for step in editor.target.steps
            if isinstance(step, Pass) and step.survey
        }
        self._last_run: dict[Step, int] = {}
        """The count of edits when each step last began. If that still stands, it is idle."""
        self._matchers = cache(lambda rule: list(Matcher.all_for(rule)))

    def run(self) -> None:
        raise_opset.function(self._editor)
        _tidy(self._editor)
        stages = self._editor.target.stages
        self._settle([partial(self._settle, self._jobs(stage)) for stage in stages])

    def _settle(self, jobs: Sequence[_Job]) -> None:
        """Repeat the jobs until each has seen the graph as it stands and left it alone."""
        editor = self._editor
        for _ in range(_MAX_ROUNDS):
            applied_before = editor.history.applied.copy()
            for job in jobs:
                progress.doing(f"rewriting: {editor.edits:,} changes so far")
                edits = editor.edits
                job()
                if self._may_nest and editor.edits != edits:
                    # An edit may change what a subgraph gives, which no edge passes to its owner.
                    editor.stale.update(filter(subgraphs, editor.nodes()))
                _tidy(editor)
            raise_for_lowerings(editor)
            _tidy(editor)
            if applied_before == editor.history.applied:
                return
        raise never_settles(editor.history.applied - applied_before)

    def _jobs(self, stage: Sequence[Step]) -> list[_Job]:
        """A job per pass, and one for all the rules, where the first of them stands."""
        rules = [step for step in stage if isinstance(step, Rule)]
        jobs: list[_Job] = []
        for step in stage:
            if isinstance(step, Pass):
                jobs.append(partial(self._pass_job, step))
            elif step is rules[0]:
                driver = Driver(matcher for rule in rules for matcher in self._matchers(rule))
                jobs.append(partial(self._rules_job, rules, driver))
        return jobs

    def _pass_job(self, step: Pass) -> None:
        if not self._begin([step]):
            _run_pass(step, self._editor, *([self._surveys[step]] if step.survey else []))

    def _rules_job(self, rules: Sequence[Rule], driver: Driver) -> None:
        if not (idle := self._begin(rules)).issuperset(rules):
            driver.run(self._editor, idle)

    def _begin(self, steps: Sequence[Step]) -> set[Step]:
        """Note that the steps run now; give those that need not, in whichever stage they ran."""
        edits = self._editor.edits
        idle = {step for step in steps if self._last_run.get(step) == edits}
        self._last_run |= dict.fromkeys(steps, edits)
        return idle


def _run_pass(step: Pass, editor: Editor, *surveyed: object) -> None:
    editor.step = step
    try:
        step.function(editor, *surveyed)
    except QpassesError:
        raise
    except Exception as error:
        raise crashed(step, error) from error


def _tidy(editor: Editor) -> None:
    """Give the next job a sorted graph with current facts."""
    if editor.unsorted:
        editor.model.graph.sort()
        editor.unsorted = False
    if editor.stale:
        for node in editor.nodes():
            editor.refresh(node)
        editor.stale.clear()
