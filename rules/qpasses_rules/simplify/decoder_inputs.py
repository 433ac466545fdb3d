"""The masks and positions that a decoder takes beside its tokens."""

from collections.abc import Mapping, Sequence
from functools import partial

from onnx_ir import Model, Value

from qpasses.graph.caches import BATCH, growing_caches, token_input
from qpasses.graph.sizes import PLACEHOLDERS, rank
from qpasses.model.normalize import as_stored
from qpasses.rewrite import EXACT, Builder, Editor, graph_pass


def _batch_names(model: Model) -> Mapping[str | None, str]:
    shapes = {x.name: x.type.tensor_type.shape.dim for x in as_stored(model).graph.input}
    return {name: sizes[BATCH].dim_param for name, sizes in shapes.items() if sizes}


@graph_pass(numerics=EXACT, survey=_batch_names)
def broadcast_decoder_inputs(editor: Editor, batches: Mapping[str | None, str]) -> None:
    """Broadcast a decoder's mask and positions to the batch of its tokens, as they enter.

    Callers give one row of positions for a whole batch, against what the model declares. Once
    Reshapes are constant, onnxruntime can follow the declared names, and it then plans to reuse
    that row's buffer for the batch. This makes the declaration true.
    """
    graph = editor.model.graph
    tokens = token_input(graph)
    if tokens is None or (batch := batches.get(tokens.name)) in PLACEHOLDERS:
        return
    has_cache = bool(growing_caches(graph))
    for value in (x for x in graph.inputs if batches.get(x.name) == batch):
        is_rows = rank(value) == 2 and value.dtype and not value.dtype.is_floating_point()
        # An encoder's mask stays as it is, for onnxruntime's attention fusion to recognise.
        is_wanted = value is not tokens and (has_cache or "position" in (value.name or ""))
        readers = value.consumers() if is_rows and is_wanted else ()
        if any(reader.op_type != "Expand" for reader in readers):
            for reader in readers:
                editor.rewrite(reader, partial(_read_broadcast, value, tokens))


def _read_broadcast(rows: Value, tokens: Value, b: Builder) -> Sequence[Value]:
    batch = b.Gather(b.Shape(tokens), [BATCH])
    # The Reshape rules out the other way to broadcast, which would leave the batch unknown.
    whole = b.Reshape(b.Expand(rows, b.Concat(batch, [1], axis=0)), b.Concat(batch, [0], axis=0))
    b.like_root(*(whole if x is rows else x for x in b.root.inputs))
    return b.nodes[-1].outputs
