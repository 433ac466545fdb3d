"""`--last-token`: make a language model compute logits for its last position alone."""

from __future__ import annotations

from copy import deepcopy
from dataclasses import dataclass, replace

import onnx
import onnx_ir as ir
from onnx import helper

from qpasses.base.errors import UsageError
from qpasses.graph.inference.engine import Inference
from qpasses.graph.names import Names
from qpasses.graph.operators import attribute, operand, operator, producer
from qpasses.graph.positions import MATMULS, input_axes
from qpasses.graph.quantization import DEQUANTIZE
from qpasses.graph.structure import defined_in, graphs, is_read_once, use_count
from qpasses.model.normalize import former_names, to_ir
from qpasses.model.stored import StoredModel

_POSITIONS = 1
"""The axis, in `[batch, positions, vocabulary]`."""


def keep_last_token(stored: StoredModel) -> StoredModel:
    """Give the model with logits of shape `[batch, 1, vocabulary]`.

    The last position is picked as early as the values allow, which is ahead of the head's matmul.
    """
    position = logits_position(stored)
    if _positions(stored.proto.graph.output[position]).dim_value == 1:
        return stored
    model = to_ir(stored)
    Inference().infer_model(model)
    if use_count(logits := model.graph.outputs[position]) > 1 or logits.producer() is None:
        raise UsageError(f"--last-token: the model itself reads {logits.name!r}; use --outputs")
    names = Names(value.name for graph in graphs(model.graph) for value in defined_in(graph))
    narrowed = replace(stored, proto=deepcopy(stored.proto))
    _Narrowing(narrowed.proto.graph, names, former_names(model)).output(logits, position)
    return narrowed


def logits_position(stored: StoredModel) -> int:
    """Tell which output holds the logits: the one of three axes, or of several the one so named."""
    outputs = list(stored.proto.graph.output)
    found = [output for output in outputs if len(output.type.tensor_type.shape.dim) == 3]
    if len(found) > 1:
        found = [output for output in found if "logit" in output.name.lower()]
    if len(found) != 1:
        raise UsageError(
            f"--last-token: {stored.label} does not declare one output of logits, "
            "of shape [batch, positions, vocabulary]"
        )
    return outputs.index(found[0])


def _positions(declared: onnx.ValueInfoProto) -> onnx.TensorShapeProto.Dimension:
    return declared.type.tensor_type.shape.dim[_POSITIONS]


@dataclass(frozen=True)
class _Narrowing:
    """Edits one stored graph, guided by the inferred shapes of its IR."""

    graph: onnx.GraphProto
    names: Names
    former_names: dict[str, str]

    def output(self, value: ir.Value, position: int) -> None:
        """Narrow an output of the graph."""
        declared = self.graph.output[position]
        if len(declared.type.tensor_type.shape.dim) > _POSITIONS:
            _positions(declared).dim_value = 1
        self._forget(declared.name)
        source = self._stored(value) if use_count(value) == 1 else None
        if source is None:  # Only in a branch, whose outputs may have any names.
            whole, declared.name = declared.name, self.names.fresh("last")
        elif self._narrow_producer(value):
            return
        else:
            whole = self.names.fresh("all_positions")
            source.output[list(source.output).index(declared.name)] = whole
        self._pick(whole, declared.name, len(self.graph.node))

    def _narrow_producer(self, value: ir.Value) -> bool:
        """Have the value's producer work on the last position alone, if it treats each apart."""
        node, stored = value.producer(), self._stored(value)
        if node is None or stored is None:
            return False
        if operator(node) == "If":
            position = node.outputs.index(value)
            for branch in stored.attribute:
                result = attribute(node, branch.name).outputs[position]
                replace(self, graph=branch.g).output(result, position)
            return True
        if (varying := _inputs_by_position(node)) is None:
            return False
        for position in varying:
            source = operand(node, position)
            goes_on = operator(node) not in MATMULS or producer(source, *DEQUANTIZE)
            if goes_on and is_read_once(source) and self._narrow_producer(source):
                self._forget(stored.input[position])
            else:
                whole, stored.input[position] = stored.input[position], self.names.fresh("last")
                self._pick(whole, stored.input[position], list(self.graph.node).index(stored))
        return True

    def _stored(self, value: ir.Value) -> onnx.NodeProto | None:
        """Find the node of this graph that computes the value."""
        name = self.former_names.get(value.name or "", value.name)
        return next((node for node in self.graph.node if name in node.output), None)

    def _pick(self, whole: str, last: str, place: int) -> None:
        index = helper.make_tensor(
            self.names.fresh("last_index"), onnx.TensorProto.INT64, [1], [-1]
        )
        pick = helper.make_node("Gather", [whole, index.name], [last], axis=_POSITIONS)
        self.graph.node.insert(place, pick)
        self.graph.node.insert(place, helper.make_node("Constant", [], [index.name], value=index))

    def _forget(self, name: str) -> None:
        for declared in [stale for stale in self.graph.value_info if stale.name == name]:
            self.graph.value_info.remove(declared)


def _inputs_by_position(node: ir.Node) -> list[int] | None:
    """List the inputs that have a row for each position. None if the node may mix positions."""
    axes = None if node.op_type == "Reshape" else input_axes(node, _POSITIONS)
    return list(axes) if axes is not None and {*axes.values()} <= {_POSITIONS} else None
