"""Write a folder aside, and move it into place whole or not at all."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from qpasses.base.errors import OutputError
from qpasses.base.options import StrPath
from qpasses.model.destination import is_copy_of, is_same_file, locked, writing
from qpasses.model.folders.folder import Folder
from qpasses.model.scratch import PREFIX, Scratch, unused_name
from qpasses.model.staging import take_over


class FolderStaging:
    """A hidden folder at the destination, or a temporary one if there is no destination."""

    def __init__(self, destination: StrPath | None, source: Path) -> None:
        """Nothing read through the folder `source` changes, unless it is the destination."""
        self.source = source.absolute()
        self._label = destination or "the temporary folder"
        self._destination = place = None if destination is None else Path(destination).resolve()
        if place and (fault := _fault(place)):
            raise OutputError(f"{destination}: {fault}")
        with writing(self._label):
            # Inside a destination that exists, which may be a mount point.
            self._scratch = Scratch(place and (place if place.exists() else place.parent))
            self.path = self._scratch.path / "new"
            self.path.mkdir()

    def prepare(self, entry: Path) -> Path:
        """Give the place to write an entry at."""
        with writing(self._label):
            (self.path / entry).parent.mkdir(parents=True, exist_ok=True)
        return self.path / entry

    def carry_over(self, source: Folder, entries: Iterable[Path]) -> None:
        """Copy these entries as they are. A link still leads to what it did."""
        inside = {source.path.resolve() / entry for entry in (Path(), *source.entries)}
        with writing(self._label):
            for entry in entries:
                old, new = source.path / entry, self.prepare(entry)
                if source.is_link(entry):
                    target = Path(os.path.realpath(old))
                    is_inside = target in inside
                    new.symlink_to(
                        os.path.relpath(target, old.parent.resolve()) if is_inside else target
                    )
                elif old.is_dir():
                    new.mkdir(exist_ok=True)
                else:
                    shutil.copyfile(old, new)
                    new.chmod(new.stat().st_mode | old.stat().st_mode & 0o111)

    def commit(self) -> None:
        if (place := self._destination) is None:
            return
        with writing(self._label), locked(self._scratch.path.parent):
            for leftover in list(self.path.rglob(f"{PREFIX}*")):
                shutil.rmtree(leftover, ignore_errors=True)
            if place.exists():
                is_apart = self.source.is_dir() and not is_same_file(self.source, place)
                kept = Folder.read(self.source) if is_apart else None
                _merge(Folder.read(self.path), Folder.read(place), kept)
            else:
                self.path.rename(place)
        self.path = place
        self.discard()

    def discard(self) -> None:
        self._scratch.remove()


def _fault(place: Path) -> str | None:
    if place.is_dir():
        return None
    if place.exists() or place.suffix.lower() == ".onnx":
        return "a folder of models needs a folder to go to, and this is the name of a file"
    return None if place.parent.is_dir() else "the folder that would hold it does not exist"


def _merge(new: Folder, old: Folder, kept: Folder | None) -> None:
    """Move the new files in. The old graphs that they replace go, with the data of those alone."""
    folders = [e for e in new.entries if (new.path / e).is_dir() and not new.is_link(e)]
    files = [e for e in new.entries if e not in folders and not _is_there(new, old, e)]
    replaced = set(new.graphs) & set(old.graphs)
    staying = [entry for entry in old.entries if entry not in new.entries and old.is_model(entry)]
    for entry in old.data_of(staying).intersection(files):
        raise OutputError(f"{old.path / entry} holds another model's data; name a new folder")
    for entry in (*files, *folders):
        if not os.path.lexists(there := old.path / entry):
            continue
        if (there.is_dir() and not there.is_symlink()) == (entry in files):
            raise OutputError(f"{there} is in the way; name a new folder")
        if kept and entry in files and kept.reaches(there):
            raise OutputError(f"{there} is a part of {kept.path}; remove it, or name a new folder")
    unneeded = set(old.entries) - set(old.needed_without(replaced)) - set(new.entries)
    obsolete = [entry for entry in unneeded if not (kept and kept.reaches(old.path / entry))]
    _swap(new.path, old.path, [*files, *obsolete], folders)


def _is_there(new: Folder, old: Folder, entry: Path) -> bool:
    """Say whether the old entry is the new one already, or is what the new link leads to."""
    staged, there = new.path / entry, old.path / entry
    if not staged.is_symlink():
        return is_copy_of(there, staged)
    return os.path.realpath(there.parent / staged.readlink()) == os.path.realpath(there)


def _swap(new: Path, place: Path, files: list[Path], folders: list[Path]) -> None:
    """Rename each file into place, or undo it all. The old ones wait aside until the last is in."""
    aside = place / unused_name("old")
    missing = [place / folder for folder in folders if not (place / folder).exists()]
    added = [entry for entry in files if not os.path.lexists(place / entry)]
    try:
        for folder in missing:
            folder.mkdir()
        for entry in files:
            if entry not in added:
                (aside / entry).parent.mkdir(parents=True, exist_ok=True)
                _inherit(new / entry, place / entry)
                (place / entry).rename(aside / entry)
            if os.path.lexists(new / entry):
                (new / entry).rename(place / entry)
    except BaseException:
        for entry in files:
            if entry in added:
                (place / entry).unlink(missing_ok=True)
            elif os.path.lexists(aside / entry):
                (aside / entry).replace(place / entry)
        for folder in reversed(missing):
            with suppress(OSError):
                folder.rmdir()
        shutil.rmtree(aside, ignore_errors=True)  # Not reached if a file could not go back.
        raise
    shutil.rmtree(aside, ignore_errors=True)


def _inherit(new: Path, old: Path) -> None:
    if new.is_file() and not new.is_symlink() and old.is_file():
        take_over(new, like=old)
