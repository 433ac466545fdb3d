"""ONNX's own inference for one node, remembered across the many nodes that look alike."""

from __future__ import annotations

from collections.abc import Hashable

import onnx
import onnx_ir as ir

from qpasses.graph.constants import Const
from qpasses.graph.contents import MAX_ELEMENTS
from qpasses.graph.operators import Signature
from qpasses.graph.sizes import dims
from qpasses.ops import Fact


class SchemaInference:
    def __init__(self) -> None:
        self._known: dict[Hashable, list[Fact]] = {}

    def infer(self, node: ir.Node, signature: Signature) -> list[Fact]:
        question = (
            node.op_type,
            node.version,
            len(node.outputs),
            tuple((name, repr(stated.value)) for name, stated in node.attributes.items()),
            tuple(map(_input_key, node.inputs)),
        )
        if question not in self._known:
            self._known[question] = _ask_onnx(node, signature) or _types_alone(node, signature)
        return self._known[question]


def _shape_operand(value: ir.Value) -> Const | None:
    """A constant short enough to be a shape, axes or scales, whose data inference may read."""
    constant = Const.of(value)
    readable = constant and len(constant.shape) <= 1 and constant.size <= MAX_ELEMENTS
    return constant if readable else None


def _input_key(value: ir.Value | None) -> Hashable:
    if value is None:
        return None
    constant = _shape_operand(value)
    data = constant.array.tobytes() if constant else None
    return type(value.type).__name__, value.dtype, dims(value), data


def _ask_onnx(node: ir.Node, signature: Signature) -> list[Fact]:
    proto = ir.serde.serialize_node(node)
    present = {value.name or "": value for value in node.inputs if value is not None}
    types = {name: ir.serde.serialize_value(value).type for name, value in present.items()}
    data = {
        name: onnx.numpy_helper.from_array(constant.array)
        for name, value in present.items()
        if (constant := _shape_operand(value))
    }
    opsets = [onnx.helper.make_opsetid(node.domain, node.version or 1)]
    try:
        inferred = onnx.shape_inference.infer_node_outputs(
            signature.schema, proto, types, data, opset_imports=opsets
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return []
    sizes = {str(size): size for value in present.values() for size in dims(value) or ()}
    facts = []
    for name in proto.output:
        answer = inferred.get(name, onnx.TypeProto())
        if answer.HasField("map_type") or answer.sequence_type.elem_type.HasField("map_type"):
            return []  # onnx-ir has no map type.
        kind = ir.serde.deserialize_type_proto_for_type(answer)
        shape = ir.serde.deserialize_type_proto_for_shape(answer)
        if not isinstance(kind, ir.TensorType) or shape is None:
            facts.append(Fact(kind))
        else:
            known = [size if isinstance(size, int) else sizes.get(str(size)) for size in shape]
            facts.append(Fact(kind.dtype, known))
    return facts


def _types_alone(node: ir.Node, signature: Signature) -> list[Fact]:
    """Where ONNX gives up, an output still has the type of an input with its type variable."""
    given = reversed([(at, value) for at, value in enumerate(node.inputs) if value is not None])
    types = {signature.type_variable(at): value.type for at, value in given}
    outputs = signature.schema.outputs
    return [
        Fact(types.get(formal.type_str) if formal.is_homogeneous else None) for formal in outputs
    ]
