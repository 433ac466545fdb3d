"""Look rows up in a quantized table without dequantizing the rest."""

from onnx_ir import DataType, Value

from qpasses.graph.operators import attribute
from qpasses.graph.sizes import rank
from qpasses.ops import MICROSOFT
from qpasses.rewrite import EXACT, Builder, Dequantized, known, require, rule
from qpasses_rules.qdq.pairs import dequantize_like
from qpasses_rules.qdq.zero_points import is_zero
from qpasses_rules.targets.onnxruntime.analysis.node_units import EIGHT_BIT

_GATHERED_CODES = (*EIGHT_BIT, DataType.INT16, DataType.UINT16)
_SMALLEST_BLOCK = 16


@rule(lambda op, table, indices: op.Gather(table, indices), numerics=EXACT)
def gather_before_dequantize(b: Builder, table: Dequantized, indices: Value) -> Value:
    """Dequantize the rows that a Gather picks instead of the whole table.

    Where each row has its own scale and zero point, those are gathered too, and applied with the
    arithmetic that defines DequantizeLinear.
    """
    params = table.params
    require(table.codes.dtype in _GATHERED_CODES, "onnxruntime cannot gather such codes")
    rows = b.like_root(table.codes, indices)
    if params.per_tensor:
        return dequantize_like(b, table, rows)
    table_rank = known(rank(table.codes), "a rank is unknown")
    gathered, scaled = attribute(b.root, "axis") % table_rank, params.axis % table_rank
    if scaled != gathered:
        axis = scaled + (known(rank(indices), "a rank is unknown") - 1) * (scaled > gathered)
        if not params.block_size:
            return dequantize_like(b, table, rows, axis=axis)
        picked = (
            parameter and b.like_root(parameter, indices) for parameter in table.node.inputs[1:]
        )
        return b.like(table.node, rows, *picked, axis=axis)
    require(not params.block_size, "a block spans several rows")

    def of_rows(parameter: Value) -> Value:
        picked = b.cast(b.Gather(parameter, indices), DataType.FLOAT)
        trailing = list(range(gathered + 1 - table_rank, 0))
        return b.Unsqueeze(picked, axes=trailing) if trailing else picked

    real = b.cast(rows, DataType.FLOAT)
    if params.zero_point is not None and not is_zero(params.zero_point):
        real = b.Sub(real, of_rows(params.zero_point))
    return b.cast(b.Mul(real, of_rows(params.scale)), table.value.dtype or DataType.FLOAT)


@rule(lambda op, table, indices: op.Gather(table, indices), numerics=EXACT)
def gather_packed_rows(b: Builder, table: Dequantized, indices: Value) -> Value:
    """Look up a 4-bit table in blocks with GatherBlockQuantized: Gather takes no such codes."""
    params, size = table.params, table.params.block_size
    require(table.codes.dtype in (DataType.INT4, DataType.UINT4), "the codes are not 4-bit")
    require(size >= _SMALLEST_BLOCK and size.bit_count() == 1, "the kernel has no such blocks")
    is_plain = table.value.dtype == params.scale.dtype == DataType.FLOAT
    is_matrix = rank(table.codes) == 2 and attribute(b.root, "axis") % 2 == 0
    require(is_plain and is_matrix and params.axis % 2 == 1, "it is not a float32 table of rows")
    return b.op(
        f"{MICROSOFT}.GatherBlockQuantized",
        *(table.codes, indices, params.scale, params.zero_point),
        gather_axis=0,
        quantize_axis=1,
        block_size=size,
    )
