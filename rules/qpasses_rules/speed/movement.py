"""Move data while it is still integers."""

from onnx_ir import Value

from qpasses.rewrite import EXACT, Builder, Dequantized, require, rule


@rule(lambda op, table, indices: op.Gather(table, indices), numerics=EXACT)
def gather_before_dequantize(b: Builder, table: Dequantized, indices: Value) -> Value:
    """Dequantize the rows that a Gather picks instead of the whole table."""
    require(table.params.per_tensor, "the scale is not per tensor")
    rows = b.like_root(table.codes, indices)
    return b.like(table.node, rows, table.params.scale, table.params.zero_point)
