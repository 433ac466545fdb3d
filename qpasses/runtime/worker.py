"""The child that runs onnxruntime. It does not import onnx, so that it starts quickly."""

from __future__ import annotations

import ctypes
import os
import re
import threading
import time
from typing import Any

import onnxruntime

from qpasses.runtime.memory import trim_heap
from qpasses.runtime.messages import MEMORY_CAP, SECONDS, Cause, Load, Packed, RunFailure, Sample
from qpasses.runtime.server import serve

_MAX_THREADS = 4
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_NARROW = re.compile(r"tensor\((bfloat16|float[468]e.*|u?int[24])\)")
_UNSUPPORTED = re.compile(
    "NOT_IMPLEMENTED|not a registered function/op|No Op registered|No opset import"
    "|Unsupported model IR version|under development|ValidateOpsetForDomain"
)
_MISTYPED = re.compile("Type Error|InferenceError")
_OVER_CAP = "is smaller than requested bytes"
# The status code and the C++ source location, neither of which helps a user.
_NOISE = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(?:cc|h):\d+ (?:[^(]*\(.*?\) )?")


class _Session:
    def __init__(self, load: Load) -> None:
        self._seconds = load.seconds
        self._copies_weights = load.optimize or load.pack or load.deployed or load.timed
        try:
            self._session = onnxruntime.InferenceSession(
                load.model, _options(load), ["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:
            cause = Cause.MISTYPED if _MISTYPED.search(str(error)) else Cause.INVALID
            raise _failure(error, cause) from error

    def __del__(self) -> None:
        """Give back the memory of packed weights, which glibc would keep for the next to ask."""
        self._session = None
        if self._copies_weights:
            trim_heap()

    def __call__(self, sample: Sample) -> dict[str, Any]:
        run = onnxruntime.RunOptions()
        timer = threading.Timer(self._seconds or 0, setattr, (run, "terminate", True))
        if self._seconds:
            timer.start()
        try:
            return self._run({name: _fed(value) for name, value in sample.items()}, run)
        except Exception as error:
            if run.terminate:
                message = f"a loop was still running after {self._seconds:.0f} s"
                raise RunFailure(message, Cause.LIMIT) from error
            raise _failure(error, Cause.INPUTS) from error
        finally:
            timer.cancel()

    def _run(self, feeds: dict[str, Any], run: Any) -> dict[str, Any]:
        outputs = self._session.get_outputs()
        narrow = [one.name for one in outputs if _NARROW.fullmatch(one.type)]
        plain = [one.name for one in outputs if not _NARROW.fullmatch(one.type)]
        results = (
            dict(zip(plain, self._session.run(plain, feeds, run), strict=True)) if plain else {}
        )
        if narrow:
            wrapped = {name: _wrapped(value) for name, value in feeds.items()}
            values = self._session.run_with_ort_values(narrow, wrapped, run)
            results.update(zip(narrow, map(_packed, values), strict=True))
        return results


class _TimedSession(_Session):
    def _run(self, feeds: dict[str, Any], run: Any) -> dict[str, Any]:
        start = time.perf_counter()
        super()._run(feeds, run)
        return {SECONDS: time.perf_counter() - start}


def _load(load: Load) -> _Session:
    return _TimedSession(load) if load.timed else _Session(load)


def _options(load: Load) -> Any:
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry(_DATA_FOLDER, load.folder)
    if load.timed:
        # Idle threads would otherwise spin on the cores that the other model needs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        return options
    options.intra_op_num_threads = 1 if load.serial else min(os.cpu_count() or 1, _MAX_THREADS)
    if load.deployed:
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        return options
    # An arena keeps memory for the next run, and reuse plans trust stale declared shapes.
    options.enable_cpu_mem_arena = options.enable_mem_pattern = options.enable_mem_reuse = False
    entries = {
        "session.intra_op.allow_spinning": "0",
        "session.use_env_allocators": "1" if load.capped else "0",
    }
    if not load.optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # Packing copies every weight, and makes results depend on which operands are constant.
        entries["session.disable_prepacking"] = "0" if load.pack else "1"
    for key, value in entries.items():
        options.add_session_config_entry(key, value)
    return options


def _register_capped_arena() -> None:
    """Unlike a limit on the process, this works on every system."""
    kind, memory = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, onnxruntime.OrtMemType.DEFAULT
    arena = onnxruntime.OrtArenaCfg({"max_mem": MEMORY_CAP})
    onnxruntime.create_and_register_allocator(
        onnxruntime.OrtMemoryInfo("Cpu", kind, 0, memory), arena
    )


def _failure(error: Exception, otherwise: Cause) -> RunFailure:
    text = " ".join(str(error).split())
    if _OVER_CAP in text:
        return RunFailure(f"the tensors need more than {MEMORY_CAP >> 30} GiB", Cause.LIMIT)
    cause = Cause.UNSUPPORTED if _UNSUPPORTED.search(text) else otherwise
    return RunFailure(_NOISE.sub("", text), cause)


def _fed(value: Any) -> Any:
    if not isinstance(value, Packed):
        return value
    tensor = onnxruntime.OrtValue.ortvalue_from_shape_and_type(value.shape, value.element_type)
    ctypes.memmove(tensor.data_ptr(), value.data, tensor.tensor_size_in_bytes())
    return tensor


def _wrapped(value: Any) -> Any:
    if isinstance(value, onnxruntime.OrtValue):
        return value
    return onnxruntime.OrtValue.ortvalue_from_numpy(value)


def _packed(tensor: Any) -> Packed:
    data = ctypes.string_at(tensor.data_ptr(), tensor.tensor_size_in_bytes())
    return Packed(tensor.element_type(), tuple(tensor.shape()), data)


if __name__ == "__main__":
    _register_capped_arena()
    serve(_load)
