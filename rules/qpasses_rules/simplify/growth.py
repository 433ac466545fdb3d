"""How much a rewrite may add to the file. Sizes come from shapes, before anything is read."""

from collections.abc import Callable
from functools import cached_property
from math import ceil, inf, prod

from onnx_ir import DataType, Model, Node, Value

from qpasses.graph.operators import operand
from qpasses.graph.sizes import static_dims
from qpasses.graph.structure import graphs, use_count
from qpasses.rewrite import Const

SMALL_BYTES = 16 * 1024
"""What one rewrite may add, beyond the constants that it frees."""

_SIZE_ARITHMETIC = ("Cast", "Ceil", "Concat", "Div", "Floor", "Mul", "Slice")
_MAX_DEPTH = 6
_MAX_READERS = 256
_STEP_BYTES = 64 * 1024
_NODE_BYTES = 64
"""About what a node and the names of its values take in a file."""


class Allowance:
    """What all folds together may add: the room up to the next multiple of 64 KiB.

    A sum that each run could spend afresh would let a second run fold what the first declined.
    The room follows from the model's size alone, so a second run finds as little as the first left.
    """

    def __init__(self, model: Model) -> None:
        self._model = model

    def grants(self, added: float) -> bool:
        """Say whether a fold may add this much constant data. If so, the room shrinks."""
        growth = added - _NODE_BYTES
        if growth <= 0:
            return True
        if added > SMALL_BYTES or growth >= self._room:
            return False
        self._room -= growth
        return True

    @cached_property
    def _room(self) -> float:
        size = 0
        for graph in graphs(self._model.graph):
            tensors = filter(None, (value.const_value for value in graph.initializers.values()))
            size += sum(tensor.nbytes for tensor in tensors) + _NODE_BYTES * len(graph)
        return _STEP_BYTES - size % _STEP_BYTES


def result_bytes(node: Node) -> float:
    """Give the most that the node's results can take; infinite if that is unknown."""
    return sum(_most_bytes(node, value) for value in node.outputs)


def freed_bytes(node: Node, will_fold: Callable[[Node], bool]) -> float:
    """Count what folding the node frees of its inputs, less their other readers' shares."""
    freed = 0.0
    for constant in filter(None, map(Const.of, set(node.inputs))):
        value, size = constant.value, constant.tensor.nbytes
        # Weighing each reader against all the others is quadratic, and idle for a few bytes.
        most_readers = _MAX_READERS if size > _NODE_BYTES else 1
        if value.is_graph_output() or use_count(value) > most_readers:
            continue
        others = [reader for reader in value.consumers() if reader is not node]
        if all(map(will_fold, others)):
            freed += max(0, size - sum(map(result_bytes, others)))
    return freed


def is_cheap_to_replace(constant: Const) -> bool:
    """Say whether a changed copy would take the constant's place in the file, or be small.

    A quantized weight is never stored twice.
    """
    if constant.dtype == DataType.STRING:
        return False
    small = constant.tensor.nbytes <= SMALL_BYTES and not may_hold_codes(constant)
    return small or use_count(constant.value) == 1


def _most_bytes(node: Node, value: Value) -> float:
    if not value.name or value.dtype is None or value.dtype == DataType.STRING:
        return inf
    shape = static_dims(value)
    if node.op_type in ("Compress", "NonZero") and (source := static_dims(operand(node))):
        shape = source if node.op_type == "Compress" else (len(source), *source)
    if shape is None or min(shape, default=0) < 0:
        return inf
    return ceil(prod(shape) * value.dtype.itemsize)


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
