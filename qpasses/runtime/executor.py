"""Run any of a program's nodes, by whatever can."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx

from qpasses.runtime import tensors
from qpasses.runtime.client import Runtime
from qpasses.runtime.messages import Cause, RunFailure, Sample
from qpasses.runtime.program import Node, Program

Values: TypeAlias = dict[str, list[Any]]
"""By name, what a value holds in each sample."""

Stuck: TypeAlias = Callable[[Node, Values, RunFailure], Values]
"""Gives the outputs of a node that nothing can run, or raises."""


def by_name(samples: Sequence[Sample]) -> Values:
    return {name: [sample[name] for sample in samples] for name in samples[0]}


def by_sample(values: Values, count: int) -> list[Sample]:
    return [{name: arrays[at] for name, arrays in values.items()} for at in range(count)]


@dataclass(frozen=True)
class Executor:
    """Runs pieces of a program on onnxruntime, and on onnx.reference where only that can."""

    program: Program
    runtime: Runtime
    count: int
    """Of samples."""
    holds: bool = False
    """Large results stay in the child."""

    def run(
        self,
        nodes: Sequence[Node],
        feeds: Values,
        wanted: Collection[str],
        stuck: Stuck | None = None,
    ) -> Values:
        """Compute `wanted`. Where a node writes a value that is also fed, readers get the fed one.

        With `stuck`, a piece that fails is halved until the node at fault stands alone.
        """
        try:
            return self._run_piece(nodes, feeds, wanted, self._run_model)
        except RunFailure as failure:
            if stuck is None or failure.cause == Cause.LIMIT:
                raise
            statics = [name for name in wanted if name in self.program.static]
            nodes = nodes or self.program.ancestry(statics, lambda _: True)
            if not nodes:
                return {name: [self.program.array(name)] * self.count for name in wanted}
            if len(nodes) > 1:
                return self._run_halves(nodes, feeds, wanted, stuck)
            return self._run_alone(nodes[0], feeds, wanted, stuck, failure)

    def _run_model(self, model: onnx.ModelProto, samples: list[Sample]) -> list[dict[str, Any]]:
        runtime, whole = self.runtime, self.program
        if not runtime.is_onnxruntime:  # The others must be told the shape of every input.
            shaped = (Program.of(_shaped(model, sample), whole.folder) for sample in samples)
            return [runtime.run(piece, [s])[0] for piece, s in zip(shaped, samples, strict=True)]
        if "MatMulNBits" in whole.operators:
            _keep_floats_unpacked(model.graph)
        with runtime.load(Program.of(model, whole.folder, whole)) as session:
            return session.run_all(samples, self.holds)

    def _run_piece(
        self,
        nodes: Sequence[Node],
        feeds: Values,
        wanted: Collection[str],
        run: Callable[[onnx.ModelProto, list[Sample]], list[dict[str, Any]]],
    ) -> Values:
        shaped = any(node.bodies for node in nodes)  # A Scan must be able to infer its outputs.
        types = {name: tensors.type_of(arrays, shaped) for name, arrays in feeds.items()}
        model = self.program.piece(nodes, types, wanted)
        renamed = _rename_fed_outputs(model.graph, feeds)
        inputs = {one.name: feeds[one.name] for one in model.graph.input}
        results = by_name(run(model, by_sample(inputs, self.count)))
        return {name: results[renamed.get(name, name)] for name in wanted}

    def _run_halves(
        self, nodes: Sequence[Node], feeds: Values, wanted: Collection[str], stuck: Stuck
    ) -> Values:
        early, late = nodes[: len(nodes) // 2], nodes[len(nodes) // 2 :]
        needed = {*wanted, *(name for node in late for name in node.reads)}
        handed = [name for node in early for name in node.writes if name in needed]
        first = self.run(early, feeds, handed, stuck) if handed else {}
        rest = [name for name in wanted if name not in first]
        second = self.run(late, first | feeds, rest, stuck) if rest else {}
        return {name: (first | second)[name] for name in wanted}

    def _run_alone(
        self, node: Node, feeds: Values, wanted: Collection[str], stuck: Stuck, failure: RunFailure
    ) -> Values:
        program = self.program
        needed = dict.fromkeys([*node.reads, *(one for one in wanted if one not in node.writes)])
        derived = [one for one in needed if one in program.static and one in program.producers]
        if derived := [one for one in derived if one not in feeds]:  # The fault may lie in these.
            for name in derived:
                feeds = feeds | self.run([program.producers[name]], feeds, [name], stuck)
            return self.run([node], feeds, wanted, stuck)
        # Quantized kernels find out only as they run that they lack a form; others blame inputs.
        lacks_kernel = failure.cause != Cause.INPUTS or bool(
            node.definition.quantized or node.definition.result
        )
        lacks_kernel &= self.runtime.is_onnxruntime  # Another runtime is itself on trial.
        feeds = {name: self.runtime.fetch(feeds[name]) for name in needed if name in feeds}
        if lacks_kernel and node.definition.reference:
            return self._run_described(node, feeds, wanted, stuck)
        if lacks_kernel and not node.bodies:
            try:
                return self._run_piece([node], feeds, wanted, self._run_reference)
            except RunFailure:
                pass
        results = feeds | stuck(node, feeds, failure)
        return {name: results[name] for name in wanted}

    def _run_described(
        self, node: Node, feeds: Values, wanted: Collection[str], stuck: Stuck
    ) -> Values:
        """Run the numpy function that came with the operator's description."""
        reference = node.definition.reference
        assert reference is not None
        stored = [name for name in (*node.reads, *wanted) if name in self.program.constants]
        values = {name: [self.program.array(name)] * self.count for name in stored} | feeds
        attributes = {name: node.attribute(name) for name in node.definition.attributes}
        try:
            results = [
                reference(*(sample.get(name) for name in node.inputs), **attributes)
                for sample in by_sample(values, self.count)
            ]
        except Exception as error:
            values |= stuck(node, feeds, RunFailure(f"its reference raised {error!r}"))
        else:
            rows = (result if isinstance(result, tuple | list) else [result] for result in results)
            values |= by_name(
                [dict(zip(node.proto.output, map(np.asarray, row), strict=False)) for row in rows]
            )
        return {name: values[name] for name in wanted}

    def _run_reference(self, model: onnx.ModelProto, samples: list[Sample]) -> list[dict[str, Any]]:
        from onnx.reference import ReferenceEvaluator

        names = [one.name for one in model.graph.output]
        try:
            with warnings.catch_warnings(action="ignore"):
                evaluator = ReferenceEvaluator(self_contained(model, self.program))
                results = [evaluator.run(None, dict(sample)) for sample in samples]
        except Exception as error:
            raise RunFailure(str(error)) from error
        return [
            {
                name: value if isinstance(value, list) else np.asarray(value)
                for name, value in zip(names, result, strict=True)
            }
            for result in results
        ]


