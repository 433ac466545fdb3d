"""Find the nodes that onnxruntime takes off the GPU, although they are part of the network."""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from qpasses.graph.inference.engine import Inference
from qpasses.graph.operators import definition, operator
from qpasses.model.normalize import to_ir
from qpasses.model.stored import StoredModel
from qpasses.ops import Trait
from qpasses.runtime.client import Runtime
from qpasses.runtime.messages import Mode
from qpasses.runtime.program import Program

_LAYER = Trait.MATMUL | Trait.CONVOLUTION | Trait.INTEGER
_READS_ONLY_SIZES = ("Shape", "Size", "RandomNormalLike", "RandomUniformLike")


def misplaced(stored: StoredModel, runtime: Runtime, kept: Collection[str]) -> list[ir.Node]:
    """List the layers on the CPU, and the nodes for which an activation leaves the GPU and returns.

    Sizes and indices belong on the CPU, and so may work before the first layer or after the last.
    Raises RunFailure if the model does not load.
    """
    (names,) = runtime.run(Program.of(stored.proto, stored.folder), [{}], Mode.PLACEMENT)
    model = to_ir(stored)
    Inference().infer_model(model)
    nodes = [node for node in model.graph if operator(node) not in _READS_ONLY_SIZES]
    on_cpu = {node for node in nodes if any(value.name in names for value in node.outputs)}

    data: set[ir.Value | None] = set(model.graph.inputs)
    from_gpu: set[ir.Value | None] = set()
    for node in nodes:
        if not data.isdisjoint(node.inputs):
            data.update(node.outputs)
            if node not in on_cpu or not from_gpu.isdisjoint(node.inputs):
                from_gpu.update(value for value in node.outputs if _is_activation(value))
    to_gpu: set[ir.Value | None] = set()
    for node in reversed(nodes):
        if node not in on_cpu or not to_gpu.isdisjoint(node.outputs):
            to_gpu.update(value for value in node.inputs if value and _is_activation(value))

    def is_misplaced(node: ir.Node) -> bool:
        if definition(node).has(_LAYER):
            return not data.isdisjoint(node.inputs)
        leaves = any(
            value in from_gpu and value.dtype != ir.DataType.BOOL for value in node.inputs if value
        )
        return leaves and not to_gpu.isdisjoint(node.outputs)

    return [
        node for node in nodes if node in on_cpu and node.name not in kept and is_misplaced(node)
    ]


def _is_activation(value: ir.Value) -> bool:
    return value.dtype != ir.DataType.INT64
