"""Samples as people save them: files, folders, stacked arrays, and what data loaders yield."""

from __future__ import annotations

import math
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from os import PathLike
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from qpasses.base.arrays import Array
from qpasses.base.errors import UsageError

UNNAMED = "arr_"
"""numpy.savez calls its unnamed arrays this, and a number."""
MAX_PACKED_BYTES = 1 << 31
"""Of one array in an .npz, which must be unpacked whole. An .npy is mapped, and has no limit."""
_DAMAGE = (
    ValueError, EOFError, NotImplementedError, RuntimeError, SyntaxError, TokenError, DecodeError,
    zipfile.BadZipFile, zlib.error,
)  # fmt: skip


@dataclass(frozen=True)
class Source:
    """One sample, or a stack of them. Its arrays are read only when they are asked for."""

    label: str
    """What messages call it."""
    values: Mapping[str, Any]
    is_one: bool = False
    """It is known to be one call of the model, however large its batch."""

    def shape(self, key: str) -> tuple[int, ...]:
        if isinstance(self.values, _Archive):
            return self.values.shapes[key]
        return tuple(getattr(self.values[key], "shape", ()))


def sources_in(given: Any, number: int) -> Iterator[Source]:
    """Open one item of `inputs`, which is the `number`th."""
    if isinstance(given, Source):
        yield given
    elif isinstance(given, str | PathLike):
        yield from map(_opened, _files(Path(given)))
    else:
        yield Source(f"inputs[{number}]", _by_key(given))


def _by_key(given: Any) -> Mapping[str, Any]:
    if hasattr(given, "keys"):
        return given  # type: ignore[no-any-return]
    parts = given if isinstance(given, tuple | list) else ()
    shapes = {tuple(part.shape) if hasattr(part, "shape") else None for part in parts}
    if parts and (hasattr(parts[0], "keys") or isinstance(parts[0], tuple)):
        return _by_key(parts[0])  # The inputs, and then a label.
    if parts and hasattr(parts[0], "shape") and (isinstance(given, tuple) or len(shapes) > 1):
        return {f"{UNNAMED}{at}": part for at, part in enumerate(parts)}
    return {f"{UNNAMED}0": given}


def _files(path: Path) -> list[Path]:
    """List a folder's samples. Subfolders take turns, so that the last few are not one class."""
    if not path.is_dir() or any(path.glob("input_*.pb")):
        return [path]
    sets = (tensor.parent for tensor in path.rglob("input_0.pb"))
    arrays = (file for file in path.rglob("*") if file.suffix.lower() in (".npz", ".npy"))
    by_folder = defaultdict(list)
    for file in sorted((*arrays, *sets)):
        if not any(part.startswith(".") for part in file.relative_to(path).parts):
            by_folder[file.parent].append(file)
    if not by_folder:
        raise UsageError(f"{path}: the folder has no .npz, .npy or test_data_set in it")
    places = {f: (k + 0.5) / len(own) for own in by_folder.values() for k, f in enumerate(own)}
    return sorted(places, key=places.__getitem__)


def _opened(path: Path) -> Source:
    with _reading(path):
        if path.is_dir():
            return Source(str(path), dict(_test_data(path)))
        return Source(str(path), _Archive(path))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror or error}") from error
    except _DAMAGE as error:
        raise UsageError(
            f"{path}: it is damaged, or not an .npz or .npy of plain arrays; "
            "write it with numpy.savez"
        ) from error


class _Archive(Mapping[str, Array]):
    """An .npz or .npy, of which only the headers have been read."""

    def __init__(self, path: Path) -> None:
        self._path, self._is_packed = path, zipfile.is_zipfile(path)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._bytes: dict[str, int] = {}
        if not self._is_packed:
            self.shapes[f"{UNNAMED}0"] = np.lib.format.open_memmap(path, "r").shape
            return
        with zipfile.ZipFile(path) as archive:
            for name in (name for name in archive.namelist() if name.endswith(".npy")):
                with archive.open(name) as member:
                    is_first = np.lib.format.read_magic(member) == (1, 0)
                    header = getattr(np.lib.format, f"read_array_header_{1 if is_first else 2}_0")
                    shape, _, dtype = header(member)
                key = name.removesuffix(".npy")
                self.shapes[key], self._bytes[key] = shape, math.prod(shape) * dtype.itemsize
        if not self.shapes:
            raise ValueError("it holds no array")

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)

    def __contains__(self, key: object) -> bool:
        return key in self.shapes

    def __hash__(self) -> int:
        return id(self)

    def __eq__(self, other: object) -> bool:
        return self is other

    def __getitem__(self, key: str) -> Array:
        if self._bytes.get(key, 0) > MAX_PACKED_BYTES:
            raise UsageError(
                f"{self._path}: {key!r} takes {self._bytes[key] / 2**30:,.1f} GiB, and the limit "
                f"is {MAX_PACKED_BYTES >> 30}; save a sample to a file, or the stack as an .npy"
            )
        with _reading(self._path):
            if not self._is_packed:
                return np.lib.format.open_memmap(self._path, "r")
            if key not in (unpacked := _unpacked_from(self)):
                with np.load(self._path) as archive:
                    unpacked[key] = archive[key]
            return unpacked[key]


@lru_cache(maxsize=1)
def _unpacked_from(_: _Archive) -> dict[str, Array]:
    """Keep the arrays of the latest file, since each sample of a stack asks for them again."""
    return {}


def _test_data(folder: Path) -> Iterator[tuple[str, Array]]:
    for path in folder.glob("input_*.pb"):
        tensor = onnx.TensorProto.FromString(path.read_bytes())
        name = tensor.name or UNNAMED + path.stem.removeprefix("input_")
        if onnx.external_data_helper.uses_external_data(tensor):
            raise UsageError(f"{path} holds no data of its own")
        yield name, onnx.numpy_helper.to_array(tensor)
