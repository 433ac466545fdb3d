"""The declared sizes that tract needs, and those that it trips over."""

from itertools import count

from onnx_ir import Model, Shape, SymbolicDim

from qpasses.graph.sizes import PLACEHOLDERS


def name_free_sizes(model: Model) -> None:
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
            fixed = (isinstance(size, int) and size >= 0 for size in value.shape)
            value.shape = Shape(s if f else None for s, f in zip(value.shape, fixed, strict=True))


def _is_unnamed(size: int | SymbolicDim) -> bool:
    return size < 0 if isinstance(size, int) else size.value in PLACEHOLDERS
