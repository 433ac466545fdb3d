"""Write a model aside, and move it into place only when told to."""

from __future__ import annotations

import tempfile
from pathlib import Path

import onnx
import onnx_ir as ir

from qpasses.errors import OutputError


class Staging:
    """A folder beside the destination, or a temporary one if there is no destination."""

    def __init__(self, destination: Path | None) -> None:
        self._destination = destination
        try:
            self._folder = tempfile.TemporaryDirectory(
                prefix=".qpasses-", dir=destination and destination.parent
            )
        except OSError as error:
            raise OutputError(f"{destination}: {error.strerror}") from error
        self.path = Path(self._folder.name, destination.name if destination else "model.onnx")

    def write(self, model: ir.Model) -> None:
        onnx.save(ir.serde.serialize_model(model), self.path)

    def commit(self) -> None:
        if self._destination:
            self.path = self.path.replace(self._destination)
            self.discard()

    def discard(self) -> None:
        self._folder.cleanup()
