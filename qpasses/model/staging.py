"""Write a model aside, and move it into place only when told to.

Files reach the destination by renames alone, in an order such that the model there is whole after
each one. So a failure or a kill at any moment leaves the old model or the new.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import onnx
import onnx_ir as ir

from qpasses.base.errors import OutputError
from qpasses.base.options import StrPath
from qpasses.model import formats, sources
from qpasses.model.destination import Destination, is_copy_of, locked, writing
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
        destination: StrPath | None,
        source: StoredModel | None = None,
        external: bool | None = None,
        reserved: Iterable[Path] = (),
    ) -> None:
        self._label = destination or "the temporary folder"
        self._external = bool(source and source.data_files) if external is None else external
        self._with_data: tuple[Skeleton, list[int]] | None = None
        """The model that has a data file, and the offsets of its weights there."""
        with writing(self._label):
            self._destination = None
            if destination is not None:
                self._destination = Destination(destination, source, self._external, reserved)
            place = self._destination.path if self._destination else None
            self._scratch = Scratch(place and place.parent)
            self.path = self._scratch.path / (place.name if place else "model.onnx")
            self.path.touch()

    def write(self, model: ir.Model | StoredModel) -> None:
        skeleton = model.skeleton() if isinstance(model, StoredModel) else sources.from_ir(model)[0]
        with writing(self._label):
            if skeleton.weights and (self._external or skeleton.size > MAX_MESSAGE_BYTES):
                self._write_with_data(skeleton)
            elif formats.is_text(self.path):
                self._encode(self.path, skeleton.whole())
            else:
                with self.path.open("wb") as file:
                    skeleton.write_whole(file)

    def commit(self) -> None:
        if self._destination:
            with writing(self._label), locked(self._destination.path.parent):
                self._move_to(self._destination)
            self.path = self._destination.path
            self.discard()

    def discard(self) -> None:
        self._scratch.remove()

    @property
    def _data(self) -> Path:
        return self._scratch.path / ("weights" if self.path.name != "weights" else "data")

    def _write_with_data(self, skeleton: Skeleton) -> None:
        with self._data.open("wb") as file:
            self._with_data = skeleton, skeleton.write_weights(file)
        self._point_at(self._data)

    def _point_at(self, data: Path) -> None:
        """Write the staged model so that it finds its weights under this file's name."""
        assert self._with_data is not None
        skeleton, offsets = self._with_data
        self._encode(self.path, skeleton.referring_to(os.fsencode(data.name).decode(), offsets))

    def _encode(self, path: Path, proto: onnx.ModelProto) -> None:
        if not formats.can_express(path, proto):
            raise OutputError(
                f"{self._label}: ONNX's text syntax cannot hold this model's sparse, complex or "
                "packed tensors, or all their digits; name it .onnx or .json"
            )
        path.write_bytes(formats.encode(path, proto))

    def _move_to(self, destination: Destination) -> None:
        """Choose the data's name only now: another run may have written here in the meantime."""
        place = destination.path
        if self._with_data is None:
            _replace(self.path, place, like=place)
            return
        final = destination.data_path(self._data)
        if is_copy_of(final, self._data):
            self._point_at(final)
            _replace(self.path, place, like=place)
        elif not final.exists():
            self._move_pair(self._data, final, place)
        else:
            # The old model needs the data's name until it is gone, so a copy of the new model
            # that knows its data by a spare name holds the place meanwhile.
            spare = destination.spare_data_path()
            self._move_pair(
                shutil.copyfile(self._data, self._data.with_name(spare.name)), spare, place
            )
            with suppress(OSError):  # The new model is in place, whatever happens now.
                self._point_at(final)
                _replace(self._data, final, like=place)
                _replace(self.path, place, like=place)
                spare.unlink()

    def _move_pair(self, data: Path, final: Path, place: Path) -> None:
        """Move the model and its data, or neither. The data's final name must be free."""
        self._point_at(final)
        try:
            _replace(data, final, like=place)
            _replace(self.path, place, like=place)
        finally:
            if self.path.exists() and not data.exists():
                final.unlink()


def _replace(staged: Path, final: Path, like: Path) -> None:
    if like.exists():
        take_over(staged, like)
    staged.replace(final)


def take_over(staged: Path, like: Path) -> None:
    """Make a file ready to replace another: safely on disk, and with the same permissions."""
    with staged.open("r+b") as file:
        os.fsync(file.fileno())  # Else a power cut loses both the old file and the new.
    shutil.copymode(like, staged)
