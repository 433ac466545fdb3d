"""Work that goes on while the caller does something else."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import TypeVar

_T = TypeVar("_T")
_Item = TypeVar("_Item")


def in_background(work: Callable[[], _T]) -> Future[_T]:
    """Unlike an executor's, this thread does not keep an interrupted process from ending."""
    future: Future[_T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


@contextmanager
def one_ahead(items: Iterator[_T]) -> Iterator[Iterator[_T]]:
    """Give the items, each made in the background while the caller works on the one before."""
    coming = in_background(lambda: next(items, None))

    def arrivals() -> Iterator[_T]:
        nonlocal coming
        while (item := coming.result()) is not None:
            coming = in_background(lambda: next(items, None))
            yield item

    try:
        yield arrivals()
    except Exception:  # Not an interrupt, which waits for nothing.
        wait([coming])
        raise


def in_pairs(work: Callable[[_Item], _T], items: Iterable[_Item]) -> Iterator[_T]:
    """Yield the result for each item in order, while the next two are under way.

    The first is done alone, since it may load a session.
    """
    items, pending = iter(items), deque[Future[_T]]()
    yield from map(work, islice(items, 1))
    for item in items:
        done = [pending.popleft().result()] if len(pending) == 2 else []
        pending.append(in_background(partial(work, item)))
        yield from done
    yield from (future.result() for future in pending)
