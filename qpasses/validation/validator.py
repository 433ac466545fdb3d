"""Run both models and compare their outputs."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx

from qpasses.history import History
from qpasses.model.stored import StoredModel
from qpasses.options import Options
from qpasses.runtime.client import RunFailure, Runtime
from qpasses.validation.verdict import Verdict


class Validator:
    def __init__(self, original: StoredModel, options: Options, runtime: Runtime) -> None:
        self._original, self._runtime = original, runtime
        self._samples = [
            dict(one if isinstance(one, Mapping) else np.load(one)) for one in options.inputs
        ] or [_random_sample(original.proto.graph)]

    def judge(self, candidate: StoredModel, history: History | None) -> Verdict:
        try:
            expected, actual = (
                self._runtime.run(model.proto.SerializeToString(), self._samples, model.folder)
                for model in (self._original, candidate)
            )
        except RunFailure as failure:
            return Verdict("unverified", str(failure))
        pairs = [
            (name, wanted[name], got[name])
            for wanted, got in zip(expected, actual, strict=True)
            for name in wanted
        ]
        if all(np.array_equal(wanted, got, equal_nan=True) for _, wanted, got in pairs):
            return Verdict("exact", "the outputs have the same bits")
        if history and not any(history.numerics.values()):
            return Verdict("failed", "exact rules changed the outputs")
        for name, wanted, got in pairs:
            allowed = 1 if wanted.dtype.kind in "iu" else 1e-4 * np.abs(wanted).max()
            if wanted.shape != got.shape or not np.allclose(wanted, got, rtol=0, atol=allowed):
                return Verdict("failed", f"output {name!r} differs")
        return Verdict("close", "the outputs differ by rounding")


def _random_sample(graph: onnx.GraphProto) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    defaults = {tensor.name for tensor in graph.initializer}
    sample = {}
    for declared in graph.input:
        tensor = declared.type.tensor_type
        shape = [size.dim_value or 3 for size in tensor.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        if declared.name not in defaults:
            high = 256 if dtype.itemsize == 1 and dtype.kind != "b" else 2
            drawn = rng.normal(0, 3, shape) if dtype.kind == "f" else rng.integers(0, high, shape)
            sample[declared.name] = np.asarray(drawn).astype(dtype)
    return sample
