"""Cut a part out of a model, as a model of its own with the values that reach it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from qpasses.graph.inference.engine import Inference
from qpasses.graph.sizes import dims, rank
from qpasses.model.normalize import to_ir
from qpasses.model.stored import StoredModel
from qpasses.runtime import copies, tensors
from qpasses.runtime.client import Runtime
from qpasses.runtime.messages import Sample
from qpasses.runtime.program import Node

_SIZE_TYPES = (ir.DataType.INT64, ir.DataType.BOOL)


@dataclass(frozen=True)
class Region:
    model: StoredModel
    sample: Sample
    nodes: Sequence[Node]
    """Those of the whole model that it was cut for. It also holds what gives their constants."""

    def pinned(self) -> Region:
        """Give the region with the sizes of its sample."""
        proto = onnx.ModelProto()
        proto.CopyFrom(self.model.proto)
        for declared in proto.graph.input:
            declared.type.CopyFrom(tensors.type_of([self.sample[declared.name]], shaped=True))
        return replace(self, model=replace(self.model, proto=proto))


class Cutter:
    """Cuts regions out of one model, for one sample."""

    def __init__(self, stored: StoredModel, sample: Sample, onnxruntime: Runtime) -> None:
        self._stored, self._sample, self._onnxruntime = stored, sample, onnxruntime
        program = copies.program_of(stored)
        self.program = program.freezing(program.defaults)
        model = to_ir(stored)
        Inference().infer_model(model)
        self._facts = ir.convenience.create_value_mapping(model.graph)
        """By name, each value with its inferred type and shape."""
        self.nodes = [node for node in self.program.nodes if self._is_cut(node.writes[0])]
        """Those that compute activations, in order."""

    def cut(self, nodes: Sequence[Node]) -> Region:
        """Cut out the nodes, with the arithmetic on sizes that they need. Raises RunFailure."""
        program = self.program
        written = {name for node in nodes for name in node.writes}
        members = program.ancestry(written, self._is_cut)
        inside, leaves = set(members), program.leaves(members)
        results = [
            name
            for node in nodes
            for name in node.writes
            if name in program.outputs or not inside.issuperset(program.readers.get(name, ()))
        ]
        inner = [name for name in leaves if name not in self._sample]
        exact = copies.with_float_blocks(program.giving(dict.fromkeys(inner + results)))
        (values,) = self._onnxruntime.run(exact, [self._sample])
        sample = {name: (dict(self._sample) | values)[name] for name in leaves}
        types = {
            name: program.inputs.get(name) or self._type(name, sample[name]) for name in leaves
        }
        proto = program.piece(members, types, results)
        hinted = written.difference(results)  # A runtime may need what the model declares.
        proto.graph.value_info.extend(v for v in program.graph.value_info if v.name in hinted)
        for declared in proto.graph.output:
            declared.type.CopyFrom(tensors.type_of([values[declared.name]]))
        model = replace(self._stored, proto=proto, size=proto.ByteSize(), path=None)
        return Region(model, sample, members)

    def _is_cut(self, name: str) -> bool:
        """Tell whether a region may begin or end at the value.

        Runtimes follow sizes through the graph as they load it, so those must not become inputs.
        """
        if name in self.program.static:
            return False
        fact = self._facts.get(name)
        if fact is None or not isinstance(fact.type, ir.TensorType):
            return name in self.program.outputs
        is_short_list = fact.dtype == ir.DataType.INT32 and (rank(fact) or 0) <= 1
        return name in self.program.outputs or not (is_short_list or fact.dtype in _SIZE_TYPES)

    def _type(self, name: str, value: Any) -> onnx.TypeProto:
        """Declare an inner value, with its free sizes left free."""
        if not isinstance(value, np.ndarray):
            return tensors.type_of([value])
        inferred = dims(self._facts.get(name)) or [None] * value.ndim
        shape = [
            size if isinstance(known, int) else f"size_{size}"
            for size, known in zip(value.shape, inferred, strict=True)
        ]
        return onnx.helper.make_tensor_type_proto(tensors.element_type(value), shape)
