"""The inputs of a decoder: its tokens, and the caches that it appends their keys and values to."""

from __future__ import annotations

from typing import TypeAlias

import onnx_ir as ir

from qpasses.graph.operators import attribute, operand, operator
from qpasses.graph.sizes import PLACEHOLDERS, rank

TOKENS = ("input_ids", "inputs_embeds")
"""How the name of the input with the new tokens ends."""

BATCH, HEADS, LENGTH, SIZE = range(4)
"""The axes of a cache."""

SharedSizes: TypeAlias = dict[tuple[ir.Value, int], str]


def token_input(graph: ir.Graph) -> ir.Value | None:
    """Give the one input that holds the new tokens, as ids or embedded."""
    found = [value for value in graph.inputs if (value.name or "").endswith(TOKENS)]
    return found[0] if len(found) == 1 and (rank(found[0]) or 0) >= 2 else None


def reads_encoder(graph: ir.Graph) -> bool:
    """Say whether an input holds an encoder's states, or the cache of cross-attention over them."""
    return any(word in (x.name or "") for x in graph.inputs for word in ("encoder", "cross"))


def extends_cache(node: ir.Node) -> bool:
    """Say whether the node appends to an input along a cache's length, and outputs the whole."""
    if operator(node) != "Concat" or len(node.inputs) != 2:
        return False
    past, present = operand(node), node.outputs[0]
    is_lengthened = rank(past) == 4 and attribute(node, "axis") in (LENGTH, LENGTH - 4)
    return is_lengthened and past.is_graph_input() and present.is_graph_output()


def growing_caches(graph: ir.Graph) -> list[ir.Value]:
    """List the inputs that every step lengthens by its tokens. One that is trimmed is left out."""
    return [value for value in graph.inputs if any(map(extends_cache, value.consumers()))]


def shared_sizes(graph: ir.Graph) -> SharedSizes:
    """Give the declared name of each input size that generation keeps alike.

    These are the batch of the tokens and of the growing caches, and the length of those caches.
    """
    tokens, caches = token_input(graph), growing_caches(graph)
    if tokens is None or not caches:
        return {}
    axes = [(tokens, BATCH), *((cache, axis) for cache in caches for axis in (BATCH, LENGTH))]
    return {
        (value, axis): str(name)
        for value, axis in axes
        if value.shape and (name := getattr(value.shape[axis], "value", None)) not in PLACEHOLDERS
    }
