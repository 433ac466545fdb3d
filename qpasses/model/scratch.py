"""A temporary folder that lasts as long as something refers to it."""

from __future__ import annotations

import shutil
import stat
import tempfile
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from qpasses.base.errors import OutputError

PREFIX = ".qpasses-"
_PRIVATE = stat.S_IRWXU | stat.S_ISVTX
"""Not plain 0o700: on Windows that sets an owner-only ACL, which files keep when they move out."""


def unused_name(kind: str = "") -> str:
    return f"{PREFIX}{kind and kind + '-'}{uuid.uuid4().hex}"


@contextmanager
def needing(room: str) -> Iterator[None]:
    """Turn a failure to write in the temporary folder into an OutputError that asks for room."""
    try:
        yield
    except OSError as error:
        message = f"the temporary folder: {error.strerror}; set TMPDIR to one with {room}"
        raise OutputError(message) from error


class Scratch:
    def __init__(self, parent: Path | None = None) -> None:
        self.path = Path(parent or tempfile.gettempdir(), unused_name()).resolve()
        self.path.mkdir(_PRIVATE)
        self._finalizer = weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)

    def remove(self) -> None:
        # Detached last: if a signal cuts the removal short, it is finished at exit.
        shutil.rmtree(self.path, ignore_errors=True)
        self._finalizer.detach()
