"""The declared sizes and node names that tract needs, and those that it trips over."""

from itertools import count

from onnx_ir import Model, Shape, SymbolicDim

from qpasses.graph.inference.engine import Inference
from qpasses.graph.sizes import PLACEHOLDERS
from qpasses.graph.structure import walk
from qpasses.model.interface import inferred_view


def declare_for_tract(model: Model) -> None:
    _name_free_sizes(model)
    _declare_scanned_shapes(model)
    _name_random_nodes(model)


def _declare_scanned_shapes(model: Model) -> None:
    """Declare the fixed sizes of what a Scan reads. tract loses them behind a size set by data."""
    read = [x for node in walk(model.graph) if node.op_type == "Scan" for x in node.inputs]
    if computed := [x for x in read if x is not None and x.producer()]:
        with inferred_view(model, Inference()):
            facts = [(x.type, x.shape) for x in computed]
        for value, (dtype, shape) in zip(computed, facts, strict=True):
            value.type, value.shape = dtype, None if shape is None else _fixed_sizes(shape)


def _fixed_sizes(shape: Shape) -> Shape:
    return Shape(size if isinstance(size, int) and size >= 0 else None for size in shape)


def _name_random_nodes(model: Model) -> None:
    """End the name of each `Random...Like` node in "Like", which is how tract tells its kind."""
    taken = {node.name for node in walk(model.graph)}
    for node in walk(model.graph):
        is_like = node.op_type in ("RandomNormalLike", "RandomUniformLike")
        if is_like and not (node.name or "").endswith("Like"):
            names = (f"{node.name or node.outputs[0].name}{'_' * n}Like" for n in count(1))
            node.name = next(name for name in names if name not in taken)


def _name_free_sizes(model: Model) -> None:
    """Give each free size of an input a name, without which tract cannot load the model.

    The names that outputs declare go, since tract would have to prove them equal to what it infers.
    """
    taken = {str(size) for value in model.graph.inputs for size in value.shape or ()}
    fresh = (name for number in count() if (name := f"size_{number}") not in taken)
    for value in model.graph.inputs:
        if value.shape is not None:
            sizes = [next(fresh) if _is_unnamed(size) else size for size in value.shape]
            value.shape = Shape(sizes)
    for value in model.graph.outputs:
        if value.shape is not None and not value.is_graph_input():
            value.shape = _fixed_sizes(value.shape)


def _is_unnamed(size: int | SymbolicDim) -> bool:
    return size < 0 if isinstance(size, int) else size.value in PLACEHOLDERS
