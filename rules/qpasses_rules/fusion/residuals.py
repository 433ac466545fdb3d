"""Keep simpler shapes from making a model slower.

onnxruntime fuses a residual Add and the layer normalization after it wherever it can see that the
two operands have one shape, and the fused kernel is slower than the pair. Constant Reshape targets
and pinned sizes let it see that in more places.
"""

from collections.abc import Mapping

from onnx_ir import DataType, Node, Shape

from qpasses.graph.operators import operator, producer
from qpasses.graph.sizes import Dim, dims
from qpasses.model.normalize import declared_shapes
from qpasses.rewrite import EXACT, Editor, graph_pass
from qpasses_rules.simplify.reshapes import reshape_by_constant
from qpasses_rules.simplify.shape_arithmetic import fold_known_sizes

_REVEALING = (fold_known_sizes, reshape_by_constant)
_NORMALIZERS = (["LayerNormalization"], ["ReduceMean", "Sub"])


@graph_pass(numerics=EXACT)
def residual_as_sum(editor: Editor) -> None:
    """Write a residual Add as Sum where onnxruntime would newly fuse it with a normalization.

    An Add that it could fuse in the given model, by fixed or declared shapes, is left to it.
    """
    sizes = {size for value in editor.model.graph.inputs for size in dims(value) or ()}
    if not _reveals_shapes(editor, sizes):
        return
    fusable = [node for node in editor.nodes() if _is_fusable(node, sizes)]
    declared = declared_shapes(editor.model) if fusable else {}
    for node in fusable:
        if not _is_declared_alike(node, declared):
            editor.rewrite(node, lambda b: b.Sum(*b.root.inputs))


def _reveals_shapes(editor: Editor, input_sizes: set[Dim]) -> bool:
    if editor.options.dims or editor.options.input_shapes:
        return True
    is_dynamic = not all(isinstance(size, int) for size in input_sizes)
    return is_dynamic and any(editor.history.applied[step.name] for step in _REVEALING)


def _is_fusable(node: Node, input_sizes: set[Dim]) -> bool:
    """onnxruntime follows the sizes of the inputs, but no arithmetic on them."""
    if operator(node) != "Add" or node.outputs[0].dtype != DataType.FLOAT:
        return False
    left, right = (dims(value) or () for value in node.inputs)
    return (
        sorted(map(operator, node.successors())) in _NORMALIZERS
        and left == right
        and len(left) == 3
        and all(isinstance(size, int) or size in input_sizes for size in left)
        # A sum of embeddings belongs to another fusion.
        and not any(producer(value, "Gather") for value in node.inputs)
    )


def _is_declared_alike(node: Node, declared: Mapping[str | None, Shape | None]) -> bool:
    left, right = (declared.get(value.name) if value else None for value in node.inputs)
    return left is not None and left == right and not left.has_unknown_dim()
