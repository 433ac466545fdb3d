"""How much a rewrite may add to the file."""

from onnx_ir import DataType, Value

from qpasses.graph.structure import use_count
from qpasses.rewrite import Const

GROWTH_ALLOWANCE = 16 * 1024
"""The bytes that one fold may add to the file, beyond those that it frees."""


def holds_codes(value: Value) -> bool:
    """Whether a constant could be a quantized weight or bias rather than a single number."""
    constant = Const.of(value)
    if constant is None or constant.size <= 1 or constant.dtype in (DataType.BOOL, DataType.STRING):
        return False
    return constant.dtype.bitwidth <= (32 if constant.dtype.is_integer() else 8)


def is_cheap_to_replace(constant: Const) -> bool:
    """Whether a changed copy would take the constant's place in the file, or be small.

    A quantized weight is never stored twice.
    """
    if constant.dtype == DataType.STRING:
        return False
    small = constant.tensor.nbytes <= GROWTH_ALLOWANCE and not holds_codes(constant.value)
    return small or use_count(constant.value) == 1
