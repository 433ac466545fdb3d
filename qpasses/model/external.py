"""Follow a reference to external data, within the model's folder and nowhere else."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path, PurePath

from onnx import TensorProto

from qpasses.base.errors import InvalidModelError
from qpasses.model.tensors import FileTensor, byte_count


class DataFiles:
    """The data files of one model.

    A model that is a symbolic link has two folders, the link's and its target's. That is how a
    Hugging Face cache looks: the data is named in the first, and lies in one of its blob stores.
    """

    def __init__(self, *folders: Path, owner: object = None) -> None:
        self._folders = [Path(os.path.realpath(folder)) for folder in folders]
        self._trusted = [*self._folders, *_blob_stores(self._folders)]
        self._owner = owner
        self.locations: dict[str, Path] = {}
        self.sizes: dict[Path, int] = {}
        """The files found so far, by real path."""

    def follow(self, tensor: TensorProto) -> FileTensor:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, needed = entries.get("location", ""), byte_count(tensor)
        path = self.locate(location)
        offset, length = entries.get("offset", "0"), entries.get("length", str(needed))
        if not (_is_number(offset) and _is_number(length) and int(length) in (0, needed)):
            raise InvalidModelError(
                f"tensor {tensor.name!r} needs {needed} bytes of external data, "
                f"but gives offset {offset!r} and length {length!r}"
            )
        if (end := int(offset) + needed) > self.sizes[path]:
            raise InvalidModelError(
                f"the external data {location!r} is cut short: it has {self.sizes[path]} bytes and "
                f"tensor {tensor.name!r} ends at {end}; copy or download it again"
            )
        return FileTensor(tensor, path, int(offset), self._owner)

    def locate(self, location: str) -> Path:
        if location not in self.locations:
            path = self.locations[location] = self._resolve(location)
            self.sizes[path] = path.stat().st_size
        return self.locations[location]

    def _resolve(self, location: str) -> Path:
        subject = f"the external data {location!r}"
        if not isinstance(location, str) or not location or "\0" in location:
            raise InvalidModelError(f"{subject} is not a file name")
        if PurePath(location).anchor or PurePath(os.path.normpath(location)).parts[:1] == ("..",):
            raise InvalidModelError(f"{subject} lies outside the model's folder")
        name = os.fsdecode(location.encode())  # A model's text is UTF-8 in every locale.
        named = (Path(os.path.realpath(folder / name)) for folder in self._folders)
        if (path := next(filter(os.path.isfile, named), None)) is None:
            raise InvalidModelError(f"{subject} is missing; put it beside the model")
        if not any(map(path.is_relative_to, self._trusted)):
            raise InvalidModelError(
                f"{subject} is a link that leads outside the model's folder; copy the file there"
            )
        if not os.access(path, os.R_OK):
            raise InvalidModelError(f"{subject} is not readable")
        return path


def blob_store_of(folder: Path) -> Path | None:
    """Give the store of a cache that a folder is, as `blobs`, or is a shard of, as `blobs/xx`."""
    if folder.name == "blobs":
        return folder
    return folder.parent if folder.parent.name == "blobs" and len(folder.name) == 2 else None


def _blob_stores(folders: list[Path]) -> Iterator[Path]:
    """List the stores of a cached model: its repository's, and the one that the cache shares."""
    for folder in folders:
        if store := blob_store_of(folder):
            yield store
        for above in folder.parents:
            if above.name == "snapshots":
                yield from (above.parent / "blobs", above.parent.parent / "blobs")


def _is_number(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 20
