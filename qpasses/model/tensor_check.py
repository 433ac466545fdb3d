"""Reject a tensor whose data does not fit its type and shape."""

from __future__ import annotations

import math

import onnx
import onnx_ir as ir
from onnx import TensorProto

from qpasses.base.errors import InvalidModelError
from qpasses.model.limits import MAX_RANK
from qpasses.model.tensors import byte_count

ELEMENT_TYPES = frozenset(ir.DataType) - {ir.DataType.UNDEFINED}
_COMPLEX = (TensorProto.COMPLEX64, TensorProto.COMPLEX128)
_MAX_EXTENT = 2**56


def check_header(tensor: TensorProto) -> None:
    if tensor.data_type not in ELEMENT_TYPES:
        raise _fault(tensor, f"has the unknown element type {tensor.data_type}")
    if not (dims := tensor.dims):
        return
    if len(dims) > MAX_RANK:
        raise _fault(tensor, f"has {len(dims)} dimensions, and the limit is {MAX_RANK}")
    if min(dims) < 0 or math.prod(filter(None, dims)) > _MAX_EXTENT:
        raise _fault(tensor, f"has the impossible shape {list(dims)}")


def check_data(tensor: TensorProto) -> None:
    """Check a tensor that holds its own data."""
    if tensor.HasField("raw_data"):
        check_length(tensor, len(tensor.raw_data))
        return
    needed = math.prod(tensor.dims)
    if tensor.data_type in _COMPLEX:
        needed *= 2
    elif tensor.data_type != TensorProto.STRING and ir.DataType(tensor.data_type).bitwidth <= 4:
        needed = byte_count(tensor)
    found = len(getattr(tensor, onnx.helper.tensor_dtype_to_field(tensor.data_type)))
    if found != needed:
        raise _fault(tensor, f"holds {found} values, but its shape needs {needed}")


def check_length(tensor: TensorProto, found: int) -> None:
    if tensor.data_type == TensorProto.STRING:
        raise _fault(tensor, "holds strings as raw data")
    if found != (needed := byte_count(tensor)):
        raise _fault(tensor, f"holds {found} bytes, but its type and shape need {needed}")


def _fault(tensor: TensorProto, fault: str) -> InvalidModelError:
    return InvalidModelError(f"tensor {tensor.name!r} {fault}")
