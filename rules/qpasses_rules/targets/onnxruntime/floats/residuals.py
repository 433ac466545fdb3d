"""Keep simpler shapes from making a model slower.

onnxruntime fuses a residual Add and the layer normalization after it wherever it can see that the
two operands have one shape, and the fused kernel is slower than the pair. Constant Reshape targets
and pinned sizes let it see that in more places.
"""

from collections.abc import Mapping

from onnx import TensorShapeProto
from onnx_ir import DataType, Model, Node, Value

from qpasses.graph.operators import operator, producer
from qpasses.graph.sizes import dims
from qpasses.model.normalize import as_stored
from qpasses.rewrite import EXACT, Const, Editor, graph_pass
from qpasses_rules.simplify import reshapes, shape_arithmetic

_REVEALING = (shape_arithmetic.fold_known_sizes, reshapes.reshape_by_constant)
_NORMALIZERS = (["LayerNormalization"], ["ReduceMean", "Sub"])
_FIRST_SIZE_OPERAND = {
    "ConstantOfShape": 0, "Range": 0, "Expand": 1, "Reshape": 1, "Slice": 1, "Tile": 1,
}  # fmt: skip


_Declared = Mapping[str | None, TensorShapeProto]


def _declared_shapes(model: Model) -> _Declared:
    """onnxruntime believes what a model says of its values; our inference does not."""
    graph = as_stored(model).graph
    return {value.name: value.type.tensor_type.shape for value in (*graph.input, *graph.value_info)}


@graph_pass(numerics=EXACT, survey=_declared_shapes)
def residual_as_sum(editor: Editor, declared: _Declared) -> None:
    """Write a residual Add as Sum where onnxruntime would newly fuse it with a normalization.

    An Add that it could fuse in the given model, by fixed or declared shapes, is left to it.
    """
    if not _reveals_shapes(editor) or not (adds := list(filter(_is_residual, editor.nodes()))):
        return
    untraced = _untraced(editor.nodes())
    for node in adds:
        if node.outputs[0] not in untraced and not _is_declared_alike(node, declared):
            editor.rewrite(node, lambda b: b.Sum(*b.root.inputs))


def _reveals_shapes(editor: Editor) -> bool:
    if editor.options.dims or editor.options.input_shapes:
        return True
    is_dynamic = not all(map(_is_fixed, editor.model.graph.inputs))
    return is_dynamic and any(editor.history.applied[step.name] for step in _REVEALING)


def _is_fixed(value: Value) -> bool:
    return value.shape is not None and value.shape.is_static()


def _untraced(nodes: list[Node]) -> set[Value | None]:
    """The values whose sizes onnxruntime loses: it follows their names, but not their contents."""
    untraced: set[Value | None] = set()
    for node in nodes:
        first = _FIRST_SIZE_OPERAND.get(operator(node), len(node.inputs))
        is_computed = not all(map(Const.of, filter(None, node.inputs[first:])))
        lost = [value in untraced for value in node.inputs]
        if is_computed or (all(lost) if node.op_type == "Concat" else any(lost)):
            untraced.update(value for value in node.outputs if not _is_fixed(value))
    return untraced


def _is_residual(node: Node) -> bool:
    if operator(node) != "Add" or node.outputs[0].dtype != DataType.FLOAT:
        return False
    left, right = (dims(value) or () for value in node.inputs)
    return (
        sorted(map(operator, node.successors())) in _NORMALIZERS
        and left == right
        and len(left) == 3
        # A sum of embeddings belongs to another fusion.
        and not any(producer(value, "Gather") for value in node.inputs)
    )


def _is_declared_alike(node: Node, declared: _Declared) -> bool:
    left, right = (declared.get(value.name) if value else None for value in node.inputs)
    return left is not None and left == right and all(size.ListFields() for size in left.dim)
