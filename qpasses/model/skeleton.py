"""A model split into a small protobuf message and its large weights, and put together again."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import BinaryIO

import onnx
import onnx_ir as ir
from onnx import TensorProto

from qpasses.model.tensor_check import check_data, check_header
from qpasses.model.tensors import byte_count, clear_data, is_large, refer, tensors_in
from qpasses.model.wire import Splicer

_ALIGNMENT = 64
_PAGE_ALIGNMENT, _MAPPED_FROM = 2**16, 2**20
"""Runtimes map large weights, from offsets that Windows wants a multiple of 64 KiB."""


class Tokens:
    """Short stand-ins for raw data, which no model can contain by chance or by design."""

    def __init__(self) -> None:
        self.prefix = os.urandom(16)

    def make(self, number: int) -> bytes:
        return self.prefix + b"%d" % number

    def number(self, data: bytes) -> int | None:
        return int(data.removeprefix(self.prefix)) if data.startswith(self.prefix) else None


@dataclass(frozen=True)
class Weight:
    slot: TensorProto
    """Its place in the skeleton."""
    data: ir.TensorProtocol

    def __len__(self) -> int:
        return self.data.nbytes

    @property
    def source(self) -> Hashable:
        """Identify the bytes, which a tied embedding and head may share in one file."""
        if isinstance(data := self.data, ir.ExternalTensor):
            return str(data.location), data.offset, data.nbytes
        return id(data)

    def write(self, file: BinaryIO) -> None:
        if isinstance(self.data, ir.ExternalTensor):
            self.data.tofile(file)
        else:
            file.write(self.data.tobytes())


@dataclass(frozen=True)
class Skeleton:
    """Each way of putting it together overwrites the weights' slots in `proto`."""

    proto: onnx.ModelProto
    weights: list[Weight]

    @classmethod
    def gather(
        cls, proto: onnx.ModelProto, elsewhere: Callable[[TensorProto], ir.TensorProtocol | None]
    ) -> Skeleton:
        """Take over the message. `elsewhere` gives the data of a tensor that holds none itself."""
        weights = []
        for tensor, is_weight in tensors_in(proto):
            check_header(tensor)
            if (data := elsewhere(tensor)) is None:
                check_data(tensor)
            if is_weight and is_large(tensor.data_type, byte_count(tensor)):
                if data is None:
                    data = ir.serde.TensorProtoTensor(_copy(tensor))
                clear_data(tensor)
                weights.append(Weight(tensor, data))
            elif data is not None:
                embed(Weight(tensor, data))
        return cls(proto, weights)

    @property
    def size(self) -> int:
        """Count its bytes as one file, give or take a few for each weight."""
        return self.proto.ByteSize() + sum(map(len, self.weights))

    def whole(self) -> onnx.ModelProto:
        for weight in self.weights:
            embed(weight)
        return self.proto

    def write_whole(self, file: BinaryIO) -> None:
        """Write what protobuf would write for `whole`, one weight at a time."""
        tokens = Tokens()
        by_token = {tokens.make(number): weight for number, weight in enumerate(self.weights)}
        for token, weight in by_token.items():
            clear_data(weight.slot)
            weight.slot.raw_data = token
        encoded = self.proto.SerializeToString()
        splicer = Splicer(
            encoded,
            concerns=lambda start, end: encoded.find(tokens.prefix, start, end) >= 0,
            swap=lambda start, end: by_token[encoded[start:end]],
        )
        for piece in splicer.pieces():
            if isinstance(piece, Weight):
                piece.write(file)
            else:
                file.write(piece)

    def write_weights(self, file: BinaryIO) -> list[int]:
        """Write the weights as external data; give their offsets. Shared bytes stay shared."""
        offsets: dict[Hashable, int] = {}
        for weight in self.weights:
            if weight.source not in offsets:
                alignment = _PAGE_ALIGNMENT if len(weight) >= _MAPPED_FROM else _ALIGNMENT
                file.write(bytes(-file.tell() % alignment))
                offsets[weight.source] = file.tell()
                weight.write(file)
        return [offsets[weight.source] for weight in self.weights]

    def referring_to(self, location: str, offsets: list[int]) -> onnx.ModelProto:
        for weight, offset in zip(self.weights, offsets, strict=True):
            refer(weight.slot, location, offset, len(weight))
        return self.proto


def embed(weight: Weight) -> None:
    clear_data(weight.slot)
    weight.slot.raw_data = weight.data.tobytes()


def _copy(tensor: TensorProto) -> TensorProto:
    copy = TensorProto()
    copy.CopyFrom(tensor)
    return copy
