"""Stored tensors and run-time values, without holding on to any weight."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx.external_data_helper import uses_external_data

from qpasses.base.arrays import Array
from qpasses.model.tensors import byte_count

HALVES = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)

CHUNK_BYTES = 1 << 20


def load(tensor: onnx.TensorProto, folder: Path) -> Array:
    return onnx.numpy_helper.to_array(inline(tensor, folder))


def inline(tensor: onnx.TensorProto, folder: Path) -> onnx.TensorProto:
    """The tensor with its data inside it."""
    if not uses_external_data(tensor):
        return tensor
    data = b"".join(chunks(tensor, folder))
    return onnx.TensorProto(
        name=tensor.name, data_type=tensor.data_type, dims=tensor.dims, raw_data=data
    )


def fingerprint(tensor: onnx.TensorProto, folder: Path) -> Hashable:
    """Equal for tensors of the same type, shape and bits, however each is stored."""
    digest = hashlib.sha256()
    for chunk in chunks(tensor, folder):
        digest.update(chunk)
    return tensor.data_type, tuple(tensor.dims), digest.digest()


def chunks(tensor: onnx.TensorProto, folder: Path, size: int = CHUNK_BYTES) -> Iterator[bytes]:
    """The raw data, `size` bytes at a time."""
    if uses_external_data(tensor):
        where, length = {pair.key: pair.value for pair in tensor.external_data}, byte_count(tensor)
        with (folder / where["location"]).open("rb") as file:
            file.seek(int(where.get("offset", 0)))
            for start in range(0, length, size):
                yield file.read(min(size, length - start))
        return
    if tensor.data_type == onnx.TensorProto.STRING:
        data = repr(list(tensor.string_data)).encode()
    else:
        data = tensor.raw_data or onnx.numpy_helper.from_array(load(tensor, folder)).raw_data
    yield from (data[start : start + size] for start in range(0, len(data), size))


def element_type(array: Array) -> ir.DataType:
    return ir.DataType.STRING if array.dtype.kind in "OUS" else ir.DataType.from_numpy(array.dtype)


def type_of(values: Sequence[Any], shaped: bool = False) -> onnx.TypeProto:
    """The type to declare for an input that will be fed each of these values."""
    if not values or all(value is None for value in values):
        floats = onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None)
        return onnx.helper.make_optional_type_proto(floats) if values else floats
    if isinstance(values[0], list):
        return onnx.helper.make_sequence_type_proto(
            type_of([one for some in values for one in some])
        )
    shape = None
    if shaped and len({value.ndim for value in values}) == 1:
        axes = zip(*(value.shape for value in values), strict=True)
        shape = [sizes[0] if len(set(sizes)) == 1 else None for sizes in axes]
    return onnx.helper.make_tensor_type_proto(element_type(values[0]), shape)


def numpy_type(element: int) -> np.dtype[Any]:
    return ir.DataType(element).numpy()
