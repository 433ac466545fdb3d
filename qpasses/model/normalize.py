"""Turn a stored model into the one form of IR that rules may assume.

Nodes are sorted, named, and know their opset. Names are unique across subgraphs. Constants are
initializers, and an initializer that is also an input is a default that callers may override.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx
import onnx_ir as ir
from onnx import TensorProto

from qpasses.base.errors import InvalidModelError
from qpasses.graph.names import Names
from qpasses.graph.structure import graphs
from qpasses.model import unsupported_fields
from qpasses.model.graph_check import check
from qpasses.model.protos import bodies
from qpasses.model.sources import converting, swap_tensors
from qpasses.model.stored import StoredModel, blaming
from qpasses.model.tensors import EmbeddedTensor, FileTensor
from qpasses.ops import MICROSOFT

FIRST_IR_WITH_OVERRIDES = 4
_STORED = "qpasses.stored"
_FORMER_NAMES = "qpasses.former_names"
_CONSTANT_TYPES = {
    "value_float": TensorProto.FLOAT,
    "value_floats": TensorProto.FLOAT,
    "value_int": TensorProto.INT64,
    "value_ints": TensorProto.INT64,
}


def to_ir(stored: StoredModel) -> ir.Model:
    is_sorted = check(stored)
    with blaming(stored.label), converting():
        model = ir.serde.deserialize_model(_prepared(stored.proto))
    model.meta[_STORED] = stored.proto
    if not is_sorted:
        model.graph.sort()
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    if model.ir_version < FIRST_IR_WITH_OVERRIDES:
        model.ir_version = FIRST_IR_WITH_OVERRIDES
        model.graph.inputs[:] = [
            value for value in model.graph.inputs if not value.is_initializer()
        ]
    every_graph = list(graphs(model.graph))
    model.meta[_FORMER_NAMES] = _name_uniquely(every_graph)
    for graph in every_graph:
        swap_tensors(graph, lambda tensor: _readable(tensor, stored))
        for node in graph:
            if node.domain == MICROSOFT:
                model.opset_imports.setdefault(MICROSOFT, 1)  # As onnxruntime does.
            node.version = model.opset_imports.get(node.domain)
    return model


def as_stored(model: ir.Model) -> onnx.ModelProto:
    """Give what `to_ir` made the model of, with all that it left out. Do not change it."""
    proto: onnx.ModelProto = model.meta[_STORED]
    return proto


def _prepared(original: onnx.ModelProto) -> onnx.ModelProto:
    """Copy the model, as the IR writes through to it, and make the changes cheaper here."""
    if original.training_info:
        raise InvalidModelError("it holds training graphs; export it for inference")
    proto = onnx.ModelProto()
    proto.CopyFrom(original)
    for graph in bodies(proto.graph):
        assert isinstance(graph, onnx.GraphProto)
        _lift_constants(graph)
        _drop_declarations(graph)
        unsupported_fields.stow(graph)
    for body in bodies(*proto.functions):
        unsupported_fields.stow(body)
    return proto


def _lift_constants(graph: onnx.GraphProto) -> None:
    outputs = {declared.name for declared in graph.output}
    lifted = {
        node.output[0]
        for node in graph.node[:]
        if node.op_type == "Constant" and node.output[0] not in outputs and _lift(node, graph)
    }
    if lifted:
        graph.node.sort(key=lambda node: node.op_type == "Constant" and node.output[0] in lifted)
        del graph.node[-len(lifted) :]


def _lift(constant: onnx.NodeProto, graph: onnx.GraphProto) -> bool:
    if constant.domain not in ("", "ai.onnx") or not (name := constant.output[0]):
        return False
    (stated,) = constant.attribute
    if stated.name == "value":
        graph.initializer.append(stated.t)
        graph.initializer[-1].name = name
    elif stated.name == "sparse_value":
        graph.sparse_initializer.append(stated.sparse_tensor)
        graph.sparse_initializer[-1].values.name = name
    elif data_type := _CONSTANT_TYPES.get(stated.name):
        given = onnx.helper.get_attribute_value(stated)
        dims, values = ([len(given)], given) if isinstance(given, list) else ([], [given])
        graph.initializer.append(onnx.helper.make_tensor(name, data_type, dims, values))
    else:
        return False
    return True


def _drop_declarations(graph: onnx.GraphProto) -> None:
    """Drop the value_info that will be inferred afresh, as it may be stale. Keep its notes."""
    if not graph.value_info:
        return
    inferred = {tensor.name for tensor in graph.initializer}
    for node in graph.node[:]:
        if not node.domain:
            inferred.update(node.output[:])
    for declared in graph.value_info[:]:
        if declared.name in inferred and (declared.doc_string or declared.metadata_props):
            inferred.remove(declared.name)
    kept = [declared for declared in graph.value_info[:] if declared.name not in inferred]
    graph.ClearField("value_info")
    graph.value_info.extend(kept)


def _readable(tensor: ir.TensorProtocol, stored: StoredModel) -> ir.TensorProtocol:
    if isinstance(tensor, ir.serde.TensorProtoTensor):
        return EmbeddedTensor(tensor.raw)
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor
    if unsupported_fields.is_sparse(tensor):
        return unsupported_fields.densified_on_demand(tensor)
    return FileTensor(tensor, stored.folder / tensor.location, tensor.offset or 0, stored.owner)


def former_names(model: ir.Model) -> dict[str, str]:
    """Give what the values that `to_ir` renamed are called in the file."""
    return dict(model.meta[_FORMER_NAMES])


def _name_uniquely(every_graph: Sequence[ir.Graph]) -> dict[str, str]:
    nodes = [node for graph in every_graph for node in graph]
    values: dict[ir.Value, None] = {}
    for graph in every_graph:
        computed = (value for node in graph for value in node.outputs if value.name)
        values |= dict.fromkeys([*graph.inputs, *graph.initializers.values(), *computed])
    _rename_repeats(nodes)
    return _rename_repeats(list(values))


def _rename_repeats(things: Sequence[ir.Node | ir.Value]) -> dict[str, str]:
    """Give each repeat of a name one that nothing had; return the former names."""
    names, seen = Names(thing.name for thing in things), set[str | None]()
    former = {}
    for thing in things:
        if not thing.name and isinstance(thing, ir.Node):
            thing.name = names.fresh(thing.op_type)
        elif thing.name in seen:
            repeated = thing.name or "value"
            thing.name = fresh = names.fresh(repeated)
            former[fresh] = repeated
        seen.add(thing.name)
    return former
