"""Run the `onnxruntime-arm` target's results on ARM's onnxruntime: values and fused operators.

    python -m tools.check_arm --python "qemu-aarch64 -L SYSROOT ENV/bin/python"

The command starts an aarch64 Python that has onnxruntime and numpy. Nothing is timed.
"""

from __future__ import annotations

import argparse
import os
import shlex
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx

import qpasses
from qpasses.model.stored import read
from qpasses.runtime.client import Runtime
from qpasses.runtime.copies import program_of
from qpasses.validation.whole import errors
from tools import corpus
from tools.tables import table

MODELS = ("magika_qdq", "ocr_cls_qdq", "minilm_dyn", "minilm_qdq", "resnet_qdq")
_FLOAT_LAYERS = ("Conv", "FusedConv", "FusedGemm", "FusedMatMul", "Gemm", "MatMul", "NhwcFusedConv")
_INTEGER_LAYERS = (
    "ConvInteger", "DynamicQuantizeMatMul", "MatMulInteger", "MatMulIntegerToFloat", "QAttention",
    "QGemm", "QLinearConv", "QLinearMatMul",
)  # fmt: skip
_ON_ARM = """
import platform, sys, numpy, onnxruntime
assert platform.machine() in ("aarch64", "arm64"), platform.machine()
model, inputs, folder = sys.argv[1:]
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
options.optimized_model_filepath = folder + "/fused.onnx"
session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
names = [output.name for output in session.get_outputs()]
numpy.savez(folder + "/outputs", *session.run(names, dict(numpy.load(inputs))))
"""


def on_arm(python: str, path: Path, model: corpus.Model, folder: Path, runtime: Runtime) -> str:
    """Describe the layers after ARM's optimizer, and the error against the exact original."""
    command = [*shlex.split(python), "-c", _ON_ARM, str(path), str(model.inputs_path), str(folder)]
    quiet = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    subprocess.run(command, env=quiet, check=True, stderr=subprocess.DEVNULL)
    graph = onnx.load(folder / "fused.onnx").graph
    names = [output.name for output in graph.output]
    (expected,) = runtime.run(program_of(read(model.path)).giving(names), [model.inputs()])
    actual = dict(zip(names, np.load(folder / "outputs.npz").values(), strict=True))
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    integer = [node for node in graph.node if node.op_type in _INTEGER_LAYERS]
    signed = sum(
        onnx.TensorProto.UINT8 not in map(types.get, node.input) and _is_static(node, types)
        for node in integer
    )
    counts = Counter(node.op_type for node in graph.node)
    floats = sum(counts[name] for name in _FLOAT_LAYERS)
    error = max(errors([expected], [actual]).values())
    return f"{len(integer)} integer ({signed} int8), {floats} float, {error:.1%}"


def _is_static(layer: onnx.NodeProto, constants: dict[str, int]) -> bool:
    """Tell whether the activation's scale is stored. A dynamic quantizer always gives uint8."""
    is_fused = layer.op_type == "MatMulIntegerToFloat" and layer.input[2] in constants
    return is_fused or layer.op_type in ("QGemm", "QLinearConv", "QLinearMatMul")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    corpus.add_arguments(parser)
    parser.add_argument("--python", required=True, metavar="COMMAND")
    arguments = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as name, Runtime() as runtime:
        folder, result = Path(name), Path(name, "result.onnx")
        for model in corpus.models(arguments.names or MODELS, arguments.corpus):
            qpasses.optimize(model.path, target="onnxruntime-arm", verify=False).save(result)
            paths = model.path, result
            cells = [on_arm(arguments.python, path, model, folder, runtime) for path in paths]
            rows.append([model.name, *cells])
    print(table(["model", "before", "after"], rows))


if __name__ == "__main__":
    main()
