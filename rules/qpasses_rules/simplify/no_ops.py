"""Nodes that give back their input."""

from onnx_ir import Value

from qpasses.rewrite import EXACT, Builder, rule


@rule(lambda op, x: op.Identity(x), numerics=EXACT)
def drop_identity(b: Builder, x: Value) -> Value:
    """Remove an Identity."""
    return x
