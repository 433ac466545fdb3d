"""A model as it is stored, before any change."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeAlias

import onnx
import onnx_ir as ir

from qpasses.base.errors import InvalidModelError, UsageError
from qpasses.base.options import StrPath
from qpasses.model import sources
from qpasses.model.external import DataFiles
from qpasses.model.scratch import Scratch, needing
from qpasses.model.skeleton import Skeleton, embed
from qpasses.model.tensors import FileTensor, refer

DATA_SUFFIX, _OPTIMUM_DATA_SUFFIX = ".data", "_data"
_LARGE_BYTES = 2**28
_IN_MEMORY = "the model"
_EMBEDDED_BYTES, _MOST_EMBEDDED_BYTES = 2**24, 2**29


@dataclass(frozen=True)
class StoredModel:
    proto: onnx.ModelProto
    """Never modified. Large tensors may be external-data references, relative to `folder`."""
    folder: Path
    size: int
    """Bytes on disk, external data included."""
    label: str
    """What messages call the model."""
    path: Path | None = None
    data_files: frozenset[Path] = frozenset()
    """The real paths of the external data that the source named."""
    owner: object = field(default=None, repr=False)
    """Keeps `folder` in being, if it is temporary."""
    data_suffix: str = DATA_SUFFIX
    """What follows a model's name in that of its data. Optimum and transformers.js rely on it."""
    stamps: Mapping[Path, object] = field(default_factory=dict, repr=False)
    """The state of each file when the model was read."""

    @property
    def is_large(self) -> bool:
        """A large model is never loaded or run twice at once."""
        return self.size > _LARGE_BYTES

    def check_unchanged(self) -> None:
        """Fail if a file has changed since it was read, as weights are read late, by offset."""
        with blaming(self.label):
            if any(_stamp(path) != stamp for path, stamp in self.stamps.items()):
                raise InvalidModelError("it changed while it was being read; run again")

    def skeleton(self) -> Skeleton:
        return sources.from_proto(self.proto, DataFiles(self.folder, owner=self.owner))


ModelSource: TypeAlias = StrPath | onnx.ModelProto | ir.Model | StoredModel


def read(source: ModelSource) -> StoredModel:
    """Read a model of any size cheaply: weights that are on disk stay there."""
    if isinstance(source, StoredModel):
        return source
    if isinstance(source, str | os.PathLike):
        with blaming(os.fspath(source)):
            return _read_file(Path(source))
    with blaming(_IN_MEMORY):
        if isinstance(source, ir.Model):
            return _read_ir(source)
        if isinstance(source, onnx.ModelProto):
            return _read_proto(source)
    raise UsageError(
        f"a model is a path, a ModelProto or an onnx_ir.Model, not {type(source).__name__}"
    )


@contextmanager
def blaming(label: str) -> Iterator[None]:
    """Put the model's name before what is wrong with it."""
    try:
        yield
    except InvalidModelError as error:
        raise InvalidModelError(f"{label}: {error}") from error
    except OSError as error:
        raise InvalidModelError(f"{label}: {(error.strerror or str(error)).lower()}") from error


def _read_file(path: Path) -> StoredModel:
    if path.is_dir():
        raise InvalidModelError("it is a directory; name a model in it")
    size, real = path.stat().st_size, path.resolve()
    stamps = {real: _stamp(real)} if real.is_file() else {}
    files = DataFiles(path.parent, real.parent)
    stored = _store(sources.from_file(path, files), size, str(path))
    files.sizes.pop(real, None)
    size += sum(files.sizes.values())
    stamps |= {file: _stamp(file) for file in files.sizes}
    is_optimum = any(f".onnx{_OPTIMUM_DATA_SUFFIX}" in name for name in files.locations)
    return replace(
        stored,
        size=size,
        path=real,
        data_files=frozenset(files.sizes),
        data_suffix=_OPTIMUM_DATA_SUFFIX if is_optimum else DATA_SUFFIX,
        stamps=stamps,
    )


def _stamp(path: Path) -> object:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _read_proto(proto: onnx.ModelProto) -> StoredModel:
    if not proto.HasField("graph"):
        raise InvalidModelError("it has no graph")
    files = DataFiles(Path())
    with sources.converting():
        skeleton = sources.from_proto(proto, files)
    return replace(_store(skeleton, skeleton.size, _IN_MEMORY), data_files=frozenset(files.sizes))


def _read_ir(model: ir.Model) -> StoredModel:
    skeleton, data_files = sources.from_ir(model)
    return replace(_store(skeleton, skeleton.size, _IN_MEMORY), data_files=data_files)


def _store(skeleton: Skeleton, size: int, label: str) -> StoredModel:
    """Refer to the weights that are on disk. Embed the others, unless they are the bulk."""
    on_disk = [weight.data for weight in skeleton.weights if isinstance(weight.data, FileTensor)]
    disk_bytes = sum(tensor.nbytes for tensor in on_disk)
    memory_bytes = sum(map(len, skeleton.weights)) - disk_bytes
    if memory_bytes > min(disk_bytes + _EMBEDDED_BYTES, _MOST_EMBEDDED_BYTES):
        return _spill(skeleton, size, label)
    paths = {Path(location) for location in {tensor.location for tensor in on_disk}}
    folder = Path(os.path.commonpath([path.parent for path in paths])) if paths else Path.cwd()
    locations = {path: path.relative_to(folder).as_posix() for path in paths}
    if not all(map(str.isprintable, [str(folder), *locations.values()])):
        return _spill(skeleton, size, label)  # Such a name may not be text that protobuf takes.
    for weight in skeleton.weights:
        if isinstance(data := weight.data, FileTensor):
            refer(weight.slot, locations[Path(data.location)], data.offset or 0, len(weight))
        else:
            embed(weight)
    return StoredModel(
        skeleton.proto, folder, size, label, owner=[tensor.owner for tensor in on_disk]
    )


def _spill(skeleton: Skeleton, size: int, label: str) -> StoredModel:
    with needing(f"room for {label}"):
        scratch = Scratch()
        with (scratch.path / "weights").open("wb") as file:
            proto = skeleton.referring_to("weights", skeleton.write_weights(file))
    return StoredModel(proto, scratch.path, size, label, owner=scratch)
