"""Wrap each way to make and run an onnxruntime session. No fault of ours reaches the program."""

from __future__ import annotations

import ctypes
import functools
import inspect
import math
import os
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np

from .reservoir import digest_of, write_json
from .tracer import Call, Tracer

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from types import ModuleType

_BINDERS = (
    "bind_cpu_input", "bind_input", "bind_ortvalue_input", "clear_binding_inputs",
    "bind_output", "bind_ortvalue_output", "clear_binding_outputs",
)  # fmt: skip
_BUFFER = ("device_type", "shape", "buffer_ptr")
_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "str"}


class Hooks:
    """Each hook is given the original method, and the arguments of the call by name."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self._sessions: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()
        self._bound: WeakKeyDictionary[Any, dict[str, dict[str, Any]]] = WeakKeyDictionary()
        self._start_tracing()

    def _start_tracing(self) -> None:
        self._tracer = Tracer(self._folder)

    def install(self, module: ModuleType, stack: ExitStack) -> None:
        """Wrap the methods until the stack is closed."""
        if hasattr(os, "register_at_fork"):  # Another thread may hold the tracer's lock then.
            os.register_at_fork(after_in_child=self._start_tracing)
        hooks = [
            (module.InferenceSession, "__init__", self._create),
            (module.Session, "run", self._run),
            (module.Session, "run_with_ort_values", self._run),
            (module.Session, "run_async", self._run_async),
            (module.Session, "run_with_iobinding", self._run_bound),
            *((module.IOBinding, name, self._bind) for name in _BINDERS),
        ]
        for owner, name, hook in hooks:
            if method := vars(owner).get(name):
                setattr(owner, name, _wrapped(method, hook))
                stack.callback(setattr, owner, name, method)

    def _create(self, method: Any, given: inspect.BoundArguments) -> None:
        method(*given.args, **given.kwargs)
        with suppress(Exception):
            self._described(given.args[0])

    def _run(self, method: Any, given: inspect.BoundArguments) -> Any:
        session, names, feeds = given.args[:3]
        call = self._begin(session, feeds)
        results = method(*given.args, **given.kwargs)
        self._end(session, call, names, lambda: results)
        return results

    def _run_async(self, method: Any, given: inspect.BoundArguments) -> Any:
        session, names, feeds, callback = given.args[:4]
        call = self._begin(session, feeds)

        def finished(results: Any, user_data: Any, error: str) -> Any:
            self._end(session, None if error else call, names, lambda: results)
            return callback(results, user_data, error)

        given.arguments["callback"] = finished
        return method(*given.args, **given.kwargs)

    def _run_bound(self, method: Any, given: inspect.BoundArguments) -> Any:
        session, binding = given.args[:2]
        bound = self._bindings(binding)
        call = self._begin(session, bound["input"])
        result = method(*given.args, **given.kwargs)
        self._end(session, call, list(bound["output"]), binding.copy_outputs_to_cpu)
        return result

    def _bind(self, method: Any, given: inspect.BoundArguments) -> None:
        """Note where a value lies. It is read at each run, since a buffer may be filled later."""
        method(*given.args, **given.kwargs)
        binding, *rest = given.args
        bound = self._bindings(binding)["input" if "input" in method.__name__ else "output"]
        if not rest:
            bound.clear()
        else:
            bound[rest[0]] = rest[1] if len(rest) == 2 else given

    def _bindings(self, binding: Any) -> dict[str, dict[str, Any]]:
        return self._bound.setdefault(binding, {"input": {}, "output": {}})

    def _begin(self, session: Any, feeds: Any) -> Call | None:
        with self._noting_problems(session):
            required = session.get_inputs()
            types = {
                one.name: one.type for one in required + session.get_overridable_initializers()
            }
            for one in required:
                if one.name not in feeds and not one.type.startswith("optional"):
                    raise ValueError(f"input {one.name!r} was not fed, or was bound too early")
            fed = {k: _array(k, v, types[k]) for k, v in feeds.items() if v is not None}
            return self._tracer.begin(self._described(session)["digest"], fed)
        return None

    def _end(self, session: Any, call: Call | None, names: Any, results: Callable[[], Any]) -> None:
        if call is None:
            return
        with self._noting_problems(session):
            outputs = {}
            with suppress(Exception):  # Outputs that numpy cannot hold only cost their links.
                for at, value in enumerate(results()):
                    name = (names or self._described(session)["outputs"])[at]
                    outputs[name] = value.numpy() if hasattr(value, "is_tensor") else value
            self._tracer.end(call, outputs)

    def _described(self, session: Any) -> dict[str, Any]:
        if session not in self._sessions:
            path, data = session._model_path, session._model_bytes
            try:
                digest = digest_of(data or Path(path))
            except (OSError, TypeError):  # Its file is gone, so only its interface can tell it.
                digest = os.urandom(16).hex()
            self._sessions[session] = {
                "digest": digest,
                "name": Path(path).name if path else "",
                "inputs": [one.name for one in session.get_inputs()],
                "outputs": [one.name for one in session.get_outputs()],
            }
            self._write(self._sessions[session])
        return self._sessions[session]

    def _write(self, described: dict[str, Any]) -> None:
        write_json(self._folder / "sessions" / f"{described['digest']}.json", described)

    @contextmanager
    def _noting_problems(self, session: Any) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            with suppress(Exception):
                if "problem" not in (described := self._described(session)):
                    described["problem"] = str(error)
                    self._write(described)


def _wrapped(method: Any, hook: Callable[[Any, inspect.BoundArguments], Any]) -> Any:
    signature = inspect.signature(method)

    @functools.wraps(method)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        given = None
        with suppress(TypeError):  # The method's own complaint is the one to raise.
            given = signature.bind(*arguments, **keywords)
        return hook(method, given) if given else method(*arguments, **keywords)

    return wrapper


def _array(name: str, value: Any, declared: str) -> Any:
    """Read an array, a list, an OrtValue or a bound buffer, as the type that is declared."""
    kind, _, element = declared.replace("optional(", "").rstrip(")").partition("(")
    if kind != "tensor":
        raise ValueError(f"input {name!r} is a {declared}, and only tensors are recorded")
    dtype = np.dtype(_NUMPY_NAMES.get(element, element))
    if isinstance(value, inspect.BoundArguments):
        device, shape, address = map(value.arguments.__getitem__, _BUFFER)
        if device != "cpu":
            raise ValueError(f"input {name!r} is bound to {device} memory; record on the CPU")
        data = ctypes.string_at(address, math.prod(shape) * dtype.itemsize)
        return np.frombuffer(data, dtype).reshape(tuple(shape))
    return np.asarray(value.numpy() if hasattr(value, "is_tensor") else value, dtype)
