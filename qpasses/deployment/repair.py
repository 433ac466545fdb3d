"""Try the other forms of a region that a runtime gets wrong, until the whole model is right."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import TypeAlias

import onnx_ir as ir

from qpasses import progress
from qpasses.deployment.localize import Finding, localize
from qpasses.deployment.probe import Fault, Kind, Probe
from qpasses.deployment.regions import Cutter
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
from qpasses.runtime.messages import Cause, RunFailure, Sample
from qpasses.samples.given import GivenSamples
from qpasses.validation.baseline import observe, samples_for

_MAX_ROUNDS = 20
_MAX_SUSPECTS = 24
_MAX_SAMPLES = 2
"""Of the caller's, and as many generated ones."""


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
            _Repairer(target, Probe(runtime, job.runtime, job.options), report).run(model, apply)
    except UnverifiedError as obstacle:
        if outcome["repairs"]:
            raise  # The runtime has shown a fault, and nothing shows that it is gone.
        remarks.append(f"The result was not run on {name}: {obstacle}.")
        return
    outcome["status"] = "passed"
    for repair in outcome["repairs"]:
        remarks.append("Repaired by {rule} ({nodes} alike): {fault}.".format(**repair))
    remarks.append(f"The result was run on {name}, and is right there.")


@dataclass(frozen=True)
class _Repairer:
    target: Target
    probe: Probe
    report: Report

    def run(self, model: StoredModel, apply: Apply) -> None:
        name = self.probe.runtime.name
        given, generated = self._samples(model)
        for rounds in range(_MAX_ROUNDS + 1):
            progress.doing(f"running on {name}")
            if (fault := self.probe.fault(model, given, generated)) is None:
                return
            cutter = Cutter(model, fault.sample, self.probe.onnxruntime)
            finding = localize(cutter, model, fault, self.probe)
            cure = self._cure(finding) if finding and rounds < _MAX_ROUNDS else None
            if finding is None or cure is None:
                raise self._error(cutter.program, fault, finding)
            step, node = cure
            values = _alike(cutter.program, node)
            entry = {"node": node.proto.name or node.writes[0], "op": node.op, "rule": step.name}
            self.report["deployment"]["repairs"].append(
                entry | {"fault": str(finding), "nodes": len(values)}
            )
            model = apply(self._lowering(step, values))

    def _samples(self, model: StoredModel) -> tuple[list[Sample], list[Sample]]:
        """Give some of the caller's samples, and generated ones, which have other sizes."""
        options, onnxruntime = self.probe.options, self.probe.onnxruntime
        program = copies.program_of(model)
        given = list(islice(GivenSamples(options.inputs, program), _MAX_SAMPLES))
        generated = []
        if not given or _free_inputs(program):
            with contextlib.suppress(UnverifiedError):
                generated = samples_for(model, replace(options, inputs=()), onnxruntime)
        # These runtimes take a default for a constant.
        given, generated = (
            [{k: v for k, v in sample.items() if k not in program.defaults} for sample in samples]
            for samples in (given, generated[:_MAX_SAMPLES])
        )
        failure = None
        for extra in (generated, []):
            try:
                if given or extra:
                    observe(model, program.outputs, given + extra, onnxruntime)
                    return given, extra
            except RunFailure as error:
                failure = error
        if failure and failure.cause != Cause.INPUTS:
            raise UnverifiedError(f"onnxruntime gives no values to compare with: {failure}")
        raise UnverifiedError("no generated input suits the model; pass --inputs")

    def _cure(self, finding: Finding) -> tuple[Step, Node] | None:
        """Find a lowering and a node, such that the region is right once the one is applied."""
        progress.doing(f"trying other forms of {finding.node}")
        region, options = finding.region, replace(self.probe.options, keep=(), opset=None)
        for step, node in self._forms(finding):
            model = to_ir(region.model)
            with contextlib.suppress(IllegalNodesError, RunFailure, UnverifiedError):
                target = self._lowering(step, node.all_writes())
                history, illegal = rewrite(model, target, options, self.probe.onnxruntime)
                fired = history.applied[step.name] and not illegal
                if fired and not finding.check(read(model), region.sample):
                    return step, node
        return None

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

    def _lowering(self, step: Step, values: Collection[str]) -> Target:
        """Make a target that applies the step to these values' nodes, and legalizes the result."""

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
        elif (free := _free_inputs(program)) and self._is_right_pinned(finding):
            shapes = {name: ",".join(map(str, fault.sample[name].shape)) for name in free}
            flags = " ".join(f"--input-shape {name}={shape}" for name, shape in shapes.items())
            advice = f"It is right with fixed sizes, so pin the ones you use, as with {flags}"
        self.report["deployment"]["status"] = "failed"
        if finding:
            node = finding.node
            entry = {"node": node.proto.name or node.writes[0], "op": node.op}
            self.report["blockers"] = [entry | {"reason": finding.fault.reason, "refusal": refusal}]
        where = f"{finding}; {refusal}" if finding else f"the model {fault.reason}"
        return IllegalNodesError(f"target {self.target.name}: {where}. {advice}")

    def _is_right_pinned(self, finding: Finding | None) -> bool:
        if finding is None:
            return False
        region, options = finding.region.pinned(), replace(self.probe.options, keep=(), opset=None)
        model = to_ir(region.model)
        with contextlib.suppress(IllegalNodesError, RunFailure, UnverifiedError):
            _, illegal = rewrite(model, self.target, options, self.probe.onnxruntime)
            return not illegal and not finding.check(read(model), region.sample)
        return False


def _free_inputs(program: Program) -> list[str]:
    return [
        name
        for name, declared in program.inputs.items()
        if name not in program.defaults and declared.HasField("tensor_type")
        if not declared.tensor_type.HasField("shape")
        or any(size.dim_value <= 0 for size in declared.tensor_type.shape.dim)
    ]


def _may_match(step: Step, node: Node) -> bool:
    if not isinstance(step, Rule) or node.bodies:
        return True
    return any(matcher.operator[1] == node.op for matcher in Matcher.all_for(step))


def _alike(program: Program, culprit: Node) -> Sequence[str]:
    """Name the results of the nodes that stand among the same operators, as in each layer."""

    def context(node: Node) -> Hashable:
        sources = [source.op if (source := program.producers.get(x)) else "" for x in node.inputs]
        readers = {reader.op for name in node.writes for reader in program.readers.get(name, ())}
        return node.op, *sources, frozenset(readers)

    wanted = context(program.producers[culprit.writes[0]])
    return [name for node in program.nodes if context(node) == wanted for name in node.all_writes()]