def self_contained(model: onnx.ModelProto, program: Program) -> onnx.ModelProto:
    """A piece of the program, changed to hold its own weights."""
    for tensor in model.graph.initializer:
        if (inlined := tensors.inline(tensor, program.folder)) is not tensor:
            tensor.CopyFrom(inlined)
    return model


def _rename_fed_outputs(graph: onnx.GraphProto, fed: Collection[str]) -> dict[str, str]:
    renamed = {}
    for node in graph.node:
        for position, name in enumerate(node.output):
            if name in fed:
                node.output[position] = renamed[name] = f"{name} (computed)"
                node.name = renamed[name]  # tract refuses a node with the name of an input.
    for output in graph.output:
        output.name = renamed.get(output.name, output.name)
    return renamed


def _shaped(model: onnx.ModelProto, sample: Sample) -> onnx.ModelProto:
    for declared in model.graph.input:
        declared.type.CopyFrom(tensors.type_of([sample[declared.name]], shaped=True))
    return model


def _keep_floats_unpacked(graph: onnx.GraphProto) -> None:
    """Declare as inputs the weights beside a MatMulNBits, which must be packed to be quick.

    A packed weight is summed in another order, and one that may be overridden is not packed.
    """
    others = [node for node in graph.node if node.op_type != "MatMulNBits"]
    weights = {name for node in others for name in node.input if len(others) < len(graph.node)}
    for tensor in graph.initializer:
        if tensor.name in weights and len(tensor.dims) > 1:
            declared = onnx.helper.make_tensor_value_info(
                tensor.name, tensor.data_type, tensor.dims
            )
            graph.input.append(declared)
