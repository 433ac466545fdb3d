"""A model as it is stored, before any change."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from qpasses.errors import InvalidModelError
from qpasses.options import StrPath

ModelSource: TypeAlias = StrPath | onnx.ModelProto | ir.Model


@dataclass(frozen=True)
class StoredModel:
    proto: onnx.ModelProto
    """Never modified. Large tensors may be external-data references, relative to `folder`."""
    folder: Path
    size: int
    """Bytes on disk, external data included."""
    label: str
    """What messages call the model."""


def read(source: ModelSource) -> StoredModel:
    if isinstance(source, ir.Model):
        source = ir.serde.serialize_model(source)
    if isinstance(source, onnx.ModelProto):
        return StoredModel(source, Path.cwd(), source.ByteSize(), "the model")
    path = Path(source)
    try:
        proto = onnx.load(path)
    except (OSError, DecodeError) as error:
        raise InvalidModelError(f"{path}: {error}") from error
    return StoredModel(proto, path.resolve().parent, path.stat().st_size, str(path))
