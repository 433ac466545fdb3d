"""Write a model aside, and move it into place only when told to.

Files reach the destination by renames alone, in an order such that the model there is whole after
each one. So a failure or a kill at any moment leaves the old model or the new.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import onnx
import onnx_ir as ir

from qpasses.errors import OutputError
from qpasses.model import formats, sources
from qpasses.model.destination import Destination, is_copy_of
from qpasses.model.limits import MAX_MESSAGE_BYTES
from qpasses.model.scratch import Scratch
from qpasses.model.skeleton import Skeleton
from qpasses.model.stored import StoredModel


class Staging:
    """A folder beside the destination, or a temporary one if there is no destination.

    `source` is the model that the run began with. Weights go to a data file if `external` says
    so; by default, if the source kept them so; and always if they do not fit in one message.
    """

    def __init__(
        self,
        destination: Path | None,
        source: StoredModel | None = None,
        external: bool | None = None,
    ) -> None:
        self._label = destination or "the temporary folder"
        self._external = bool(source and source.data_files) if external is None else external
        self._data: Path | None = None
        """The staged data file, unless the destination has the same already."""
        self._bridge: tuple[Path, Path] | None = None
        with self._writing():
            self._destination = destination and Destination(destination, source, self._external)
            place = self._destination.path if self._destination else None
            self._scratch = Scratch(place and place.parent)
            self.path = self._scratch.path / (place.name if place else "model.onnx")
            self.path.touch()

    def write(self, model: ir.Model | StoredModel) -> None:
        skeleton = model.skeleton() if isinstance(model, StoredModel) else sources.from_ir(model)[0]
        with self._writing():
            if skeleton.weights and (self._external or skeleton.size > MAX_MESSAGE_BYTES):
                self._write_with_data(skeleton)
            elif formats.is_text(self.path):
                self._encode(self.path, skeleton.whole())
            else:
                with self.path.open("wb") as file:
                    skeleton.write_whole(file)

    def commit(self) -> None:
        if self._destination:
            with self._writing():
                self._move_to(self._destination.path)
            self.path = self._destination.path
            self.discard()

    def discard(self) -> None:
        self._scratch.remove()

    def _write_with_data(self, skeleton: Skeleton) -> None:
        data = self.path.with_name(f"{self.path.name}.data")
        with data.open("wb") as file:
            offsets = skeleton.write_weights(file)
        if self._destination:
            final = self._destination.data_path(data)
            is_there = is_copy_of(final, data)
            data = data.rename(data.with_name(final.name))
            self._data = None if is_there else data
            if final.exists() and not is_there:
                bridge = self.path.with_name(f"bridge-{self.path.name}")
                spare = data.with_name(self._destination.spare_data_path().name)
                self._encode(bridge, skeleton.referring_to(spare.name, offsets))
                self._bridge = bridge, shutil.copyfile(data, spare)
        self._encode(self.path, skeleton.referring_to(data.name, offsets))

    def _encode(self, path: Path, proto: onnx.ModelProto) -> None:
        if not formats.can_express(path, proto):
            raise OutputError(
                f"{self._label}: ONNX's text syntax cannot hold this model's sparse, complex or "
                "packed tensors; name it .onnx or .json"
            )
        path.write_bytes(formats.encode(path, proto))

    def _move_to(self, place: Path) -> None:
        if place.exists():
            for staged in self._scratch.path.iterdir():
                _flush(staged)
                shutil.copymode(place, staged)
        if self._data is None:
            self.path.replace(place)
        elif self._bridge is None:
            _move_pair(self.path, self._data, place)
        else:
            # The old model needs the data's name until it is gone, so a copy of the new model
            # that knows its data by a spare name holds the place meanwhile.
            bridge, spare = self._bridge
            _move_pair(bridge, spare, place)
            with suppress(OSError):  # The new model is in place, whatever happens now.
                self._data.replace(place.with_name(self._data.name))
                self.path.replace(place)
                place.with_name(spare.name).unlink()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OutputError(f"{self._label}: {(error.strerror or str(error)).lower()}") from error


def _move_pair(model: Path, data: Path, place: Path) -> None:
    """Move both or neither. The data's name must be free."""
    moved = place.with_name(data.name)
    try:
        data.replace(moved)
        model.replace(place)
    finally:
        if model.exists() and not data.exists():
            moved.unlink()


def _flush(path: Path) -> None:
    """A file that replaces another must reach the disk first, or a power cut loses both."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())
