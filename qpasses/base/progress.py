"""Say what a long run is doing: on a terminal, and only where the command line asks for it."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TextIO, TypeVar

from qpasses.base.text import printable

_QUIET_SECONDS, _REDRAW_SECONDS = 1.0, 0.2

_Item = TypeVar("_Item")


@dataclass(eq=False)
class _Count:
    activity: str
    total: int | None
    done: int = 0
    started: float = field(default_factory=time.monotonic)


_activity = "starting"
_counts: list[_Count] = []


def doing(activity: str) -> None:
    """Name the work in hand. It prints nothing, and is cheap enough for any loop."""
    global _activity
    _activity = activity


def counted(items: Iterable[_Item], activity: str, total: int | None = None) -> Iterator[_Item]:
    """Yield the items, while the line counts them and estimates the time left.

    Of counts within counts the outermost is shown, since it tells how long the wait is.
    """
    count = _Count(activity, len(items) if total is None and isinstance(items, Sized) else total)
    _counts.append(count)
    try:
        for item in items:
            yield item
            count.done += 1
    finally:
        _counts.remove(count)


def status(columns: int | None = None) -> str:
    """Say what the run is doing now."""
    from tqdm import tqdm  # Late, since most runs end before they show anything.

    for count in _counts[:1]:
        seconds = time.monotonic() - count.started
        return tqdm.format_meter(
            count.done, count.total or 0, seconds, columns, printable(count.activity)
        )
    return printable(_activity)[:columns]


@contextmanager
def shown_on(stream: TextIO) -> Iterator[None]:
    """Once the block has taken a second, keep a line on the terminal; erase it at the end."""
    if not stream.isatty() or os.environ.get("TERM") == "dumb":
        yield
        return
    done = threading.Event()
    painter = threading.Thread(target=_paint, args=(stream, done), daemon=True)
    painter.start()
    try:
        yield
    finally:
        done.set()
        painter.join()


def _paint(stream: TextIO, done: threading.Event) -> None:
    if done.wait(_QUIET_SECONDS):
        return
    from tqdm import tqdm

    show = tqdm.status_printer(stream)
    with suppress(OSError):  # The terminal may have been closed.
        while not done.is_set():
            show(status((os.get_terminal_size(stream.fileno()).columns or 80) - 1))
            done.wait(_REDRAW_SECONDS)
        show("")
        print(end="\r", file=stream, flush=True)
