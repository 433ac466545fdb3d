"""Run a whole program, or any of its nodes, by whatever can."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx

from qpasses.execution import tensors
from qpasses.execution.program import Node, Program
from qpasses.runtime.client import Runtime, Session
from qpasses.runtime.messages import Cause, RunFailure, Sample

Values: TypeAlias = dict[str, list[Any]]
"""By name, what a value holds in each sample."""

Stuck: TypeAlias = Callable[[Node, Values, RunFailure], Values]
"""Gives the outputs of a node that nothing can run, or raises."""

LOOP_SECONDS = 10.0
"""How long one run of a model with a Loop may take, plus a second for each million weights."""
_FEW_WEIGHTS = 1 << 18
_THREAD_DEPENDENT = "DynamicQuantizeLSTM"
"""This kernel quantizes each thread's share of the batch apart, so a piece gets one thread."""
_SLOW_UNPACKED = "MatMulNBits"


def session(program: Program, runtime: Runtime, optimize: bool = False) -> Session:
    model = program.model.SerializeToString()
    pack = _SLOW_UNPACKED in program.operators
    return runtime.session(model, program.folder, optimize=optimize, pack=pack, **_limits(program))


def run_whole(
    program: Program, samples: Sequence[Sample], runtime: Runtime, optimize: bool = False
) -> Values:
    with session(program, runtime, optimize) as loaded:
        return by_name(loaded.run([fed_to(program, sample) for sample in samples]))


def try_whole(
    program: Program, samples: Sequence[Sample], runtime: Runtime, optimize: bool = False
) -> Values | RunFailure:
    try:
        return run_whole(program, samples, runtime, optimize)
    except RunFailure as failure:
        return failure


def fed_to(program: Program, sample: Sample) -> Sample:
    return {name: value for name, value in sample.items() if name in program.inputs}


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
    is_foreign: bool = False
    """The runtime is not onnxruntime. It is told the shape of every input, and gets no help."""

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
        folder, limits = self.program.folder, _limits(self.program)
        if self.is_foreign:
            return [self.runtime.run(_shaped(model, one), [one], folder)[0] for one in samples]
        operators = {node.op_type for node in model.graph.node}
        if pack := _SLOW_UNPACKED in operators:
            _keep_floats_unpacked(model.graph)
        serial = _THREAD_DEPENDENT in operators
        data = model.SerializeToString()
        return self.runtime.run(data, samples, folder, pack=pack, serial=serial, **limits)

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
        if lacks_kernel and node.definition.reference and not self.is_foreign:
            return self._run_described(node, feeds, wanted, stuck)
        if lacks_kernel and not node.bodies and not self.is_foreign:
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


def _limits(program: Program) -> dict[str, Any]:
    """So that a small file can neither loop for ever nor ask for gigabytes."""
    seconds = LOOP_SECONDS + program.weights / 1e6 if "Loop" in program.operators else None
    return {"seconds": seconds, "capped": program.outermost.weights < _FEW_WEIGHTS}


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


def _shaped(model: onnx.ModelProto, sample: Sample) -> bytes:
    for declared in model.graph.input:
        declared.type.CopyFrom(tensors.type_of([sample[declared.name]], shaped=True))
    return model.SerializeToString()


def _keep_floats_unpacked(graph: onnx.GraphProto) -> None:
    """A packed weight is summed in another order; one that may be overridden is not packed."""
    weights = {name for node in graph.node if node.op_type != _SLOW_UNPACKED for name in node.input}
    for tensor in graph.initializer:
        if tensor.name in weights and len(tensor.dims) > 1:
            declared = onnx.helper.make_tensor_value_info(
                tensor.name, tensor.data_type, tensor.dims
            )
            graph.input.append(declared)
