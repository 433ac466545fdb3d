"""Run one rule on one case, and hold it to its text and its numerics."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cache

import onnx_ir as ir

from qpasses.base.options import Options
from qpasses.graph.structure import defined_in, graphs
from qpasses.graph.text import node_lines
from qpasses.model.normalize import to_ir
from qpasses.model.stored import StoredModel, read
from qpasses.rewrite import Step, Target
from qpasses.rewrite.manager import rewrite
from qpasses.rewrite.observer import Observer
from qpasses.runtime.client import RunFailure, Runtime
from qpasses.runtime.copies import program_of
from qpasses.samples.stream import SampleStream
from qpasses.testing.cases import Case
from qpasses.testing.variants import attribute_variants, variants
from qpasses.validation.history import History
from qpasses.validation.numerics import Numerics
from qpasses.validation.validator import Validator
from qpasses.validation.verdict import Verdict


@dataclass
class _Refusals(Observer):
    reasons: list[str] = field(default_factory=list)

    def declined(self, step: Step, root: ir.Node, reason: str) -> None:
        self.reasons.append(reason)


@dataclass(frozen=True)
class CaseRun:
    result: StoredModel
    text: str
    history: History
    refusals: list[str]


def run_case(
    case: Case, step: Step, model: StoredModel | None = None, *, lowered: bool = False
) -> CaseRun:
    """Apply the step alone. For a lowering, every node given is illegal unless `lowered`."""
    working = to_ir(model or read(case.model()))
    given = {value.name for graph in graphs(working.graph) for value in defined_in(graph)}
    illegal = set(working.graph.all_nodes()) if step.lowers and not lowered else set()
    target = Target("case", "", [[step]], [lambda node: "is given" if node in illegal else None])
    refusals = _Refusals()
    history, _ = rewrite(
        working, target, Options.of("optimize", **case.options), _runtime(), [refusals]
    )
    return CaseRun(read(working), _canonical_text(working, given), history, refusals.reasons)


def check_case(case: Case, step: Step) -> None:
    """Raise AssertionError unless the step does what the case says and keeps its promise."""
    run = run_case(case, step)
    if case.after is None:
        assert not run.history.applied, f"the rule fired:\n{run.text}"
        assert case.refusal in (None, *run.refusals), f"it declined with {run.refusals}"
        return
    assert run.history.applied, f"the rule did not fire; it declined with {run.refusals}"
    assert run.text == case.after, f"the result is\n{run.text}"
    verdict = _judge(case, read(case.model()), run)
    allowed = ("exact",) if step.numerics == Numerics.EXACT else ("exact", "close")
    assert verdict.status in allowed, f"{verdict.status}: {verdict.summary}"
    again = run_case(case, step, run.result, lowered=True)
    assert not again.history.applied, f"a second run changed it again:\n{again.text}"


def check_variants(case: Case, step: Step) -> None:
    """Raise AssertionError if the step breaks a model derived from the case."""
    for setting, variant in variants(case.model()):
        original = read(variant)
        run = run_case(case, step, original)
        if run.history.applied:
            verdict = _judge(case, original, run)
            assert verdict.status != "failed", f"{setting}: {verdict.summary}\n{run.text}"


def check_attributes(case: Case, step: Step) -> None:
    """Raise AssertionError if the step overlooks an attribute that the case leaves out."""
    for setting, variant in attribute_variants(case.model()):
        original = read(variant)
        if isinstance(
            SampleStream(program_of(original), (), _runtime()).baseline().outputs, RunFailure
        ):
            continue
        run = run_case(case, step, original)
        if run.history.applied:
            verdict = _judge(case, original, run)
            assert verdict.status != "failed", f"{setting}: {verdict.summary}\n{run.text}"


def _judge(case: Case, original: StoredModel, run: CaseRun) -> Verdict:
    return Validator(original, Options.of("optimize", **case.options), _runtime()).judge(
        run.result, run.history
    )


@cache
def _runtime() -> Runtime:
    """One child for all cases; it ends when this process does."""
    return Runtime()


def _canonical_text(model: ir.Model, given: set[str | None]) -> str:
    """The nodes, with the values that rules named called t1, t2 and so on."""
    made: dict[ir.Value, str] = {}

    def name(value: ir.Value) -> str:
        if value.name in given:
            return value.name or '""'
        return made.setdefault(value, f"t{len(made) + 1}")

    return "\n".join(node_lines(model.graph, name))
