"""A standard operator as the function by which ONNX defines it."""

from typing import Any

import onnx
import onnx_ir as ir

from qpasses.graph.operators import signature_of
from qpasses.rewrite import ROUNDING, Editor, graph_pass
from qpasses.rewrite.inline import inline_call

# Its definition divides by 0 on a tensor of zeros, and is built from quantizers.
_NOT_EXPANDED = "DynamicQuantizeLinear"


@graph_pass(numerics=ROUNDING, lowers=True)
def expand_by_definition(editor: Editor) -> None:
    """Replace an operator that the target objects to by its function body in ONNX's schema.

    That covers Mish, Swish, Celu, LogSoftmax, GroupNormalization, RMSNormalization and others.
    """
    functions = editor.model.functions
    for node in editor.nodes():
        if node.graph is None or node.domain or not editor.wants_lowered(node):
            continue
        if node.op_type != _NOT_EXPANDED and (function := _definition(node)):
            functions[node.op_identifier()] = function
            inline_call(editor, node)
            del functions[node.op_identifier()]


def _definition(node: ir.Node) -> ir.Function | None:
    """Give the body for this node's opset, attributes and types, if the schema has one."""
    if (formal := signature_of(node)) is None:
        return None
    schema: Any = formal.schema  # onnx's stubs lack the methods that give a body.
    opset = node.version or 0
    if versions := [at for at in schema.context_dependent_function_opset_versions if at <= opset]:
        if any(value is not None and value.type is None for value in node.inputs):
            return None
        types = [_type_of(value).SerializeToString() for value in node.inputs]
        call = ir.serde.serialize_node(node).SerializeToString()
        body = schema.get_context_dependent_function_with_opset_version(max(versions), call, types)
    elif versions := [at for at in schema.function_opset_versions if at <= opset]:
        body = schema.get_function_with_opset_version(max(versions))
    else:
        return None
    proto = onnx.FunctionProto.FromString(body)
    # ONNX adds a body whenever a later opset would change the meaning of the last one.
    for imported in proto.opset_import:
        imported.version = imported.version if imported.domain else opset
    defaults = (stated.default_value for stated in schema.attributes.values())
    proto.ClearField("attribute")
    proto.attribute_proto.extend(default for default in defaults if default.name)
    del proto.output[len(node.outputs) :]
    computed = {name for step in proto.node for name in step.output}
    return ir.serde.deserialize_function(proto) if computed.issuperset(proto.output) else None


def _type_of(value: ir.Value | None) -> onnx.TypeProto:
    return onnx.TypeProto() if value is None else ir.serde.serialize_value(value).type
