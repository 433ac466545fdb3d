"""A temporary folder that lasts as long as something refers to it."""

from __future__ import annotations

import shutil
import tempfile
import weakref
from pathlib import Path


class Scratch:
    def __init__(self, parent: Path | None = None) -> None:
        self.path = Path(tempfile.mkdtemp(prefix=".qpasses-", dir=parent)).resolve()
        self._finalizer = weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)

    def remove(self) -> None:
        # Detached last: if a signal cuts the removal short, it is finished at exit.
        shutil.rmtree(self.path, ignore_errors=True)
        self._finalizer.detach()
