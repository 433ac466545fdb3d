"""What only the command-line process may do: take over signals, the collector and the exit."""

from __future__ import annotations

import atexit
import gc
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

_STOPPING = [one for one in signal.Signals if one.name in ("SIGINT", "SIGTERM", "SIGHUP")]


class _Stopped(BaseException):
    """Unwinds the run, so that it removes its staged files and ends its child."""


def run_to_exit(main: Callable[[], int]) -> NoReturn:
    """Run `main` as the whole of this process."""
    received: list[int] = []

    def stop(number: int, _frame: object) -> None:
        received.append(number)
        if not isinstance(sys.exception(), _Stopped):  # A second signal must not stop the cleanup.
            raise _Stopped

    # Nearly all that a run allocates lives to its end, so collecting only costs time.
    gc.disable()
    status = 0
    try:
        _handle_signals(stop)
        status = main()
        _handle_signals(signal.SIG_IGN)
    except BrokenPipeError:
        pass  # The reader of the report has seen enough.
    except BaseException:
        if not received:  # A library may have turned _Stopped into an error of its own.
            raise
    _exit(status, received[0] if received else None)


def _handle_signals(handler: Callable[[int, object], None] | signal.Handlers) -> None:
    for number in _STOPPING:
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, handler)


def _exit(status: int, received: int | None) -> NoReturn:
    """Leave without freeing the graph node by node; after a signal, die of it as shells expect."""
    _handle_signals(signal.SIG_IGN)
    atexit._run_exitfuncs()
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError):
            stream.flush()
    if received:
        signal.signal(received, signal.SIG_DFL)
        signal.raise_signal(received)
    os._exit(128 + received if received else status)
