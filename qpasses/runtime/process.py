"""One child process, and the requests that are in flight to it."""

from __future__ import annotations

import contextlib
import itertools
import os
import pickle
import subprocess
import sys
import threading
from collections import deque
from queue import SimpleQueue
from typing import Any

LAUNCHER: list[str] = []
"""A command to start the child with, such as an emulator of another processor."""

_PIPE_BYTES = 1 << 18
_LEAN = {"OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}
"""numpy starts no threads, and memory that one thread frees is there for the others."""
_MALLOC = "hugetlb=1", "mmap_max=0", f"trim_threshold={1 << 28}"
_FEW_FAULTS = {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{setting}" for setting in _MALLOC)}
"""With no arena each large tensor would be mapped anew, and page faults would take half a run."""
_NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1"}
"""Both runtimes report to their makers by default, and read these as they are imported."""


class Died(Exception):
    """The child ended before it answered."""

    def __init__(self, alone: bool) -> None:
        self.alone = alone
        """No other request was in flight, so this one is to blame."""


class Child:
    def __init__(self, backend: str) -> None:
        path = {"PYTHONPATH": os.pathsep.join(sys.path)}
        self._process = subprocess.Popen(
            [*LAUNCHER, sys.executable, "-P", "-m", "qpasses.runtime.child", backend],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            pipesize=_PIPE_BYTES,
            env=_FEW_FAULTS | os.environ | _LEAN | _NO_TELEMETRY | path,
        )
        self.alive, self.pid = True, self._process.pid
        self.released: deque[tuple[int, int]] = deque()
        """The held values that nothing refers to. The child hears of them with the next request."""
        self._tickets = itertools.count()
        self._waiting: dict[int, SimpleQueue[Any]] = {}
        self._state, self._writing = threading.Lock(), threading.Lock()
        threading.Thread(target=self._deliver, daemon=True).start()

    def ask(self, session: int, request: object) -> Any:
        """Send a request and wait for its reply. Any thread may call this."""
        ticket, mailbox = next(self._tickets), SimpleQueue[Any]()
        with self._state:
            if not self.alive:
                raise Died(alone=False)
            self._waiting[ticket] = mailbox
        self._send(ticket, session, request)
        if isinstance(reply := mailbox.get(), Exception):
            raise reply
        return reply

    def unload(self, session: int) -> None:
        """Have a session dropped, without waiting for that."""
        self._send(None, session, None)

    def kill(self) -> None:
        self.alive = False
        self._process.kill()
        self._process.wait()
        assert self._process.stdin is not None
        with self._writing, contextlib.suppress(OSError):
            self._process.stdin.close()

    def _send(self, *message: object) -> None:
        assert self._process.stdin is not None
        # If the pipe is broken, `_deliver` finds out too and answers for the child.
        with self._writing, contextlib.suppress(OSError, ValueError):
            released = [self.released.popleft() for _ in range(len(self.released))]
            pickle.dump((*message, released), self._process.stdin, pickle.HIGHEST_PROTOCOL)
            self._process.stdin.flush()

    def _deliver(self) -> None:
        assert self._process.stdout is not None
        try:
            with (
                contextlib.suppress(EOFError, pickle.UnpicklingError),
                self._process.stdout as pipe,
            ):
                while True:
                    self._post(*pickle.load(pipe))
        finally:
            with self._state:
                self.kill()
                for mailbox in self._waiting.values():
                    mailbox.put(Died(alone=len(self._waiting) == 1))

    def _post(self, ticket: int, reply: object) -> None:
        with self._state:
            self._waiting.pop(ticket).put(reply)
