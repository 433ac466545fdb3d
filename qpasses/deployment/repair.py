"""Try the other forms of a region that a runtime gets wrong, until the whole model is right."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import onnx_ir as ir

from qpasses import progress
from qpasses.deployment.localize import Finding, localize
from qpasses.deployment.noise import sigmoid_outputs, with_fixed_draws, with_lifted
from qpasses.deployment.probe import Fault, Kind, Probe
from qpasses.deployment.regions import Cutter
from qpasses.deployment.sizes import free_axes
from qpasses.errors import IllegalNodesError, UnverifiedError
from qpasses.execution import copies
from qpasses.execution.program import Node, Program
from qpasses.job import Job
from qpasses.model.normalize import to_ir
from qpasses.model.stored import StoredModel, read
from qpasses.report.data import Report
from qpasses.rewrite.manager import rewrite
from qpasses.rewrite.pattern import Matcher
from qpasses.rewrite.provenance import provenance
from qpasses.rewrite.steps import Rule, Step
from qpasses.rewrite.target import Target
from qpasses.runtime.extras import check_usable, extra_runtime
from qpasses.runtime.messages import RunFailure

_MAX_ROUNDS = 20
_MAX_SUSPECTS = 24


Apply: TypeAlias = Callable[[Target], StoredModel]
"""Rewrites the latest model for a target, validates that, and gives the result."""


def prove(model: StoredModel, target: Target, job: Job, report: Report, apply: Apply) -> None:
    """Repair the model until the target's runtime computes it correctly, and report on that.

    Raises IllegalNodesError for a fault that no form cures. Where the runtime cannot be asked, a
    remark says why.
    """
    name, remarks = target.runtime or "", report.setdefault("remarks", [])
    outcome: Report = {"runtime": name, "status": "not run", "repairs": []}
    report["deployment"] = outcome
    if not job.options.verify:
        remarks.append(f"The result was not run on {name}, since validation is off.")
        return
    try:
        with extra_runtime(name) as runtime:
            check_usable(runtime)
            outcome["status"] = "not proven"
            _Repairer(target, Probe(runtime, job.runtime, job.options), report).run(model, apply)
    except (RunFailure, UnverifiedError) as obstacle:
        if outcome["status"] == "failed":
            raise UnverifiedError(
                f"{name} fails, and no repair can be checked: {obstacle}"
            ) from None
        lack = "onnxruntime gives no values to compare with: " * isinstance(obstacle, RunFailure)
        remarks.append(f"The result was {outcome['status']} on {name}: {lack}{obstacle}.")
        return
    outcome["status"] = "passed"
    for repair in outcome["repairs"]:
        remarks.append("Repaired by {rule} ({nodes} alike): {fault}.".format(**repair))
    held = "" if with_fixed_draws(model) is model else " with its random numbers held still"
    remarks.append(f"The result was run on {name}{held}, and is right there.")


@dataclass(frozen=True)
class _Repairer:
    target: Target
    probe: Probe
    report: Report

    def run(self, model: StoredModel, apply: Apply) -> None:
        name = self.probe.runtime.name
        for rounds in range(_MAX_ROUNDS + 1):
            progress.doing(f"running on {name}")
            model = with_lifted(with_fixed_draws(model), sigmoid_outputs(model))
            if (fault := self.probe.model_fault(model)) is None:
                return
            self.report["deployment"]["status"] = "failed"
            cutter = Cutter(model, fault.sample, self.probe.onnxruntime)
            finding = localize(cutter, model, fault, self.probe)
            cures = self._cures(finding, model) if finding and rounds < _MAX_ROUNDS else iter(())
            if (cure := next(cures, None)) is None:
                raise self._error(cutter.program, fault, finding)
            step, nodes = cure
            self.report["deployment"]["repairs"].append(
                _entry(nodes[0]) | {"rule": step.name, "fault": str(finding), "nodes": len(nodes)}
            )
            model = apply(self._lowering(step, nodes))

    def _cures(self, finding: Finding, whole: StoredModel) -> Iterator[tuple[Step, list[Node]]]:
        """Find the lowerings that make the region right, each with the nodes to apply it to."""
        progress.doing(f"trying other forms of {finding.node}")
        region = finding.region
        for step, node in self._forms(finding):
            changed = self._rewritten(region.model, self._lowering(step, [node]), step)
            if changed is None or not _passes(finding, changed):
                continue
            # More is known of sizes in the whole, so there the lowering may decline.
            for nodes in (_alike(copies.program_of(whole), node), [node]):
                if self._rewritten(whole, self._lowering(step, nodes), step):
                    yield step, nodes

    def _rewritten(
        self, stored: StoredModel, target: Target, step: Step | None = None
    ) -> ir.Model | None:
        """Rewrite a copy; give None if the result is illegal, or the step did not fire."""
        model, options = to_ir(stored), replace(self.probe.options, keep=(), opset=None)
        try:
            history, illegal = rewrite(model, target, options, self.probe.onnxruntime)
        except IllegalNodesError:
            return None
        if target.declare:
            target.declare(model)
        return None if illegal or (step and not history.applied[step.name]) else model

    def _forms(self, finding: Finding) -> Iterator[tuple[Step, Node]]:
        """Pair lowerings with nodes: the runtime's own forms first, and weights last."""
        program, nodes = copies.program_of(finding.region.model), finding.region.nodes
        reads = {name for node in nodes for name in node.reads if name in program.static}
        weights = [program.producers[name] for name in sorted(reads) if name in program.producers]
        for suspects in (nodes[::-1][:_MAX_SUSPECTS], weights[:_MAX_SUSPECTS]):
            for step in (step for step in self.target.steps if step.lowers):
                for node in suspects:
                    if node.proto.name not in self.probe.options.keep and _may_match(step, node):
                        yield step, node

    def _lowering(self, step: Step, nodes: Sequence[Node]) -> Target:
        """Make a target that applies the step to these nodes, and legalizes the result."""
        values = {node.writes[0] for node in nodes}

        def is_faulty(node: ir.Node) -> str | None:
            # What replaces a node takes over its names, but is of a later generation.
            is_named = node.outputs[0].name in values and not provenance(node).generation
            return "fails on the runtime" if is_named else None

        others = [step for step in replace(self.target, fallbacks=()).steps if step.lowers]
        objections = [is_faulty, *self.target.objections]
        return replace(self.target, stages=[[step], others], objections=objections)

    def _error(self, program: Program, fault: Fault, finding: Finding | None) -> IllegalNodesError:
        advice, refusal = self.target.advice, "no other form of it does better"
        if fault.kind == Kind.MISPLACED and finding:
            advice = f"Pass --keep {finding.node.proto.name} to leave it there"
        elif (free := free_axes(program)) and self._is_right_pinned(finding):
            shapes = {name: ",".join(map(str, fault.sample[name].shape)) for name in free}
            flags = " ".join(f"--input-shape {name}={shape}" for name, shape in shapes.items())
            advice = f"It is right with fixed sizes, so pin the ones you use, as with {flags}"
        if finding:
            entry = _entry(finding.node) | {"reason": finding.fault.reason, "refusal": refusal}
            self.report["blockers"] = [entry]
        culprit = next(filter(None, map(program.producers.get, fault.values)), "the model")
        where = f"{finding}; {refusal}" if finding else f"{culprit} {fault.reason}"
        return IllegalNodesError(f"target {self.target.name}: {where}. {advice}")

    def _is_right_pinned(self, finding: Finding | None) -> bool:
        if finding is None:
            return False
        region = finding.region.pinned()
        lowered = self._rewritten(region.model, self.target)
        cures = self._cures(replace(finding, region=region), region.model)
        return (lowered is not None and _passes(finding, lowered)) or any(cures)


def _passes(finding: Finding, form: ir.Model) -> bool:
    try:
        return finding.check(read(form), finding.region.sample) is None
    except (RunFailure, UnverifiedError):
        return False


def _entry(node: Node) -> Report:
    return {"node": node.proto.name or node.writes[0], "op": node.op}


def _may_match(step: Step, node: Node) -> bool:
    if not isinstance(step, Rule):
        return True
    return any(matcher.operator[1] == node.op for matcher in Matcher.all_for(step))


def _alike(program: Program, culprit: Node) -> list[Node]:
    """List the culprit, then the nodes that stand among the same operators, as in each layer."""

    def context(node: Node) -> object:
        sources = [source.op if (source := program.producers.get(x)) else "" for x in node.inputs]
        readers = {reader.op for name in node.writes for reader in program.readers.get(name, ())}
        return node.op, *sources, frozenset(readers)

    own = program.producers[culprit.writes[0]]
    wanted = context(own)
    return [own, *(node for node in program.nodes if node is not own and context(node) == wanted)]
