"""Make a skeleton from a file, a protobuf message or the IR, leaving the source as it is."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError, Message
from onnx import TensorProto

from qpasses.base.errors import InvalidModelError
from qpasses.graph.structure import defined_in, graphs
from qpasses.model import formats, unsupported_fields
from qpasses.model.external import DataFiles
from qpasses.model.skeleton import Skeleton, Tokens
from qpasses.model.tensor_check import check_data, check_header, check_length
from qpasses.model.tensors import LARGE_BYTES, FileTensor, byte_count, is_large
from qpasses.model.wire import Splicer

_Message = TypeVar("_Message", bound=Message)
_TENSOR, _TENSORS = ir.AttributeType.TENSOR, ir.AttributeType.TENSORS


def from_file(path: Path, files: DataFiles) -> Skeleton:
    """Read a file. Large weights stay unread, as ranges of the file itself."""
    if path.is_char_device() or path.is_block_device():
        raise InvalidModelError("it is a device, not a file")
    if formats.is_text(path) or not path.is_file():
        return from_proto(formats.parse(path, path.read_bytes()), files)
    tokens, real = Tokens(), path.resolve()
    ranges: list[range] = []

    def set_aside(start: int, end: int) -> bytes:
        ranges.append(range(start, end))
        return tokens.make(len(ranges) - 1)

    def elsewhere(tensor: TensorProto) -> FileTensor | None:
        if tensor.data_location == TensorProto.EXTERNAL:
            return files.follow(tensor)
        if (number := tokens.number(tensor.raw_data)) is None:
            return None
        check_length(tensor, len(ranges[number]))
        return FileTensor(tensor, real, ranges[number].start)

    with path.open("rb") as file, formats.explaining(path):
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as encoded:
            splicer = Splicer(encoded, lambda start, end: end - start >= LARGE_BYTES, set_aside)
            proto = onnx.ModelProto.FromString(b"".join(splicer.pieces()))
        formats.require_graph(proto)
    return Skeleton.gather(proto, elsewhere)


def from_proto(source: onnx.ModelProto, files: DataFiles) -> Skeleton:
    """Copy a message, but for the main graph's large initializers, which may be gigabytes."""
    proto, tokens = _without(source, "graph"), Tokens()
    proto.graph.CopyFrom(_without(source.graph, "initializer"))
    for number, tensor in enumerate(source.graph.initializer):
        check_header(tensor)
        if _is_external(tensor) or not is_large(tensor.data_type, byte_count(tensor)):
            proto.graph.initializer.append(tensor)
            continue
        check_data(tensor)
        header = _without(tensor, "raw_data", onnx.helper.tensor_dtype_to_field(tensor.data_type))
        header.raw_data = tokens.make(number)
        proto.graph.initializer.append(header)

    def elsewhere(tensor: TensorProto) -> ir.TensorProtocol | None:
        if _is_external(tensor):
            return files.follow(tensor)
        if (number := tokens.number(tensor.raw_data)) is None:
            return None
        return ir.serde.TensorProtoTensor(source.graph.initializer[number])

    return Skeleton.gather(proto, elsewhere)


def from_ir(model: ir.Model) -> tuple[Skeleton, frozenset[Path]]:
    """Give the skeleton, and the data files that the model's own external tensors name.

    onnx-ir copies a tensor's data unless it is external, so large ones briefly pose as that.
    """
    aside: list[ir.TensorProtocol] = []
    folders: dict[Path, DataFiles] = {}

    def stand_in(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not _goes_aside(tensor):
            return tensor
        aside.append(tensor)
        return FileTensor(tensor, Path(), offset=len(aside) - 1)

    undo: list[Callable[[], object]] = []
    try:
        for outermost in (model.graph, *(function.graph for function in model.functions.values())):
            for graph in graphs(outermost):
                undo += swap_tensors(graph, stand_in) + _hide_untyped_shapes(graph)
        with converting():
            proto = ir.serde.serialize_model(model)
    finally:
        for step in undo:
            step()
    unsupported_fields.unstow(proto)

    def elsewhere(tensor: TensorProto) -> ir.TensorProtocol | None:
        if not _is_external(tensor):
            return None
        data = aside[next(int(pair.value) for pair in tensor.external_data if pair.key == "offset")]
        if isinstance(data, FileTensor) or not isinstance(data, ir.ExternalTensor):
            return data
        folder = Path(data.base_dir)
        files = folders.get(folder) or folders.setdefault(folder, DataFiles(folder))
        return files.follow(ir.serde.serialize_tensor(data))

    skeleton = Skeleton.gather(proto, elsewhere)
    return skeleton, frozenset(path for files in folders.values() for path in files.sizes)


@contextmanager
def converting() -> Iterator[None]:
    """Report a failure of onnx-ir by its innermost cause, which says what is wrong."""
    try:
        yield
    except (ir.serde.SerdeError, ValueError, DecodeError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise InvalidModelError(f"it is malformed: {formats.one_line(cause)}") from error


def swap_tensors(
    graph: ir.Graph, swap: Callable[[ir.TensorProtocol], ir.TensorProtocol]
) -> list[Callable[[], object]]:
    """Swap those of initializers and attributes; give the calls that put them back."""
    undo: list[Callable[[], object]] = []
    for value in graph.initializers.values():
        if (old := value.const_value) is None:
            continue
        if (new := swap(old)) is not old:
            undo.append(partial(setattr, value, "const_value", old))
            value.const_value = new
        elif old.name != value.name:
            undo.append(partial(setattr, old, "name", old.name))  # Serializing renames it.
    for node in graph:
        for name, stated in node.attributes.data.items():
            if stated.type in (_TENSOR, _TENSORS) and not stated.is_ref():
                held = stated.value
                swapped = swap(held) if stated.type is _TENSOR else list(map(swap, held))
                undo.append(partial(node.attributes.add, stated))
                node.attributes.add(
                    ir.Attr(name, stated.type, swapped, doc_string=stated.doc_string)
                )
    return undo


def _hide_untyped_shapes(graph: ir.Graph) -> list[Callable[[], object]]:
    """Hide the shapes that have no type: ONNX cannot state them, and onnx-ir would warn."""
    undo: list[Callable[[], object]] = []
    for value in defined_in(graph):
        if value.type is None and value.shape is not None:
            undo.append(partial(setattr, value, "shape", value.shape))
            value.shape = None
    return undo


def _goes_aside(tensor: ir.TensorProtocol) -> bool:
    # onnx-ir would write the metadata of a tensor that wraps a message twice.
    if isinstance(tensor, ir.ExternalTensor) or tensor.metadata_props:
        return tensor.dtype != ir.DataType.STRING
    return tensor.dtype != ir.DataType.STRING and is_large(tensor.dtype, tensor.nbytes)


def _is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def _without(message: _Message, *names: str) -> _Message:
    """Give a copy that leaves out some fields, which are never touched."""
    kept = {
        name: getattr(message, name)
        for name, field in message.DESCRIPTOR.fields_by_name.items()
        if name not in names and (not field.has_presence or message.HasField(name))
    }
    return type(message)(**kept)
