"""Compute nodes whose inputs are all constant on onnxruntime, many in one session."""

from collections.abc import Mapping, Sequence

import onnx
import onnx_ir as ir

from qpasses.rewrite import Array, Const
from qpasses.runtime.client import RunFailure, Runtime
from qpasses.runtime.program import Program

_IR_VERSION = 10
_CAST_OPSET = 13


def compute(nodes: Sequence[ir.Node], runtime: Runtime) -> Sequence[list[Array] | None]:
    """Give the results of each node, or None for one that onnxruntime cannot run."""
    try:
        found = run_nodes(nodes, {}, runtime)
    except RunFailure:
        if len(nodes) == 1:
            return [None]
        half = len(nodes) // 2
        return [*compute(nodes[:half], runtime), *compute(nodes[half:], runtime)]
    return [[found[value] for value in node.outputs] for node in nodes]


def run_nodes(
    nodes: Sequence[ir.Node], given: Mapping[ir.Value, Array], runtime: Runtime
) -> dict[ir.Value, Array]:
    """Give the results of nodes that read constants, the given values and one another."""
    (found,) = runtime.run(Program.of(_model_of(nodes, given)), [{}])
    return {value: found[_fetched(value)] for node in nodes for value in node.outputs}


def _model_of(nodes: Sequence[ir.Node], given: Mapping[ir.Value, Array]) -> onnx.ModelProto:
    constants = filter(None, (Const.of(value) for node in nodes for value in node.inputs))
    inputs = {constant.value: constant.array for constant in constants} | dict(given)
    outputs = [value for node in nodes for value in node.outputs]
    graph = onnx.helper.make_graph(
        [*map(ir.serde.serialize_node, nodes), *map(_fetch, outputs)],
        "constants",
        inputs=[],
        outputs=[onnx.helper.make_empty_tensor_value_info(_fetched(value)) for value in outputs],
        initializer=[onnx.numpy_helper.from_array(inputs[value], value.name) for value in inputs],
    )
    versions = {node.domain: node.version or 1 for node in nodes}
    opsets = [onnx.helper.make_opsetid(*pair) for pair in ({"": _CAST_OPSET} | versions).items()]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)


def _fetch(value: ir.Value) -> onnx.NodeProto:
    """Make a value an output: as float32, which holds each value, if numpy lacks its type."""
    assert value.dtype is not None
    to = value.dtype if value.dtype.numpy().isbuiltin == 1 else ir.DataType.FLOAT
    return onnx.helper.make_node("Cast", [value.name or ""], [_fetched(value)], to=int(to))


def _fetched(value: ir.Value) -> str:
    return f"{value.name} (folded)"
