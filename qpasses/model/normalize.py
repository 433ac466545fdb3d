"""Turn a stored model into the one form of IR that rules may assume.

Nodes are sorted, named, and know their opset. Names are unique across subgraphs. Constants are
initializers, and an initializer that is also an input is a default that callers may override.
"""

from __future__ import annotations

from contextlib import ExitStack

import numpy as np
import onnx
import onnx_ir as ir

from qpasses.graph.names import Names
from qpasses.graph.structure import graphs
from qpasses.model.sources import swap_tensors
from qpasses.model.stored import StoredModel
from qpasses.model.tensors import FileTensor

_FIRST_IR_WITH_OVERRIDES = 4
_CONSTANT_TYPES = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


def to_ir(stored: StoredModel) -> ir.Model:
    proto = onnx.ModelProto()
    proto.CopyFrom(stored.proto)  # The IR writes new names through to the tensors' messages.
    model = ir.serde.deserialize_model(proto)

    def on_disk(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        return FileTensor(tensor, stored.folder / tensor.location, tensor.offset or 0, stored.owner)

    for graph in graphs(model.graph):
        swap_tensors(graph, on_disk, ExitStack())
    model.graph.sort()
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    if model.ir_version < _FIRST_IR_WITH_OVERRIDES:
        model.ir_version = _FIRST_IR_WITH_OVERRIDES
        model.graph.inputs[:] = [one for one in model.graph.inputs if not one.is_initializer()]
    _make_names_unique(model.graph)
    for graph in list(graphs(model.graph)):
        _lift_constants(graph)
        for node in graph:
            node.version = model.opset_imports.get(node.domain)
        for value in graph.initializers.values():
            if value.const_value is not None and not value.is_graph_input():
                value.type = ir.TensorType(value.const_value.dtype)
                value.shape = ir.Shape(value.const_value.shape.numpy())
    return model


def _make_names_unique(main: ir.Graph) -> None:
    value_names, node_names = Names([]), Names([])
    for graph in graphs(main):
        values = dict.fromkeys([*graph.inputs, *graph.initializers.values()])
        for node in graph:
            node.name = node_names.claim(node.name, node.op_type)
            values.update(dict.fromkeys(value for value in node.outputs if value.name))
        for value in values:
            value.name = value_names.claim(value.name, "value")


def _lift_constants(graph: ir.Graph) -> None:
    lifted = []
    for node in graph:
        if node.op_type != "Constant" or node.domain or node.outputs[0].is_graph_output():
            continue
        ((form, stated),) = node.attributes.items()
        if form in _CONSTANT_TYPES:
            tensor = ir.Tensor(np.array(stated.value, _CONSTANT_TYPES[form]))
        elif form == "value":
            tensor = stated.value
        else:
            continue
        constant = ir.Value(name=node.outputs[0].name, const_value=tensor)
        graph.register_initializer(constant)
        node.outputs[0].replace_all_uses_with(constant)
        lifted.append(node)
    graph.remove(lifted)
