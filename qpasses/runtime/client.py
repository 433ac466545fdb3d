"""The parent's end: send a model and inputs, get outputs."""

from __future__ import annotations

import contextlib
import gc
import itertools
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from qpasses.runtime.child import Child, Died
from qpasses.runtime.memory import trim_heap
from qpasses.runtime.messages import NO_SESSION, Cause, Load, RunFailure, Sample

__all__ = ["RunFailure", "Runtime", "Session"]

_ATTEMPTS = 3


class Runtime:
    """Runs models in a child process, which starts on first use and again after an abort.

    By default the child is onnxruntime with its optimizer off. `worker` is a module that calls
    `server.serve`, then its arguments. Several threads may use a runtime at once.
    """

    def __init__(
        self, name: str = "onnxruntime", worker: Sequence[str] = ("qpasses.runtime.worker",)
    ) -> None:
        self.name, self._worker = name, worker
        self._child: Child | None = None
        self._closed = self._has_aborted = False
        self._lock = threading.Lock()
        self._turn = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self) -> Child:
        """Start the child now, so that it does its imports while the caller does its own."""
        with self._lock:
            if self._closed:
                raise RunFailure(f"{self.name} was closed", Cause.ABORT)
            if self._child is None or not self._child.alive:
                self._child = Child(self._worker)
            return self._child

    def turn(self, load: Load) -> contextlib.AbstractContextManager[object]:
        """Give the lock that a run must hold, if any.

        Capped models take turns, so that what fits does not depend on timing. After an abort all
        do, so that the next has one suspect.
        """
        if self._child and not self._child.alive:
            self._has_aborted = True
        return self._turn if self._has_aborted or load.capped else contextlib.nullcontext()

    def session(self, model: bytes, folder: Path = Path(), **settings: Any) -> Session:
        """A model to run more than once. The keywords are those of `Load`."""
        return Session(self, Load(model, str(folder), **settings))

    def run(
        self, model: bytes, samples: Sequence[Sample], folder: Path = Path(), **settings: Any
    ) -> list[dict[str, Any]]:
        """Outputs by name for each sample. External data is found relative to `folder`."""
        with self.session(model, folder, **settings) as session:
            return session.run(samples)

    def release_memory(self) -> None:
        """Collect garbage, and have both processes give back what is free. It takes some 0.1 s."""
        gc.collect()
        trim_heap()
        if self._child:
            with contextlib.suppress(Died):
                self._child.ask(NO_SESSION, None)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._child:
                self._child.kill()


class Session:
    """A model that is loaded on its first run, and again if the child has died since."""

    _numbers = itertools.count()

    def __init__(self, runtime: Runtime, load: Load) -> None:
        self._runtime, self._load = runtime, load
        self._number = next(self._numbers)
        self._host: Child | None = None
        self.runs = 0
        """How many samples it has been given since it was last loaded."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._host:
            with contextlib.suppress(Died):
                self._host.ask(self._number, None)

    def run(self, samples: Sequence[Sample]) -> list[dict[str, Any]]:
        from qpasses.runtime.narrow import pack, unpack  # Needs onnx, which `start` must not await.

        request = [{name: pack(value) for name, value in one.items()} for one in samples]
        for _ in range(_ATTEMPTS):
            try:
                with self._runtime.turn(self._load):
                    child = self._loaded()
                    self.runs += len(request)
                    replies = child.ask(self._number, request)
                return [{name: unpack(value) for name, value in one.items()} for one in replies]
            except Died as death:
                if death.alone:
                    break
        raise RunFailure(f"{self._runtime.name} aborted", Cause.ABORT)

    def _loaded(self) -> Child:
        child = self._runtime.start()
        if child is not self._host:
            child.ask(self._number, self._load)
            self._host, self.runs = child, 0
        return child
