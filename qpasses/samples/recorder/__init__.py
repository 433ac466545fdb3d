"""Keep what a program feeds to onnxruntime.

This package is copied to where the user's own Python finds it. So it runs on Python 3.8, uses
only the standard library and numpy, and imports its own modules by relative name.

    __init__       waits for the program to import onnxruntime
    hooks          wraps each way to make and run a session
    tracer         links each input to the earlier output that it was
    reservoir      keeps a bounded, even share of the calls on disk
    sitecustomize  starts all this in a new process
"""

from __future__ import annotations

import sys
from contextlib import ExitStack, suppress
from importlib.util import find_spec

TYPE_CHECKING = False  # Importing `typing` would slow the start of every process.
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType

FOLDER_VARIABLE = "QPASSES_RECORD"
_SESSIONS_MODULE = "onnxruntime.capi.onnxruntime_inference_collection"


def start(folder: str) -> ExitStack:
    """Record until the result is closed. Neither onnxruntime nor numpy is imported early."""
    stack = ExitStack()
    watcher = _ImportWatcher(folder, stack)
    if _SESSIONS_MODULE in sys.modules:
        watcher.install(sys.modules[_SESSIONS_MODULE])
    else:
        sys.meta_path.insert(0, watcher)
        stack.callback(sys.meta_path.remove, watcher)
    return stack


class _ImportWatcher:
    """An import hook that lets onnxruntime load as usual, and then wraps its sessions."""

    def __init__(self, folder: str, stack: ExitStack) -> None:
        self._folder, self._stack, self._is_searching = folder, stack, False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != _SESSIONS_MODULE or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # A loader may serve a whole archive.
                    self.install(module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec

    def install(self, module: ModuleType) -> None:
        with suppress(ImportError):  # A process may outlive the recording, and this copy with it.
            from .hooks import Hooks

            Hooks(self._folder).install(module, self._stack)
