"""A folder of graphs, with the configuration and tokenizer files that a library loads with them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from qpasses.base.options import StrPath
from qpasses.model import formats
from qpasses.model.destination import data_files, is_same_file
from qpasses.model.scratch import PREFIX
from qpasses.model.stored import blaming

_RECORDS = (".git", ".cache")
"""They describe the files as they were downloaded, and would be wrong about the new ones."""


@dataclass(frozen=True)
class Folder:
    path: Path
    entries: list[Path]
    """Its files, links and subfolders, relative to `path`, each folder before what it holds."""

    @classmethod
    def read(cls, path: StrPath, without: StrPath | None = None) -> Folder:
        """List a folder, but for the subfolder `without`."""
        with blaming(os.fspath(path)):
            return cls(
                Path(path), [found.relative_to(path) for found in _walk(Path(path), without)]
            )

    @cached_property
    def graphs(self) -> list[Path]:
        """List the .onnx files that are not hidden."""
        return [
            entry
            for entry in self.entries
            if entry.suffix.lower() == ".onnx"
            and not (self.path / entry).is_dir()
            and not any(part.startswith(".") for part in entry.parts)
        ]

    def data_of(self, models: Iterable[Path]) -> set[Path]:
        """List the entries that hold these models' external data."""
        data = {file for model in models for file in data_files(self.path / model)}
        return {
            entry for entry in self.entries if Path(os.path.realpath(self.path / entry)) in data
        }

    def needed_without(self, graphs: Iterable[Path]) -> list[Path]:
        """List all but these graphs and the data that only they read."""
        gone = set(graphs)
        if data := self.data_of(gone):
            others = [entry for entry in self.entries if entry not in gone and self.is_model(entry)]
            gone |= data - self.data_of(others)
        return [entry for entry in self.entries if entry not in gone]

    def is_model(self, entry: Path) -> bool:
        path = self.path / entry
        return path.is_file() and not formats.is_text(path) and formats.may_be_model(path)

    def is_link(self, entry: Path) -> bool:
        """Say whether an entry is a link that stays one: any but those of a Hugging Face cache."""
        path = self.path / entry
        return path.is_symlink() and not (path.is_file() and path.resolve().parent.name == "blobs")


def _walk(folder: Path, without: StrPath | None) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.name in _RECORDS or path.name.startswith(PREFIX):
            continue
        if path.is_symlink() or path.is_file():
            yield path
        elif path.is_dir() and not (without and is_same_file(path, without)):
            yield path
            yield from _walk(path, without)
