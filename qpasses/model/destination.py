"""Where a model and its data may be written, at no other model's cost."""

from __future__ import annotations

import filecmp
import itertools
import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from qpasses.base.errors import InvalidModelError, OutputError
from qpasses.base.options import StrPath
from qpasses.model import formats
from qpasses.model.scratch import PREFIX
from qpasses.model.stored import DATA_SUFFIX, StoredModel, read


class Destination:
    def __init__(
        self, named: StrPath, source: StoredModel | None, external: bool, reserved: Iterable[Path]
    ) -> None:
        """Check the name. `reserved` are the run's other files, which the data may not replace."""
        if os.path.basename(named) in ("", "."):  # noqa: PTH119  Path drops a final slash.
            raise OutputError(f"{named}: it is a folder; name a file in it")
        self.path = _through_link(Path(named), external)
        in_place = source is not None and source.path == Path(os.path.realpath(named))
        self._source_data = source.data_files if source and not in_place else frozenset()
        self._data_suffix = source.data_suffix if source else DATA_SUFFIX
        self._reserved = {Path(os.path.realpath(path)) for path in reserved}
        if fault := self._fault():
            raise OutputError(f"{named}: {fault}")

    def _fault(self) -> str | None:
        path = self.path
        if path.suffix.lower() == ".ort":
            return "qpasses does not write the .ort form; name it .onnx and convert that"
        if not path.parent.is_dir():
            return "its folder does not exist"
        if not path.exists():
            return None
        if not path.is_file():
            return "it is a folder; name a file in it" if path.is_dir() else "it is not a file"
        if not os.access(path, os.W_OK):
            return "the file is read-only"
        if path in self._source_data or (not formats.form_of(path) and path in self._others_data()):
            return "it holds the external data of a model; choose another name"
        return None

    def data_path(self, staged: Path) -> Path:
        """Pick the first name that is free, holds these bytes, or serves only the old model."""
        own = data_files(self.path) - self._others_data()
        return next(
            path
            for path in self._data_paths()
            if not os.path.lexists(path)
            or is_copy_of(path, staged)
            or (path in own and _is_plain_file(path))
        )

    def spare_data_path(self) -> Path:
        return next(itertools.filterfalse(os.path.lexists, self._data_paths()))

    def _data_paths(self) -> Iterator[Path]:
        stem = "".join(letter if letter.isprintable() else "_" for letter in self.path.name)
        for number in itertools.count():
            path = self.path.with_name(f"{stem}{f'.{number}' if number else ''}{self._data_suffix}")
            if path not in self._reserved:
                yield path

    def _others_data(self) -> frozenset[Path]:
        """Give the data files of the input, and of the other models in this folder."""
        files = filter(Path.is_file, self.path.parent.iterdir())
        others = (
            file for file in files if formats.may_be_model(file) and file.resolve() != self.path
        )
        return self._source_data.union(*map(data_files, others))


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other runs from moving files into the folder. A killed process lets go."""
    if sys.platform == "win32":
        handle = None
        while handle is None:
            with suppress(FileExistsError):
                handle = os.open(folder / f"{PREFIX}lock", os.O_CREAT | os.O_EXCL | os.O_TEMPORARY)
            time.sleep(0.01)
    else:
        import fcntl

        handle = os.open(folder, os.O_RDONLY)
        with suppress(OSError):  # Some network file systems cannot lock a folder.
            fcntl.flock(handle, fcntl.LOCK_EX)
    try:
        yield
    finally:
        os.close(handle)


@contextmanager
def writing(label: object) -> Iterator[None]:
    """Turn a failure of the file system into an OutputError about what is being written."""
    try:
        yield
    except OSError as error:
        raise OutputError(f"{label}: {(error.strerror or str(error)).lower()}") from error


def _through_link(named: Path, external: bool) -> Path:
    """Give the file to write: a link's target, but for two cases where it is the link.

    Runtimes look for data beside the name they are given. And a target with another suffix is a
    blob in a store such as the Hugging Face cache, which other names may share.
    """
    beside, real = Path(os.path.realpath(named.parent), named.name), Path(os.path.realpath(named))
    if real.suffix != named.suffix or (external and real.parent != beside.parent):
        return beside
    return real


def data_files(model: Path) -> frozenset[Path]:
    """Give the external data of a model file. A pipe is left unread."""
    with suppress(InvalidModelError):
        return read(model).data_files if model.is_file() else frozenset()
    return frozenset()


def is_same_file(first: StrPath, second: StrPath) -> bool:
    """Tell whether two names lead to one file, through links too. Neither need exist."""
    with suppress(OSError):
        return Path(first).samefile(second)
    return os.path.realpath(first) == os.path.realpath(second)


def is_copy_of(path: Path, staged: Path) -> bool:
    return _is_plain_file(path) and filecmp.cmp(path, staged, shallow=False)


def _is_plain_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()
