"""Tell the folds that would leave a quantized weight larger in the file, or in float."""

from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import operand
from qpasses.rewrite import Const

_SIZE_ARITHMETIC = ("Cast", "Ceil", "Concat", "Div", "Floor", "Mul", "Slice")
_MAX_DEPTH = 6


def may_hold_codes(constant: Const) -> bool:
    """Say whether a constant could be a quantized weight or bias rather than a single number."""
    if constant.size <= 1 or constant.dtype in (DataType.BOOL, DataType.STRING):
        return False
    return constant.dtype.bitwidth <= (32 if constant.dtype.is_integer() else 8)


def widens_codes(node: Node) -> bool:
    """Say whether the node turns codes into floats, or into wider integers."""
    source, result = Const.of(operand(node)), node.outputs[0]
    if source is None or result.dtype is None or not may_hold_codes(source):
        return False
    if result.dtype in (source.dtype, DataType.BOOL):
        return False
    if result.dtype.is_integer():
        return source.dtype != DataType.INT32 and result.dtype.bitwidth > source.dtype.bitwidth
    return source.dtype != DataType.INT32 or not _only_sizes_images(result)


def spreads_codes(node: Node, size: float, freed: float) -> bool:
    """Say whether results of this size spread out packed codes or blocked scales, however few."""
    if (source := Const.of(operand(node))) is None:
        return False
    if node.op_type == "Gather" and source.dtype.is_floating_point():
        return size > source.tensor.nbytes
    return may_hold_codes(source) and source.dtype != DataType.INT32 and size > max(freed, 1)


def _only_sizes_images(value: Value, depth: int = _MAX_DEPTH) -> bool:
    """TensorFlow computes the scales of a Resize from int32 sizes, which are no bias."""
    for reader, position in value.uses():
        if reader.op_type in ("Resize", "Upsample") and position > 0:
            continue
        computes_on = depth and reader.op_type in _SIZE_ARITHMETIC
        if not computes_on or not _only_sizes_images(reader.outputs[0], depth - 1):
            return False
    return not value.is_graph_output()
