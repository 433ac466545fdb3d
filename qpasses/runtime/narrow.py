"""Carry float8, int4, bfloat16 and the like, which runtimes' Python bindings cannot."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx

from qpasses.runtime.messages import Packed

_USER_DEFINED = 2


def pack(value: Any) -> Any:
    if isinstance(value, np.generic):
        value = np.asarray(value)
    if not isinstance(value, np.ndarray) or value.dtype.isbuiltin != _USER_DEFINED:
        return value
    tensor = onnx.numpy_helper.from_array(value)
    return Packed(tensor.data_type, value.shape, tensor.raw_data)


def unpack(value: Any) -> Any:
    if not isinstance(value, Packed):
        return value
    tensor = onnx.TensorProto(data_type=value.element_type, dims=value.shape, raw_data=value.data)
    return onnx.numpy_helper.to_array(tensor)
