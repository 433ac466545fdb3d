"""A CPU computes float16 in float32, so such a model is widened before it is quantized."""

import numpy as np
from onnx_ir import DataType, LazyTensor, Node, Shape, Tensor, TensorType, Value

from qpasses.graph.operators import attribute, operand, operator, producer, weight_position
from qpasses.graph.structure import subgraphs
from qpasses.ops import MICROSOFT
from qpasses.rewrite import ROUNDING, Builder, Const, Editor, Option, graph_pass

WIDEN = Option("widen_float16", "compute float16 layers in float32", commands=())

_HALF, _FLOAT = DataType.FLOAT16, DataType.FLOAT
_MEANT = {float(np.float16(x)): x for x in (2**0.5, 0.5**0.5, (2 / np.pi) ** 0.5, 0.044715)}
"""The numbers of a GELU, which fuses only if they have all their digits."""


@graph_pass(numerics=ROUNDING, when=WIDEN)
def widen_float16(editor: Editor) -> None:
    """Compute in float32 what was float16, ahead of `quantize`. Inputs and outputs keep their type.

    Each node in turn gets a Cast after it, which its readers then look past.
    """
    widened: dict[Value, Value] = {}
    record = editor.recording.phase.widened

    def wide(b: Builder, value: Value) -> Value:
        if source := _narrowed(value):
            return source
        if (constant := Const.of(value)) is None:
            return b.Cast(value, to=_FLOAT)
        if not constant.shape and (meant := _MEANT.get(float(constant.array))):
            return b.constant(np.float32(meant))
        if value not in widened or widened[value].graph is not b.root.graph:
            stored = constant.tensor
            lazy = LazyTensor(
                lambda: Tensor(stored.numpy().astype(np.float32)), _FLOAT, Shape(constant.shape)
            )
            widened[value] = b.constant(lazy)
        return widened[value]

    def rebuilt(b: Builder) -> list[Value]:
        b.like_root(*(wide(b, v) if v and v.dtype == _HALF else v for v in b.root.inputs))
        layer = b.nodes[-1]
        pairs = zip(b.root.outputs, layer.outputs, strict=True)
        results = [b.cast(new, _HALF) if old.dtype == _HALF else new for old, new in pairs]
        if b.root.outputs[0].dtype == _HALF and _ends_piece(b.root):
            record[layer.outputs[0].name or ""] = b.root.outputs[0].name or ""
        if layer is not b.nodes[-1]:  # The editor hands the root's name to the last node.
            layer.name, b.root.name = b.root.name, layer.name
        return results

    for node in editor.nodes():
        if node.graph is not None and _reads_halves(node):
            editor.rewrite(node, rebuilt)


def _ends_piece(node: Node) -> bool:
    """Validation starts afresh after these, since the original's rounding adds up with depth."""
    is_residual = operator(node) == "Add" and not any(map(Const.of, node.inputs))
    return is_residual or weight_position(node) is not None


def _narrowed(value: Value) -> Value | None:
    """Give the float32 value that this one is a Cast of."""
    cast = producer(value, "Cast")
    return operand(cast) if cast and operand(cast).dtype == _FLOAT else None


def _reads_halves(node: Node) -> bool:
    """Tell whether it does, and its result would follow its inputs into float32."""
    halves = [value for value in node.inputs if value and value.dtype == _HALF]
    if not halves or node.domain not in ("", MICROSOFT) or any(True for _ in subgraphs(node)):
        return False
    if operator(node) == "Cast":
        return attribute(node, "to") != _HALF and _narrowed(halves[0]) is not None
    values = filter(None, (*node.inputs, *node.outputs))
    return all(isinstance(value.type, TensorType) for value in values if value.name)
