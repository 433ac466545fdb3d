"""The child's end: answer requests for any runtime, several at a time."""

from __future__ import annotations

import copy
import os
import pickle
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn, TypeAlias

from qpasses.runtime.memory import trim_heap
from qpasses.runtime.messages import NO_SESSION, Cause, Load, RunFailure, Sample

Loader: TypeAlias = Callable[[Load], Callable[[Sample], dict[str, Any]]]
"""Loads a model and gives the function that runs it."""

_CONCURRENT_REQUESTS = 5
"""Each model whole, and a batch of pieces at each of the checker's three stages."""


def serve(load: Loader) -> NoReturn:
    """Answer until the pipe closes, as it does however the parent ends."""
    requests, server = os.fdopen(0, "rb"), _Server(load)
    pool = ThreadPoolExecutor(_CONCURRENT_REQUESTS)
    try:
        while True:
            pool.submit(server.answer, *pickle.load(requests))
    finally:
        os._exit(0)  # An orderly exit would wait for the runs in flight.


class _Server:
    def __init__(self, load: Loader) -> None:
        self._load = load
        self._sessions: dict[int, Callable[[Sample], dict[str, Any]]] = {}
        self._replies, self._writing = os.fdopen(os.dup(1), "wb"), threading.Lock()
        os.dup2(2, 1)  # Whatever a runtime prints must stay out of the replies.

    def answer(self, ticket: int, session: int, request: Load | list[Sample] | None) -> None:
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

    def _handle(self, session: int, request: Load | list[Sample] | None) -> object:
        if isinstance(request, list):
            return [self._sessions[session](sample) for sample in request]
        if session == NO_SESSION:
            trim_heap()
        elif request is None:
            self._sessions.pop(session, None)
        else:
            self._sessions[session] = self._load(request)
        return None
