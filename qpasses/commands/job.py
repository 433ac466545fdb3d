"""What the commands that write a model take, and what they give."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from qpasses.base.options import Options, StrPath
from qpasses.model.staging import Staging
from qpasses.model.stored import StoredModel, read
from qpasses.report.data import Report
from qpasses.rewrite.library import Library
from qpasses.rewrite.observer import Observer
from qpasses.runtime.client import Runtime


@dataclass(frozen=True)
class Job:
    options: Options
    library: Library
    runtime: Runtime
    observers: Sequence[Observer] = ()
    reserved: Sequence[Path] = ()
    """Other files that the caller will write."""

    @classmethod
    def of(cls, options: Options, runtime: Runtime) -> Job:
        return cls(options, Library.installed(options.rules, lazily=True), runtime)


@dataclass(eq=False, repr=False)
class Result:
    """A rewritten model, held in the very file that was validated."""

    report: Report
    _staging: Staging
    _original: StoredModel

    @property
    def stored(self) -> StoredModel:
        """Give the model as it lies on disk, where it stays for as long as it is referred to."""
        stored = read(self._staging.path)
        return replace(stored, owner=(stored.owner, self._staging))

    def to_proto(self) -> onnx.ModelProto:
        return self.stored.skeleton().whole()

    def save(self, path: StrPath) -> None:
        """Write the model, with its data file if it has one. The suffix chooses the form."""
        validated = self.stored
        staging = Staging(path, self._original, external=bool(validated.data_files))
        try:
            staging.write(validated)
            staging.commit()
        finally:
            staging.discard()
