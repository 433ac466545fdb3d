"""The child that runs OpenVINO, tract, OpenCV or WebGPU. Its one argument says which."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import onnx

from qpasses.model.staging import Staging
from qpasses.model.stored import StoredModel
from qpasses.runtime import webgpu
from qpasses.runtime.messages import Load, Sample
from qpasses.runtime.server import serve

Session: TypeAlias = Callable[[Sample], Sequence[Any]]
"""From the inputs by name to the outputs, both in the model's order."""


def _openvino(path: Path, outputs: Sequence[str]) -> Session:
    import openvino

    # By default it computes in 16 bits where the CPU can, and quantizes float activations.
    precise = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
    compiled = openvino.Core().compile_model(path, "CPU", precise)
    return lambda feeds: compiled(list(feeds.values())).to_tuple()


def _tract(path: Path, outputs: Sequence[str]) -> Session:
    os.environ["RUST_LIB_BACKTRACE"] = "0"  # It would be part of every message.
    import tract

    runnable = tract.onnx().load(path).into_model().into_runnable()
    # It holds int64 results as symbolic sizes, which numpy cannot take.
    symbolic = ["tdim" in str(fact).lower() for fact in runnable.output_facts()]

    def session(feeds: Sample) -> Sequence[Any]:
        results = zip(runnable.run([*feeds.values()]), symbolic, strict=True)
        plain = [
            result.convert_to(tract.DatumType.I64) if is_size else result
            for result, is_size in results
        ]
        return [result.to_numpy().copy() for result in plain]

    return session


def _opencv(path: Path, outputs: Sequence[str]) -> Session:
    import cv2

    net = cv2.dnn.readNetFromONNX(path, cv2.dnn.ENGINE_OPENCV)

    def session(feeds: Sample) -> Sequence[Any]:
        for name, array in feeds.items():
            # Without the wrapper a third axis is taken for an image's channels.
            net.setInput(cv2.Mat(array, wrap_channels=False), name)
        return [result.copy() for result in net.forward(outputs)]

    return session


_ADAPTERS: dict[str, Callable[[Path, Sequence[str]], Session]] = {
    "openvino": _openvino,
    "tract": _tract,
    "opencv": _opencv,
    "webgpu": webgpu.Session,
}


class _Loaded:
    def __init__(self, runtime: str, load: Load) -> None:
        proto = onnx.load_from_string(load.model)
        defaults = {tensor.name for tensor in proto.graph.initializer}
        self._inputs = [value.name for value in proto.graph.input if value.name not in defaults]
        self._outputs = [value.name for value in proto.graph.output]
        if runtime == "webgpu":
            for node in proto.graph.node:
                node.name = next(filter(None, node.output), "")
        staging = Staging(None)  # These runtimes load from a file.
        try:
            staging.write(StoredModel(proto, Path(load.folder), len(load.model), "the model"))
            self._session = _ADAPTERS[runtime](staging.path, self._outputs)
        finally:
            staging.discard()

    def __call__(self, sample: Sample) -> dict[str, Any]:
        if webgpu.ON_CPU in sample and isinstance(self._session, webgpu.Session):
            return {webgpu.ON_CPU: self._session.nodes_on_cpu()}
        results = self._session({name: sample[name] for name in self._inputs})
        return dict(zip(self._outputs, results, strict=True))


if __name__ == "__main__":
    serve(partial(_Loaded, sys.argv[1]))
