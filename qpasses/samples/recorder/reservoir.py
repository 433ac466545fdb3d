"""The files of a recording, and which calls stay among them.

    recording.json          {"version": 1}
    sessions/DIGEST.json    a model: its `name`, `inputs` and `outputs`, and any `problem`
    calls/PROCESS/KEY.json  a sample: its `kind`, and its `steps`
    calls/PROCESS/*.npy     the arrays that those name, each stored once

The last step is the call that was sampled, and has all its `arrays`. The steps before it are the
calls that led to it. A step's `links` say which of its inputs was which output of which step.
"""

from __future__ import annotations

import glob
import hashlib
import json
import math
import os
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

VERSION, MARKER = 1, "recording.json"
MOST_SAMPLES, MOST_BYTES = 128, 1 << 30
"""For each session. More samples would slow `quantize` and hardly change its result."""
_FEWEST_SAMPLES = 8
"""These stay whatever their size, since `quantize` can do nothing with fewer."""
_DATA_STRIDE, _DATA_PIECE = 1 << 20, 1 << 12
"""A data file is hashed in pieces, since it may hold gigabytes."""


class Reservoir:
    """A stratified bottom-k sample of each session's calls.

    A call's key is a hash of its inputs, and the lowest keys stay. So the sample is uniform,
    holds no call twice, and can be merged with another process's. Each kind of call, such as a
    decoder's first step, gets room by the square root of its count, so a rare one is not lost.
    """

    def __init__(self) -> None:
        self._seen: dict[str, Counter[str]] = defaultdict(Counter)
        self._kept: dict[str, dict[str, dict[str, list[Path]]]] = defaultdict(dict)
        self._cutoffs: dict[tuple[str, str], str] = {}
        self._uses: dict[Path, Counter[str]] = defaultdict(Counter)
        self._bytes: Counter[str] = Counter()

    def wants(self, session: str, kind: str, key: str) -> bool:
        """Count a call, and say whether it is worth storing."""
        self._seen[session][kind] += 1
        is_new = all(key not in kept for kept in self._kept[session].values())
        return is_new and key < self._cutoffs.get((session, kind), "~")

    def add(self, file: Path, sample: dict[str, Any]) -> None:
        """Take charge of a stored sample, and delete those that there is no more room for."""
        self._trim(self._keep(file, sample))

    def merge(self, samples: dict[Path, dict[str, Any]]) -> None:
        """Take charge of what several reservoirs kept. Count all first, as they share files."""
        repeated = []
        for file, sample in samples.items():
            session = sample["steps"][-1]["session"]
            if self.wants(session, sample["kind"], file.stem):
                self._keep(file, sample)
            else:
                repeated.append((session, _files_of(file, sample)))
        for change in (1, -1):
            for session, files in repeated:
                self._count(session, files, change)
        for session in self._kept:
            self._trim(session)

    def _keep(self, file: Path, sample: dict[str, Any]) -> str:
        session: str = sample["steps"][-1]["session"]
        files = _files_of(file, sample)
        self._kept[session].setdefault(sample["kind"], {})[file.stem] = files
        self._count(session, files, 1)
        return session

    def _trim(self, session: str) -> None:
        kinds = self._kept[session]
        while (count := sum(map(len, kinds.values()))) > MOST_SAMPLES or (
            count > _FEWEST_SAMPLES and self._bytes[session] > MOST_BYTES
        ):
            seen = self._seen[session]
            kind = max(kinds, key=lambda kind: (len(kinds[kind]) - 0.5) / math.sqrt(seen[kind]))
            key = self._cutoffs[session, kind] = max(kinds[kind])
            self._count(session, kinds[kind].pop(key), -1)

    def _count(self, session: str, files: list[Path], change: int) -> None:
        for file in files:
            uses = self._uses[file]
            uses[session] += change
            if uses[session] == max(change, 0):  # It is the session's first use, or its last.
                self._bytes[session] += change * file.stat().st_size
            if not any(uses.values()):
                del self._uses[file]
                file.unlink()


def _files_of(file: Path, sample: dict[str, Any]) -> list[Path]:
    arrays = {name for step in sample["steps"] for name in step["arrays"].values()}
    return [file, *map(file.with_name, arrays)]


def digest_of(model: Path | bytes) -> str:
    """Name a model by its contents. Two fine-tunes may differ only in their data files."""
    if isinstance(model, bytes):
        return hashlib.sha256(model).hexdigest()
    digest = hashlib.sha256()
    with model.open("rb") as file:
        for chunk in iter(lambda: file.read(1 << 20), b""):
            digest.update(chunk)
    for data in sorted(model.parent.glob(f"{glob.escape(model.name)}[._]data")):
        with data.open("rb") as file:
            for start in range(0, data.stat().st_size, _DATA_STRIDE):
                file.seek(start)
                digest.update(file.read(_DATA_PIECE))
    return digest.hexdigest()


def write_json(path: Path, contents: object) -> None:
    """Write the file whole or not at all, since the program may be killed at any time."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{os.urandom(16).hex()}.partial")
    partial.write_text(json.dumps(contents), encoding="utf-8")
    partial.replace(path)
