"""Swap tensors' raw data in an encoded model without decoding the rest of it.

Reading swaps each large payload for a short token before protobuf parses the bytes, and writing
swaps the tokens back. Every other byte passes through, so protobuf alone decides what it means.
"""

from __future__ import annotations

from collections.abc import Callable, Sized
from dataclasses import dataclass
from mmap import mmap
from typing import Generic, TypeVar

from google.protobuf.message import DecodeError

_Piece = TypeVar("_Piece", bound=Sized)

_VARINT, _LENGTH, _GROUP = 0, 2, 3
_FIXED_BYTES = {1: 8, 5: 4}
_WIRE_TYPES = {_VARINT, _LENGTH, *_FIXED_BYTES}
_MAX_DEPTH = 100
"""protobuf's own bound on nested messages."""

_LEADS_TO = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 11: "graph"},
    "tensor": {9: "raw_data"},
}
"""The fields of onnx.proto on the way to raw data, by number."""


@dataclass(frozen=True)
class Splicer(Generic[_Piece]):
    """Both functions take the start and end of a field's bytes."""

    encoded: bytes | mmap
    concerns: Callable[[int, int], bool]
    """Whether the field is, or may hold, raw data to swap."""
    swap: Callable[[int, int], _Piece]

    def pieces(self) -> list[bytes | _Piece]:
        """Give the new encoding, in order."""
        return self._message("model", 0, len(self.encoded), 0)

    def _message(self, kind: str, start: int, end: int, depth: int) -> list[bytes | _Piece]:
        encoded, inner_kinds = self.encoded, _LEADS_TO[kind]
        pieces: list[bytes | _Piece] = []
        position = copied = start
        while position < end:
            tag, after_tag = _varint(encoded, position, end)
            if tag & 7 == _GROUP:
                break  # ONNX has none; leave the rest of the message to protobuf.
            if tag < 8 or tag & 7 not in _WIRE_TYPES:
                raise DecodeError("a field has no valid tag")
            if tag & 7 in _FIXED_BYTES:
                position = after_tag + _FIXED_BYTES[tag & 7]
                continue
            number, position = _varint(encoded, after_tag, end)
            if tag & 7 == _VARINT:
                continue
            body, position = position, position + number
            if position > end:
                raise DecodeError("a field runs past the end of its message")
            inner = inner_kinds.get(tag >> 3)
            if inner and depth < _MAX_DEPTH and self.concerns(body, position):
                new = self._field(inner, body, position, depth + 1)
                pieces += [encoded[copied:after_tag], _encode_varint(sum(map(len, new))), *new]
                copied = position
        return [*pieces, encoded[copied:end]]

    def _field(self, kind: str, start: int, end: int, depth: int) -> list[bytes | _Piece]:
        if kind == "raw_data":
            return [self.swap(start, end)]
        return self._message(kind, start, end, depth)


def _varint(encoded: bytes | mmap, position: int, end: int) -> tuple[int, int]:
    """Give the number that starts here, and where it ends."""
    number = shift = 0
    while position < end and shift < 64:
        byte = encoded[position]
        position += 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number, position
        shift += 7
    raise DecodeError("a number runs past the end of its message")


def _encode_varint(number: int) -> bytes:
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])
