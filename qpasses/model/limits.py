"""Bounds on a model, far above real use, so that a small file cannot ask for endless work."""

MAX_NESTING = 30
"""Subgraphs within subgraphs. protobuf, and so every runtime, gives up at 32."""

MAX_CALL_DEPTH = 64
"""Local functions that call local functions."""

MAX_INLINED_NODES = 2_000_000
"""Nodes that the calls of local functions stand for."""

MAX_RANK = 64
"""numpy's own bound."""

MAX_SPARSE_BYTES = 2**30
"""All the sparse tensors of a model together, were they dense."""

MAX_MESSAGE_BYTES = 2**31 - 2**20
"""What protobuf can encode, less a margin for the headers of the weights."""
