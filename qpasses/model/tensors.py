"""Where a model keeps its tensors, and tensors that stay on disk until they are read."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import AttributeProto, TensorProto

from qpasses.base.arrays import Array
from qpasses.base.errors import InvalidModelError
from qpasses.model.limits import MAX_NESTING

LARGE_BYTES = 4096
_KEPT_BYTES = 2**15
_LARGE_INT64_BYTES = 2**20
"""Shapes and split sizes are int64, and shape inference does not follow a reference to them."""

_BITS = {
    dtype.value: dtype.bitwidth
    for dtype in ir.DataType
    if dtype not in (ir.DataType.UNDEFINED, ir.DataType.STRING)
}
_HOLDS_NO_TENSOR = frozenset({
    AttributeProto.INT, AttributeProto.INTS, AttributeProto.FLOAT, AttributeProto.FLOATS,
    AttributeProto.STRING, AttributeProto.STRINGS,
})  # fmt: skip


def byte_count(tensor: TensorProto) -> int:
    """Give the size of the raw data that the type and shape call for; 0 for strings."""
    return (math.prod(tensor.dims) * _BITS.get(tensor.data_type, 0) + 7) // 8


def is_large(data_type: int, size: int) -> bool:
    return size >= (_LARGE_INT64_BYTES if data_type == TensorProto.INT64 else LARGE_BYTES)


def tensors_in(model: onnx.ModelProto) -> Iterator[tuple[TensorProto, bool]]:
    """Yield every tensor, and whether runtimes accept it as external data."""
    yield from _in_graph(model.graph, 0)
    for function in model.functions:
        inside = *_in_nodes(function.node, 0), *_in_attributes(function.attribute_proto, 0)
        yield from ((tensor, False) for tensor, _ in inside)


def _in_graph(graph: onnx.GraphProto, depth: int) -> Iterator[tuple[TensorProto, bool]]:
    if depth > MAX_NESTING:
        raise InvalidModelError(f"subgraphs are nested more than {MAX_NESTING} deep")
    for tensor in graph.initializer:
        yield tensor, True
    yield from _in_sparse(graph.sparse_initializer)
    yield from _in_nodes(graph.node, depth)


def _in_nodes(nodes: Iterable[onnx.NodeProto], depth: int) -> Iterator[tuple[TensorProto, bool]]:
    for node in nodes:
        if attributes := node.attribute[:]:
            is_constant = node.op_type == "Constant" and not node.domain
            yield from _in_attributes(attributes, depth, is_constant)


def _in_attributes(
    attributes: Iterable[AttributeProto], depth: int, of_constant: bool = False
) -> Iterator[tuple[TensorProto, bool]]:
    for stated in attributes:
        if (kind := stated.type) in _HOLDS_NO_TENSOR or stated.ref_attr_name:
            continue
        if kind == AttributeProto.TENSOR:
            yield stated.t, of_constant
        elif kind == AttributeProto.GRAPH:
            yield from _in_graph(stated.g, depth + 1)
        elif kind == AttributeProto.SPARSE_TENSOR:
            yield from _in_sparse([stated.sparse_tensor])
        else:
            yield from ((tensor, False) for tensor in stated.tensors)
            yield from _in_sparse(stated.sparse_tensors)
            for graph in stated.graphs:
                yield from _in_graph(graph, depth + 1)


def _in_sparse(tensors: Iterable[onnx.SparseTensorProto]) -> Iterator[tuple[TensorProto, bool]]:
    for sparse in tensors:
        yield from ((sparse.values, False), (sparse.indices, False))


def clear_data(tensor: TensorProto) -> None:
    """Leave only the name, type, shape and annotations."""
    for field in _DATA_FIELDS:
        tensor.ClearField(field)


_DATA_FIELDS = (
    "raw_data", "float_data", "int32_data", "int64_data", "uint64_data", "double_data",
    "external_data", "data_location",
)  # fmt: skip


def refer(tensor: TensorProto, location: str, offset: int, length: int) -> None:
    clear_data(tensor)
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


class EmbeddedTensor(ir.serde.TensorProtoTensor):
    """A tensor in a message, decoded once rather than at each of the rules' many looks."""

    @cached_property
    def shape(self) -> ir.Shape:  # type: ignore[override]
        return super().shape

    @cached_property
    def dtype(self) -> ir.DataType:  # type: ignore[override]
        return super().dtype

    @cached_property
    def size(self) -> int:
        return math.prod(self.raw.dims)

    @cached_property
    def _array(self) -> Array:
        return super().numpy()

    def numpy(self) -> Array:
        return self._array


class FileTensor(ir.ExternalTensor):
    """A range of a file whose path has been checked.

    It reads where its base class maps: a map holds a file descriptor for each tensor, and stops
    Windows from replacing the file.
    """

    def __init__(
        self, like: TensorProto | ir.TensorProtocol, path: Path, offset: int, owner: object = None
    ) -> None:
        if isinstance(like, TensorProto):
            like = ir.serde.TensorProtoTensor(like)
        super().__init__(
            path,
            offset,
            like.nbytes,
            like.dtype,
            shape=ir.Shape(like.shape.numpy()),
            name=like.name or "",
            doc_string=like.doc_string,
            metadata_props=dict(like.metadata_props),
        )
        self.owner = owner
        """Whatever keeps a temporary file in being."""

    def read(self, start: int, count: int) -> bytes:
        """Read some of the raw bytes."""
        count = min(count, self.nbytes - start)
        try:
            with Path(self.location).open("rb") as file:
                file.seek((self.offset or 0) + start)
                data = file.read(count)
        except OSError as error:
            raise InvalidModelError(f"{self.location}: {error.strerror}") from error
        if len(data) < count:
            raise InvalidModelError(f"{self.location}: the file changed while it was being read")
        return data

    def tobytes(self) -> bytes:
        return self.read(0, self.nbytes)

    def numpy(self) -> Array:
        """Read the values afresh each time, so that looking at every weight needs no memory."""
        return self._kept if self.nbytes < _KEPT_BYTES else self._decode()

    @cached_property
    def _kept(self) -> Array:
        return self._decode()

    def _decode(self) -> Array:
        if self.dtype.bitwidth >= 8:
            little_endian = self.dtype.numpy().newbyteorder("<")
            return np.frombuffer(self.tobytes(), little_endian).reshape(self.shape.numpy())
        packed = TensorProto(data_type=self.dtype, dims=self.shape.numpy(), raw_data=self.tobytes())
        return ir.serde.TensorProtoTensor(packed).numpy()

    def __array__(self, dtype: Any = None) -> Array:
        return np.asarray(self.numpy(), dtype)
