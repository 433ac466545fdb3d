"""The child's end: answer requests for the backend that its argument names, several at a time."""

from __future__ import annotations

import copy
import itertools
import os
import pickle
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module
from typing import Any, NoReturn

import numpy as np

from qpasses.base.arrays import Array, is_all_nan
from qpasses.runtime.backends import Backend, Runner, backend_named
from qpasses.runtime.messages import SECONDS, Call, Cause, Held, Load, Mode, Run, RunFailure, Sample

_CONCURRENT_REQUESTS = 5
"""Each model whole, and a batch of pieces at each of the checker's three stages."""
_LEAST_HELD_BYTES = 1 << 18
"""A smaller tensor passes through the pipe in less time than a request takes."""


class _Server:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._sessions: dict[int, Runner] = {}
        self._held: dict[tuple[int, int], Array] = {}
        self._numbers = itertools.count()
        self._replies, self._writing = os.fdopen(os.dup(1), "wb"), threading.Lock()
        os.dup2(2, 1)  # Whatever a runtime prints must stay out of the replies.

    def serve(self) -> NoReturn:
        """Answer until the pipe closes, as it does however the parent ends."""
        requests, pool = os.fdopen(0, "rb"), ThreadPoolExecutor(_CONCURRENT_REQUESTS)
        try:
            if not self._backend.is_gpu:
                with suppress(Exception):  # The first request meets it again, and reports it.
                    import_module(self._backend.module)
            while True:
                ticket, session, request, released = pickle.load(requests)
                for key in released:
                    del self._held[key]
                if request is None:  # Here, so that its memory is free for the next request.
                    self._sessions.pop(session, None)
                else:
                    pool.submit(self._answer, ticket, session, request)
        finally:
            os._exit(0)  # An orderly exit would wait for the runs in flight.

    def _answer(self, ticket: int, session: int, request: Load | Run | Call) -> None:
        reply: object
        try:
            reply = self._handle(session, request)
        except RunFailure as failure:
            reply = copy.copy(failure)  # Without the traceback, which would keep the session.
        except Exception as error:
            cause = Cause.INVALID if isinstance(request, Load) else Cause.INPUTS
            reply = RunFailure(" ".join(str(error).split()) or repr(error), cause)
        with self._writing:
            pickle.dump((ticket, reply), self._replies, pickle.HIGHEST_PROTOCOL)
            self._replies.flush()

    def _handle(self, session: int, request: Load | Run | Call) -> object:
        match request:
            case Call(function, arguments):
                return function(*map(self._resolved, arguments))
            case Run(samples, holds):
                return list(self._runs(self._sessions[session], samples, holds))
            case Load(mode=mode):
                runner = self._backend.load(request)
                self._sessions[session] = _timing(runner) if mode == Mode.TIMED else runner
        return None

    def _runs(self, runner: Runner, samples: Sequence[Sample], holds: bool) -> Iterator[Sample]:
        all_results = []
        for number, sample in enumerate(samples):
            try:
                all_results.append(runner({n: self._resolved(v) for n, v in sample.items()}))
            except RunFailure as failure:
                raise RunFailure(str(failure), failure.cause, number) from None
        for results in all_results:  # Only now, since a failure would leave them held for ever.
            yield {name: self._kept(value) for name, value in results.items()} if holds else results

    def _resolved(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._resolved(item) for item in value]
        return self._held[value.key] if isinstance(value, Held) else value

    def _kept(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray) or value.nbytes < _LEAST_HELD_BYTES:
            return value
        self._held[key := (os.getpid(), next(self._numbers))] = value
        return Held(key, value.dtype, value.shape, value.size, value.nbytes, is_all_nan(value))


def _timing(runner: Runner) -> Runner:
    def timed(sample: Sample) -> dict[str, Any]:
        start = time.perf_counter()
        runner(sample)
        return {SECONDS: time.perf_counter() - start}

    return timed


if __name__ == "__main__":
    _Server(backend_named(sys.argv[1])).serve()
