"""Try the other forms of a region that a runtime gets wrong, until the whole model is right."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from math import inf

import onnx_ir as ir

from qpasses.base import progress
from qpasses.base.errors import IllegalNodesError, UnverifiedError
from qpasses.base.options import Options
from qpasses.commands.outcome import Outcome, Proof
from qpasses.commands.pipeline import Pipeline, reporting
from qpasses.model.normalize import to_ir
from qpasses.model.stored import StoredModel, read
from qpasses.report.data import Report
from qpasses.rewrite.manager import rewrite
from qpasses.rewrite.pattern import Matcher
from qpasses.rewrite.provenance import provenance
from qpasses.rewrite.steps import Rule, Step
from qpasses.rewrite.target import Target
from qpasses.runtime import copies
from qpasses.runtime.messages import RunFailure
from qpasses.runtime.program import Node, Program
from qpasses.samples.declared import free_axes
from qpasses.validation.deployment.comparable import (
    comparable,
    with_fixed_draws,
)
from qpasses.validation.deployment.localize import Culprit, localize
from qpasses.validation.deployment.probe import Fault, Kind, Probe, probing
from qpasses.validation.deployment.regions import Cutter

_MAX_ROUNDS = 20
_MAX_SUSPECTS = 24


def proven(outcome: Outcome, target: Target, options: Options, pipeline: Pipeline) -> Outcome:
    """Repair the model until the target's runtime computes it correctly.

    Raises IllegalNodesError for a fault that no form cures. Where the runtime cannot be asked, a
    remark says why.
    """
    name = target.runtime or ""
    outcome = replace(outcome, proof=Proof(name))
    if not options.verify:
        return outcome.saying(f"The result was not run on {name}, since validation is off.")
    with ExitStack() as stack:
        try:
            probe = stack.enter_context(probing(name, pipeline.job.runtime, options))
        except UnverifiedError as obstacle:
            return outcome.saying(f"The result was not run on {name}: {obstacle}.")
        return _Repairer(target, probe, pipeline).run(outcome)


@dataclass(frozen=True)
class _Repairer:
    target: Target
    probe: Probe
    pipeline: Pipeline

    def run(self, outcome: Outcome) -> Outcome:
        name, repairs, fault = self.probe.runtime.name, list[Report](), None
        try:
            while True:
                progress.doing(f"running on {name}")
                if (found := self.probe.model_fault(model := comparable(outcome.model))) is None:
                    return self._passed(replace(outcome, proof=Proof(name, "passed", repairs)))
                fault, outcome = found, replace(outcome, proof=Proof(name, "failed", repairs))
                cutter = Cutter(model, fault.sample, self.probe.onnxruntime)
                culprit = localize(cutter, model, fault, self.probe)
                may_go_on = culprit and len(repairs) < _MAX_ROUNDS
                if not (cure := culprit and may_go_on and next(self._cures(culprit, model), None)):
                    raise self._error(outcome, cutter.program, fault, culprit)
                step, nodes = cure
                entry = {"rule": step.name, "fault": str(culprit), "nodes": len(nodes)}
                repairs.append(_entry(nodes[0]) | entry)
                lowering = self._lowering(step, nodes)
                outcome = self.pipeline.lower(outcome, lowering, self.probe.options)
        except (RunFailure, UnverifiedError) as obstacle:
            if fault:
                with reporting(outcome):
                    message = f"{name} fails, and no repair can be checked: {obstacle}"
                    raise UnverifiedError(message) from None
            lack = "onnxruntime gives no values to compare with: " * isinstance(
                obstacle, RunFailure
            )
            outcome = replace(outcome, proof=Proof(name, "not proven"))
            return outcome.saying(f"The result was not proven on {name}: {lack}{obstacle}.")

    def _passed(self, outcome: Outcome) -> Outcome:
        """Say so; and how far off the runtime's default settings are, if those give up bits."""
        proof, model = outcome.proof, outcome.model
        assert proof is not None
        repaired = (
            "Repaired by {rule} ({nodes} alike): {fault}.".format(**r) for r in proof.repairs
        )
        held = "" if with_fixed_draws(model) is model else " with its random numbers held still"
        remark = f"The result was run on {proof.runtime}{held}, and is right there."
        remark += self.probe.extent(comparable(model))
        if self.probe.runtime.backend.has_lossy_defaults:
            try:
                distance = self.probe.distance_as_deployed(comparable(model))
            except RunFailure as failure:
                remark += f" With its default settings it does not run: {failure}."
            else:
                proof = replace(proof, distance_as_deployed=distance if distance < inf else None)
                remark += f" With its default settings, on this CPU, it is {distance:.2%} off."
        return replace(outcome, proof=proof).saying(*repaired, remark)

    def _cures(self, culprit: Culprit, whole: StoredModel) -> Iterator[tuple[Step, list[Node]]]:
        """Find the lowerings that make the region right, each with the nodes to apply it to."""
        progress.doing(f"trying other forms of {culprit.node}")
        region = culprit.region
        for step, node in self._forms(culprit):
            changed = self._rewritten(region.model, self._lowering(step, [node]), step)
            if changed is None or not _passes(culprit, changed):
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

    def _forms(self, culprit: Culprit) -> Iterator[tuple[Step, Node]]:
        """Pair lowerings with nodes: the runtime's own forms first, and weights last."""
        program, nodes = copies.program_of(culprit.region.model), culprit.region.nodes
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

    def _error(
        self, outcome: Outcome, program: Program, fault: Fault, culprit: Culprit | None
    ) -> IllegalNodesError:
        advice, refusal = self.target.advice, "no other form of it does better"
        if fault.kind == Kind.MISPLACED and culprit:
            advice = f"Pass --keep {culprit.node.proto.name} to leave it there"
        elif (free := free_axes(program)) and self._is_right_pinned(culprit):
            shapes = {name: ",".join(map(str, fault.sample[name].shape)) for name in free}
            flags = " ".join(f"--input-shape {name}={shape}" for name, shape in shapes.items())
            advice = f"It is right with fixed sizes, so pin the ones you use, as with {flags}"
        if culprit:
            entry = _entry(culprit.node) | {"reason": culprit.fault.reason, "refusal": refusal}
            outcome = replace(outcome, blockers=[entry])
        node = next(filter(None, map(program.producers.get, fault.values)), "the model")
        where = f"{culprit}; {refusal}" if culprit else f"{node} {fault.reason}"
        error = IllegalNodesError(f"target {self.target.name}: {where}. {advice}")
        error.report = outcome.to_report()
        return error

    def _is_right_pinned(self, culprit: Culprit | None) -> bool:
        if culprit is None:
            return False
        region = culprit.region.pinned()
        lowered = self._rewritten(region.model, self.target)
        cures = self._cures(replace(culprit, region=region), region.model)
        return (lowered is not None and _passes(culprit, lowered)) or any(cures)


def _passes(culprit: Culprit, form: ir.Model) -> bool:
    try:
        return culprit.check(read(form), culprit.region.sample) is None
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
