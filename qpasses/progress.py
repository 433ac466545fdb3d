"""Say what a long run is doing: on a terminal, and only where the command line asks for it."""

from __future__ import annotations

import itertools
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from qpasses.plain import printable

_QUIET_SECONDS, _REDRAW_SECONDS = 1.0, 0.2

_activity = "starting"


def doing(activity: str) -> None:
    """Name the work in hand. It prints nothing, and is cheap enough for any loop."""
    global _activity
    _activity = activity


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
            line = f"{spoke} {time.monotonic() - started:.0f} s  {printable(_activity)}"
            line = line[: (os.get_terminal_size(stream.fileno()).columns or 80) - 1]
            print(line.ljust(width), end="\r", file=stream, flush=True)
            width = len(line)
            if done.wait(_REDRAW_SECONDS):
                break
        print(" " * width, end="\r", file=stream, flush=True)
