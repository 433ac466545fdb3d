"""Read what `qpasses record` stored. `recorder/reservoir.py` describes the files."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qpasses.base.arrays import Array
from qpasses.base.errors import UsageError
from qpasses.samples.recorder.reservoir import MARKER, VERSION


class Link(NamedTuple):
    """Says that an input was an output of an earlier step."""

    step: int
    output: str
    shape: list[int]


@dataclass(frozen=True, eq=False)
class Step(Mapping[str, Array]):
    """One call of a session. It maps each input that was stored to its array."""

    id: tuple[str, int]
    """Its process, and its time."""
    session: str
    files: dict[str, Path]
    links: dict[str, Link]

    def __getitem__(self, name: str) -> Array:
        with reading(self.files[name]):
            array: Array = np.load(self.files[name], mmap_mode="r")
        return array

    def __iter__(self) -> Iterator[str]:
        return iter(self.files)

    def __len__(self) -> int:
        return len(self.files)


@dataclass(eq=False)
class RecordedSession:
    digest: str
    name: str
    """That of the model's file, or blank if it was given as bytes."""
    inputs: list[str]
    outputs: list[str]
    problem: str = ""
    """Why a call could not be recorded."""
    samples: dict[Path, list[Step]] = field(default_factory=dict)
    """In the order of time: each sampled call, after the calls that led to it."""

    def __str__(self) -> str:
        return self.name or f"the model that gives {self.outputs[0]!r}"

    @property
    def why_unsampled(self) -> str:
        return self.problem or "the program loaded it but never ran it"


def is_recording(given: object) -> bool:
    return isinstance(given, str | PathLike) and Path(given, MARKER).is_file()


def check_version(folder: Path) -> None:
    with reading(folder / MARKER):
        if (version := json.loads((folder / MARKER).read_bytes())["version"]) > VERSION:
            raise UsageError(
                f"{folder} is a recording of version {version}, and this qpasses reads up to "
                f"{VERSION}; upgrade qpasses, or record again in a new folder"
            )


def read_recording(folder: Path) -> list[RecordedSession]:
    check_version(folder)
    with reading(folder):
        files = sorted([*folder.glob("sessions/*.json"), *folder.glob("calls/*/*.json")])
        stamps = tuple((file.resolve(), file.stat().st_mtime_ns) for file in files)
    return _read(folder, stamps)


@lru_cache(maxsize=2)  # Each graph of a folder asks, and long episodes take seconds to parse.
def _read(folder: Path, _stamps: object) -> list[RecordedSession]:
    sessions = {}
    for file in sorted(folder.glob("sessions/*.json")):
        with reading(file):
            sessions[file.stem] = RecordedSession(**json.loads(file.read_bytes()))
    known: dict[tuple[str, int], Step] = {}
    samples = {file: _steps(file, known) for file in folder.glob("calls/*/*.json")}
    for file in sorted(samples, key=lambda file: samples[file][-1].id[::-1]):
        with reading(file):
            sessions[samples[file][-1].session].samples[file] = samples[file]
    return sorted(sessions.values(), key=str)


def _steps(file: Path, known: dict[tuple[str, int], Step]) -> list[Step]:
    """Read a sample. The steps that lead to it are `known` if another has them too."""

    def step(stored: dict[str, Any]) -> Step:
        files = {name: file.with_name(array) for name, array in stored["arrays"].items()}
        links = {name: Link(**link) for name, link in stored["links"].items()}
        return Step((file.parent.name, int(stored["id"])), stored["session"], files, links)

    with reading(file):
        *earlier, last = json.loads(file.read_bytes())["steps"]
        by_id = {(file.parent.name, stored["id"]): stored for stored in earlier}
        known.update({at: step(stored) for at, stored in by_id.items() if at not in known})
        return [*map(known.__getitem__, by_id), step(last)]


@contextmanager
def reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, LookupError, TypeError, AttributeError, EOFError) as error:
        raise UsageError(
            f"{file}: this part of the recording is lost or damaged; record again in a new folder"
        ) from error
