"""Say what a long run is doing: on a terminal, and only where the command line asks for it."""

from __future__ import annotations

import itertools
import os
import threading
import time
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TextIO, TypeVar

from qpasses.base.text import printable

_QUIET_SECONDS, _REDRAW_SECONDS = 1.0, 0.2
_BAR_WIDTH = 16

_Item = TypeVar("_Item")


@dataclass(eq=False)
class _Count:
    activity: str
    total: int | None
    done: int = 0
    started: float = field(default_factory=time.monotonic)
    seconds_each: float = 0.0

    def __str__(self) -> str:
        if not self.total:
            return f"{self.activity}: {self.done:,}"
        filled = _BAR_WIDTH * min(self.done, self.total) // self.total
        bar = f"[{'#' * filled:.<{_BAR_WIDTH}}] {self.done:,}/{self.total:,}"
        left = self.seconds_each * self.total - (time.monotonic() - self.started)
        return f"{self.activity} {bar}" + (f", about {_duration(left)} left" if left >= 1 else "")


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
            count.seconds_each = (time.monotonic() - count.started) / count.done
    finally:
        _counts.remove(count)


def status() -> str:
    """Say what the run is doing now."""
    return str(next(iter(_counts[:1]), _activity))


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
    started, width = time.monotonic(), 0
    if done.wait(_QUIET_SECONDS):
        return
    with suppress(OSError):  # The terminal may have been closed.
        for spoke in itertools.cycle("|/-\\"):
            line = f"{spoke} {time.monotonic() - started:.0f} s  {printable(status())}"
            line = line[: (os.get_terminal_size(stream.fileno()).columns or 80) - 1]
            print(line.ljust(width), end="\r", file=stream, flush=True)
            width = len(line)
            if done.wait(_REDRAW_SECONDS):
                break
        print(" " * width, end="\r", file=stream, flush=True)


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"
