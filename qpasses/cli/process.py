"""What only the command-line process may do: take over signals, the collector and the exit."""

from __future__ import annotations

import atexit
import errno
import gc
import io
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import ExtensionFileLoader
from types import FrameType
from typing import Any, NoReturn, TextIO

_STOPPING = [kind for kind in signal.Signals if kind.name in ("SIGINT", "SIGTERM", "SIGHUP")]
_RETRY_SECONDS = 0.02
_SWITCH_SECONDS = 0.0003
"""Each part of a reply from the child waits this long for the interpreter, if the rules have it."""


class _Stopped(BaseException):
    """Unwinds the run, so that it removes its staged files and ends its child."""


class _Pipe(io.FileIO):
    """Drops what its reader no longer takes, so that the run goes on to its own exit code."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EINVAL):  # Windows gives the second.
                raise
            return len(data)


def _sturdy(stream: TextIO) -> TextIO:
    """Give a stream that survives a closed pipe, and characters that its encoding lacks."""
    raw = stream.buffer if stream.isatty() else _Pipe(stream.fileno(), "w", closefd=False)
    return io.TextIOWrapper(raw, stream.encoding, "backslashreplace", line_buffering=True)


def run_to_exit(main: Callable[[], int]) -> NoReturn:
    """Run `main` as the whole of this process. A negative status is a signal to die of."""
    received: list[int] = []

    def stop(number: int, frame: FrameType | None) -> None:
        received.append(number)
        if _is_loading_extension(frame):
            threading.Timer(_RETRY_SECONDS, signal.raise_signal, [number]).start()
        elif not isinstance(sys.exception(), _Stopped):  # A second must not stop the cleanup.
            raise _Stopped

    # Nearly all that a run allocates lives to its end, so collecting only costs time.
    gc.disable()
    sys.setswitchinterval(_SWITCH_SECONDS)
    # Else numpy's idle threads spin at import, on the cores that the child needs for its own.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # A rules file may load onnxruntime here.
    sys.stdout, sys.stderr = (stream and _sturdy(stream) for stream in (sys.stdout, sys.stderr))
    status = 0
    try:
        _handle_signals(stop)
        status = main()
        _handle_signals(signal.SIG_IGN)
    except BaseException:
        if not received:  # A library may have turned _Stopped into an error of its own.
            raise
    _exit(status, received[0] if received else max(-status, 0))


def _is_loading_extension(frame: FrameType | None) -> bool:
    """Say whether a native module is loading. onnx's crashes if an exception is raised then."""
    while frame and not isinstance(frame.f_locals.get("self"), ExtensionFileLoader):
        frame = frame.f_back
    return frame is not None


def _handle_signals(handler: Callable[[int, FrameType | None], None] | signal.Handlers) -> None:
    for number in _STOPPING:
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, handler)


def _exit(status: int, received: int) -> NoReturn:
    """Leave without freeing the graph node by node; after a signal, die of it as shells expect."""
    _handle_signals(signal.SIG_IGN)
    atexit._run_exitfuncs()
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError):
            stream.flush()
    if received and sys.platform != "win32":  # There a raised signal exits with 3.
        with suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(received, signal.SIG_DFL)
        signal.raise_signal(received)
    os._exit(128 + received if received else status)
