"""The parent's end: a backend in a child process. It imports little, so that it starts first."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Self, TypeVar

from qpasses.base.errors import UnverifiedError
from qpasses.runtime.backends import backend_named
from qpasses.runtime.memory import trim_heap
from qpasses.runtime.messages import Call, Cause, Held, Load, Lost, Mode, RunFailure, Sample
from qpasses.runtime.process import Child, Died

if TYPE_CHECKING:
    from qpasses.runtime.program import Program
    from qpasses.runtime.session import Session

__all__ = ["Mode", "RunFailure", "Runtime"]

_T = TypeVar("_T")


class Runtime:
    """Runs programs in a child process, which starts on first use and again after an abort.

    Several threads may use a runtime at once.
    """

    def __init__(self, name: str = "onnxruntime") -> None:
        self.name, self.backend = name, backend_named(name)
        self.has_aborted = self._closed = False
        self._child: Child | None = None
        self._lock, self._turn = threading.Lock(), threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def is_onnxruntime(self) -> bool:
        return self.name == "onnxruntime"

    def load(self, program: Program, mode: Mode = Mode.REFERENCE, **settings: Any) -> Session:
        """Give a session, to run the program more than once. The keywords override its `Load`."""
        from qpasses.runtime.session import Session

        return Session(self, program, mode, **settings)

    def run(
        self, program: Program, samples: Sequence[Sample], mode: Mode = Mode.REFERENCE
    ) -> list[dict[str, Any]]:
        """Give the outputs by name, for each sample. Raises RunFailure."""
        with self.load(program, mode) as session:
            return session.run_all(samples)

    def call(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """Apply a function where its arguments are: in the child, if that holds any of them."""
        if not (held := held_among(arguments)):
            return function(*arguments)
        with contextlib.suppress(Died):
            result: _T = self.holder_of(held).ask(0, Call(function, arguments))
            return result
        raise Lost

    def fetch(self, value: Any) -> Any:
        """Give a value, or a list of them, as arrays wherever they were."""
        return self.call(_itself, value)

    def holder_of(self, held: Sequence[Held]) -> Child:
        child = self.start()
        if any(value.key[0] != child.pid for value in held):
            raise Lost
        return child

    def start(self) -> Child:
        """Start the child now, so that it does its imports while the caller does its own."""
        with self._lock:
            if self._closed:
                raise RunFailure(f"{self.name} was closed", Cause.ABORT)
            if self._child is None or not self._child.alive:
                if find_spec(self.backend.module) is None:
                    package = self.backend.package
                    raise UnverifiedError(
                        f"{self.name} is not installed; run: pip install {package}"
                    )
                self.has_aborted = self._child is not None
                self._child = Child(self.name)
            return self._child

    def turn(self, load: Load) -> contextlib.AbstractContextManager[object]:
        """Give the lock that a run must hold, if any.

        Capped models take turns, so that what fits does not depend on timing. After an abort all
        do, so that the next has one suspect.
        """
        self.start()
        return self._turn if self.has_aborted or load.capped else contextlib.nullcontext()

    def release_memory(self) -> None:
        """Collect garbage, and have both processes give back what is free. It takes some 0.1 s."""
        gc.collect()
        trim_heap()
        if self._child:
            with contextlib.suppress(Died):
                self._child.ask(0, Call(trim_heap, ()))

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._child:
                self._child.kill()


def held_among(values: Any) -> list[Held]:
    if isinstance(values, list | tuple):
        return [held for value in values for held in held_among(value)]
    return [values] if isinstance(values, Held) else []


def _itself(value: Any) -> Any:
    return value
