"""Follow values from one call's outputs to another's inputs, and store some calls."""

from __future__ import annotations

import hashlib
import os
import threading
import time
from collections import OrderedDict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from .reservoir import Reservoir, write_json

LONGEST_CHAIN, _HEAVIEST_CHAIN = 256, 1 << 27
"""Calls and bytes. A longer stream is cut into episodes, each begun from its recorded state."""
_RECENT_CALLS, _RECENT_BYTES = 1024, 1 << 28
"""How much is held in memory, in case a later call reads its outputs."""


class Value:
    """A copy of an input, which all calls that were fed the same share."""

    def __init__(self, file: str, array: Any) -> None:
        self.file, self.array = file, array.copy()


@dataclass(eq=False)
class Call:
    session: str
    order: int
    """Nanoseconds, so that the calls of several processes can be sorted."""
    values: dict[str, Value] = field(default_factory=dict)
    links: dict[str, tuple[Call, str, tuple[int, ...]]] = field(default_factory=dict)
    """For an input: the call that made it, its name as an output, and its shape as it was fed."""
    size: int = 0
    """Bytes of the copies that it was the first to need."""
    chain_length: int = 1
    chain_size: int = 0

    def ancestry(self) -> list[Call]:
        """List the calls that led to this one, in order, and then itself."""
        found, pending = {self}, [self]
        while pending:
            new = {call for call, _, _ in pending.pop().links.values()} - found
            found |= new
            pending += new
        return sorted(found, key=lambda call: call.order)

    def to_step(self) -> dict[str, Any]:
        return {
            "id": self.order,
            "session": self.session,
            "arrays": {name: value.file for name, value in self.values.items()},
            "links": {
                name: {"step": call.order, "output": output, "shape": shape}
                for name, (call, output, shape) in self.links.items()
            },
        }


class Tracer:
    """Values are known by their bytes, so a link survives a copy, a reshape or another library."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder / "calls" / os.urandom(6).hex()
        self._reservoir, self._lock, self._clock = Reservoir(), threading.RLock(), 0
        self._values: WeakValueDictionary[str, Value] = WeakValueDictionary()
        self._makers: dict[str, tuple[Call, str]] = {}
        self._recent: OrderedDict[Call, list[str]] = OrderedDict()
        self._recent_bytes = 0

    def begin(self, session: str, inputs: dict[str, Any]) -> Call:
        """Copy the inputs now, since the run may write over them."""
        digests = {name: _digest(array) for name, array in inputs.items()}
        with self._lock:
            self._clock = max(self._clock + 1, time.time_ns())
            call = Call(session, self._clock)
            for name, array in inputs.items():
                maker, output = self._makers.get(digests[name], (None, ""))
                if maker and _may_continue(maker):
                    self._recent.move_to_end(maker)
                    call.links[name] = maker, output, array.shape
                    call.chain_length = max(call.chain_length, maker.chain_length + 1)
                    call.chain_size = max(call.chain_size, maker.chain_size)
                file = f"{digests[name]}-{'x'.join(map(str, array.shape))}.npy"
                if (value := self._values.get(file)) is None:
                    value = self._values[file] = Value(file, array)
                    call.size += 0 if _is_state(call, name) else array.nbytes
                call.values[name] = value
            call.chain_size += call.size
        return call

    def end(self, call: Call, outputs: dict[str, Any]) -> None:
        """Take in a call that succeeded."""
        made = {_digest(array): name for name, array in outputs.items() if _is_distinctive(array)}
        files = sorted((name, value.file) for name, value in call.values.items())
        key = hashlib.sha256(repr((call.session, files)).encode()).hexdigest()[:32]
        with self._lock:
            if self._reservoir.wants(call.session, kind := _kind(call), key):
                self._store(call, kind, key)
            # A replay computes the states again, and each step's would be too much to hold.
            call.values = {k: v for k, v in call.values.items() if not _is_state(call, k)}
            self._remember(call, made)

    def _store(self, call: Call, kind: str, key: str) -> None:
        ancestry = call.ancestry()
        self._folder.mkdir(parents=True, exist_ok=True)
        for value in {value for earlier in ancestry for value in earlier.values.values()}:
            if not (path := self._folder / value.file).exists():
                np.save(self._folder / "partial.npy", value.array, allow_pickle=False)
                (self._folder / "partial.npy").replace(path)
        sample = {"kind": kind, "steps": [earlier.to_step() for earlier in ancestry]}
        write_json(self._folder / f"{key}.json", sample)
        self._reservoir.add(self._folder / f"{key}.json", sample)

    def _remember(self, call: Call, made: dict[str, str]) -> None:
        self._makers.update((digest, (call, name)) for digest, name in made.items())
        self._recent[call] = list(made)
        self._recent_bytes += call.size
        while len(self._recent) > (1 if self._recent_bytes > _RECENT_BYTES else _RECENT_CALLS):
            oldest, digests = self._recent.popitem(last=False)
            self._recent_bytes -= oldest.size
            for digest in digests:
                if self._makers.get(digest, [None])[0] is oldest:
                    del self._makers[digest]


def _digest(array: Any) -> str:
    digest = hashlib.sha256(array.dtype.str.encode())
    digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:32]


def _is_distinctive(array: Any) -> bool:
    """Say whether an equal input must be this output. Zeros, ones and tokens recur by chance."""
    if not isinstance(array, np.ndarray) or array.dtype.kind != "f" or not array.size:
        return False
    first = float(array.flat[0])
    return not (first * 256).is_integer() or bool((array != first).any())


def _may_continue(call: Call) -> bool:
    return call.chain_length < LONGEST_CHAIN and call.chain_size < _HEAVIEST_CHAIN


def _is_state(call: Call, name: str) -> bool:
    return name in call.links and call.links[name][0].session == call.session


def _kind(call: Call) -> str:
    """Tell calls apart that may take other branches: by their switches and their empty inputs."""
    arrays = sorted((name, value.array) for name, value in call.values.items())
    traits = [
        f"{name}={array.item() if array.size else 'empty'}"
        for name, array in arrays
        if not array.size or (array.size == 1 and array.dtype == bool)
    ]
    return " ".join(traits)
