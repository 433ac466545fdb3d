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
from qpasses.model.external import blob_store_of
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
        if not (path.is_file() and formats.may_be_model(path)):
            return False
        # Most text files are a tokenizer's, and only a model that has data is of interest.
        return not formats.is_text(path) or b"location" in path.read_bytes()

    def is_link(self, entry: Path) -> bool:
        """Say whether an entry is a link that stays one: any but those of a Hugging Face cache."""
        path = self.path / entry
        return path.is_symlink() and not (path.is_file() and blob_store_of(path.resolve().parent))

    def reaches(self, place: Path) -> bool:
        """Say whether reading the folder comes by a place, whose own folder is given resolved."""
        links, ends = self._reached
        return place in links or any(map(place.is_relative_to, ends))

    @cached_property
    def _reached(self) -> tuple[set[Path], set[Path]]:
        """Give the links that its own lead through, and the files and folders where all end."""
        own = [entry for entry in self.entries if (self.path / entry).is_symlink()]
        links: set[Path] = set()
        for entry in (Path(), *own):
            _follow(self.path / entry, links)
        ends = {Path(os.path.realpath(self.path / entry)) for entry in (Path(), *own)}
        return links, ends.union(*(data_files(self.path / e) for e in own if self.is_model(e)))


def _follow(path: Path, links: set[Path]) -> None:
    """Add each link on the way to a path."""
    for step in filter(Path.is_symlink, (path, *path.parents)):
        if (link := Path(os.path.realpath(step.parent), step.name)) not in links:
            links.add(link)
            _follow(link.parent / link.readlink(), links)


def _walk(folder: Path, without: StrPath | None) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.name in _RECORDS or path.name.startswith(PREFIX):
            continue
        if path.is_symlink() or path.is_file():
            yield path
        elif path.is_dir() and not (without and is_same_file(path, without)):
            yield path
            yield from _walk(path, without)
