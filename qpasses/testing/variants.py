"""The settings in which rules most often go wrong, derived from a case that fires."""

from __future__ import annotations

from collections.abc import Iterator
from copy import deepcopy

import onnx
from onnx import helper

from qpasses.graph.operators import signature
from qpasses.ops import lookup

_PADDING = {"auto_pad", "pads"}
"""A node may have only one of these."""
_OTHER_VALUES = {
    "approximate": "tanh", "auto_pad": "SAME_LOWER", "dilations": [2, 2], "end": -1,
    "mode": "reflect", "pads": [1, 0, 0, 1], "strides": [2, 1],
}  # fmt: skip


def variants(model: onnx.ModelProto) -> Iterator[tuple[str, onnx.ModelProto]]:
    """The rule may fire on these or decline, but must keep their values."""
    yield "with its inner values as outputs", _exposed(model)
    yield "with its constants overridable", _overridable(model)
    if not {value.name for value in model.graph.input} & {one.name for one in model.graph.output}:
        yield "inside an If", _in_a_branch(model)


def _exposed(model: onnx.ModelProto) -> onnx.ModelProto:
    variant = deepcopy(model)
    inner = onnx.shape_inference.infer_shapes(model).graph.value_info
    computed = {name for node in model.graph.node for name in node.output}
    for value in inner:
        if value.name in computed and (dtype := value.type.tensor_type.elem_type):
            variant.graph.output.append(helper.make_tensor_value_info(value.name, dtype, None))
    return variant


def _overridable(model: onnx.ModelProto) -> onnx.ModelProto:
    variant = deepcopy(model)
    inputs = {value.name for value in model.graph.input}
    variant.graph.input.extend(
        helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        for tensor in model.graph.initializer
        if tensor.name not in inputs
    )
    return variant


def _in_a_branch(model: onnx.ModelProto) -> onnx.ModelProto:
    """Inputs and constants stay outside, so the rule reads them across the graph's boundary."""
    variant = deepcopy(model)
    graph = variant.graph
    computed = {name for node in graph.node for name in node.output}
    results = [value for value in graph.output if value.name in computed]
    branch = helper.make_graph(graph.node, "branch", [], results)
    for value in results:
        value.name += "_of_branch"
    names = [value.name for value in results]
    del graph.node[:]
    graph.node.append(
        helper.make_node("If", ["which_branch"], names, then_branch=branch, else_branch=branch)
    )
    graph.input.append(helper.make_tensor_value_info("which_branch", onnx.TensorProto.BOOL, []))
    return variant


def attribute_variants(model: onnx.ModelProto) -> Iterator[tuple[str, onnx.ModelProto]]:
    """Set each attribute that a node leaves out to something else. Some of these do not run."""
    opset = next(entry.version for entry in model.opset_import if not entry.domain)
    seen = set()
    for position, node in enumerate(model.graph.node):
        known = signature(node.domain, node.op_type, opset) or lookup(node.domain, node.op_type)
        stated = {attribute.name for attribute in node.attribute}
        stated.update(_PADDING if stated & _PADDING else ())
        for name, default in known.defaults.items():
            other = _OTHER_VALUES.get(name, _other_number(default))
            if name not in stated and other is not None and (node.op_type, name) not in seen:
                seen.add((node.op_type, name))
                variant = deepcopy(model)
                variant.graph.node[position].attribute.append(helper.make_attribute(name, other))
                for output in variant.graph.output:
                    if output.type.HasField("tensor_type"):
                        output.type.tensor_type.ClearField("shape")
                yield f"with {name} = {other} on its {node.op_type}", variant


def _other_number(default: object) -> float | None:
    if isinstance(default, float):
        return default * 2 + 0.25
    return int(default <= 0) if isinstance(default, int) else None
