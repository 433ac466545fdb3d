"""onnxruntime's CPU provider. This does not import onnx, so that the child starts quickly."""

from __future__ import annotations

import ctypes
import json
import os
import re
import threading
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from qpasses.runtime.backends import Backend
from qpasses.runtime.memory import trim_heap
from qpasses.runtime.messages import (
    KERNELS,
    MEMORY_CAP,
    Cause,
    Kernel,
    Load,
    Mode,
    Packed,
    RunFailure,
    Sample,
)

_MAX_THREADS = 4
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_NARROW = re.compile(r"tensor\((bfloat16|float[468]e.*|u?int[24])\)")
_UNSUPPORTED = re.compile(
    "NOT_IMPLEMENTED|not a registered function/op|No Op registered|No opset import"
    "|Unsupported model IR version|under development|ValidateOpsetForDomain"
)
_MISTYPED = re.compile("Type Error|InferenceError")
_IMPORTING = threading.Lock()
_OVER_CAP = "is smaller than requested bytes"
# The status code and the C++ source location, neither of which helps a user.
_NOISE = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(?:cc|h):\d+ (?:[^(]*\(.*?\) )?")


class _Session:
    def __init__(self, load: Load) -> None:
        self._seconds = load.seconds
        with _IMPORTING:
            _library()
        self._copies_weights = load.packs or load.mode != Mode.REFERENCE
        options = _options(load)
        self._profile = TemporaryDirectory() if load.mode == Mode.PROFILE else None
        if self._profile:
            options.profile_file_prefix = str(Path(self._profile.name, "profile"))
        try:
            self._session = _library().InferenceSession(
                load.model, options, ["CPUExecutionProvider"], enable_fallback=False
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
        run = _library().RunOptions()
        timer = threading.Timer(self._seconds or 0, setattr, (run, "terminate", True))
        if self._seconds:
            timer.start()
        try:
            results = self._run({name: _fed(value) for name, value in sample.items()}, run)
            return {KERNELS: self._kernels()} if self._profile else results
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

    def _kernels(self) -> list[Kernel]:
        path = Path(self._session.end_profiling())
        events = (event["args"] for event in json.loads(path.read_bytes()))
        return [
            Kernel(event["op_name"], _shapes(event["input_type_shape"]), _shapes(outputs))
            for event in events
            if (outputs := event.get("output_type_shape"))
        ]


def _shapes(tensors: list[dict[str, list[int]]]) -> list[list[int]]:
    return [shape for by_type in tensors for shape in by_type.values()]


def _options(load: Load) -> Any:
    options, entries = _library().SessionOptions(), {_DATA_FOLDER: load.folder}
    if load.mode == Mode.TIMED:
        options.intra_op_num_threads = load.threads or 0
        # Idle threads would otherwise spin on the cores that the other model needs.
        entries["session.force_spinning_stop"] = "1"
    else:
        options.intra_op_num_threads = load.threads or min(os.cpu_count() or 1, _MAX_THREADS)
        entries["session.intra_op.allow_spinning"] = "0"
        entries["session.use_env_allocators"] = str(int(load.capped))
        # On ARM it rounds the activations of MatMulNBits another way, and its scales to bfloat16.
        entries["mlas.disable_kleidiai"] = "1"
    if load.mode == Mode.REFERENCE:
        options.graph_optimization_level = _library().GraphOptimizationLevel.ORT_DISABLE_ALL
        # An arena keeps memory for the next run, and reuse plans trust stale declared shapes.
        options.enable_cpu_mem_arena = options.enable_mem_pattern = options.enable_mem_reuse = False
        # Packing copies every weight, and makes results depend on which operands are constant.
        entries["session.disable_prepacking"] = str(int(not load.packs))
    if load.mode == Mode.PROFILE:
        options.graph_optimization_level = _library().GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.enable_profiling, entries["session.disable_prepacking"] = True, "1"
    if load.save_as:
        options.optimized_model_filepath = load.save_as
        entries["session.optimized_model_external_initializers_file_name"] = "weights"
        entries["session.disable_prepacking"] = "1"
    for key, value in entries.items():
        options.add_session_config_entry(key, value)
    return options


@cache
def _library() -> Any:
    """Import onnxruntime, and give it a capped arena. Unlike a limit, that works on any system."""
    import onnxruntime as ort

    kind, memory = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, ort.OrtMemType.DEFAULT
    arena = ort.OrtArenaCfg({"max_mem": MEMORY_CAP})
    ort.create_and_register_allocator(ort.OrtMemoryInfo("Cpu", kind, 0, memory), arena)
    return ort


def _failure(error: Exception, otherwise: Cause) -> RunFailure:
    text = " ".join(str(error).split())
    if _OVER_CAP in text:
        return RunFailure(f"the tensors need more than {MEMORY_CAP >> 30} GiB", Cause.LIMIT)
    cause = Cause.UNSUPPORTED if _UNSUPPORTED.search(text) else otherwise
    return RunFailure(_NOISE.sub("", text), cause)


def _fed(value: Any) -> Any:
    if not isinstance(value, Packed):
        return value
    tensor = _library().OrtValue.ortvalue_from_shape_and_type(value.shape, value.element_type)
    ctypes.memmove(tensor.data_ptr(), value.data, tensor.tensor_size_in_bytes())
    return tensor


def _wrapped(value: Any) -> Any:
    if isinstance(value, _library().OrtValue):
        return value
    return _library().OrtValue.ortvalue_from_numpy(value)


def _packed(tensor: Any) -> Packed:
    data = ctypes.string_at(tensor.data_ptr(), tensor.tensor_size_in_bytes())
    return Packed(tensor.element_type(), tuple(tensor.shape()), data)


BACKEND = Backend("onnxruntime", _Session, "onnxruntime", "onnxruntime")
