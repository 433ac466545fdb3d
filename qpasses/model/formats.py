"""The forms a model file takes, told apart by suffix, and what a file is when it is no model."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import onnx
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError

from qpasses.base.errors import InvalidModelError
from qpasses.model.limits import MAX_NESTING
from qpasses.model.tensors import tensors_in

_BINARY, _TEXT_SYNTAX = "protobuf", "onnxtxt"
_OPENING = re.compile(rb"\x08[\x01-\x40]([\x12\x1a\x22\x28\x32\x3a\x42]|$)")
"""How every writer starts a binary model: the IR version, then the tag of a later field."""
_PARSE_ERRORS = (
    DecodeError, json_format.Error, text_format.Error, onnx.parser.ParseError, ValueError,
    RuntimeError, IndexError, TypeError,
)  # fmt: skip

_LOOKALIKES = {
    b"version https://git-lfs": "a Git LFS pointer, not the model; run `git lfs pull`",
    b"<": "a web page, not a model; download the raw file",
    b"PK\3\4": "a zip archive or PyTorch checkpoint; unpack it or export it to ONNX",
    b"\x1f\x8b": "compressed with gzip; unpack it",
    b"GGUF": "a GGUF file, not an ONNX model",
}
_FLATBUFFERS = {
    b"ORTM": "an .ort file, which cannot be edited; use the .onnx file it was made from",
    b"TFL3": "a TensorFlow Lite model; convert it to ONNX",
}


def form_of(path: Path) -> str | None:
    """Give onnx's name for the form that the suffix stands for."""
    return onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower())


def is_text(path: Path) -> bool:
    return form_of(path) not in (None, _BINARY)


def may_be_model(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return bool(form_of(path) or _OPENING.match(file.read(3)))
    return False


def parse(path: Path, content: bytes) -> onnx.ModelProto:
    with explaining(path), _serializer(path) as serializer:
        given = content.decode("utf-8-sig") if is_text(path) else content
        return require_graph(serializer.deserialize_proto(given, onnx.ModelProto()))


def encode(path: Path, proto: onnx.ModelProto) -> bytes:
    with _serializer(path) as serializer:
        encoded: bytes = serializer.serialize_proto(proto)
    return encoded


def can_express(path: Path, proto: onnx.ModelProto) -> bool:
    """Say whether the form can hold the model. The text syntax loses some tensors."""
    if form_of(path) != _TEXT_SYNTAX:
        return True
    try:
        again = onnx.parser.parse_model(onnx.printer.to_text(proto))
    except _PARSE_ERRORS:
        return False
    return _values(again) == _values(proto)  # onnx 1.20 also drops the last digits of floats.


def _values(proto: onnx.ModelProto) -> list[str]:
    """Spell the elements of each tensor that holds its own, so that a NaN equals a NaN."""
    tensors = (tensor for tensor, _ in tensors_in(proto) if not tensor.external_data)
    return [str(onnx.numpy_helper.to_array(tensor).tolist()) for tensor in tensors]


def require_graph(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Reject a message with no graph: almost any short run of bytes is some message."""
    if not proto.HasField("graph"):
        raise DecodeError("it has no graph")
    return proto


@contextmanager
def explaining(path: Path) -> Iterator[None]:
    """Turn a failure to parse the file into what is wrong with it."""
    try:
        yield
    except _PARSE_ERRORS as error:
        raise InvalidModelError(_diagnose(path, error)) from error


def _diagnose(path: Path, error: Exception) -> str:
    if not path.is_file():
        return "the stream is not an ONNX model"
    with path.open("rb") as file:
        head = file.read(256)
    if not head:
        return "the file is empty"
    if kind := _FLATBUFFERS.get(head[4:8]) or _lookalike(head):
        return f"the file is {kind}"
    if "MaxDepth" in str(error) or "recursion depth" in str(error):
        return f"it is nested too deeply; the limit for subgraphs is {MAX_NESTING}"
    if is_text(path):
        return f"the file is not a model in {form_of(path)} form: {one_line(error)}"
    if _OPENING.match(head):
        return f"the file is cut short or damaged ({one_line(error)}); copy or download it again"
    return "the file is not an ONNX model; a text form needs the suffix .onnxtxt, .json or .txtpb"


def _lookalike(head: bytes) -> str | None:
    start = head.removeprefix(b"\xef\xbb\xbf").lstrip()
    if start.startswith(b"<") and b"ir_version" in start:
        return None  # ONNX's text syntax opens with the same bracket.
    return next((kind for magic, kind in _LOOKALIKES.items() if start.startswith(magic)), None)


def one_line(message: object) -> str:
    text = " ".join(str(message).replace("\\n", " ").split())
    return text if len(text) <= 240 else f"{text[:140]} ... {text[-95:]}"


@contextmanager
def _serializer(path: Path) -> Iterator[onnx.serialization.ProtoSerializer]:
    with warnings.catch_warnings(action="ignore"):  # onnx calls its text syntax experimental.
        yield onnx.serialization.registry.get(form_of(path) or _BINARY)
