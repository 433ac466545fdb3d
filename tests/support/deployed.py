"""What onnxruntime makes of a model with its default options."""

import platform
import tempfile
from collections import Counter
from pathlib import Path

import onnx
import onnxruntime
import pytest

from qpasses.analysis.layers import INTEGER_KERNELS

on_x86 = pytest.mark.skipif(
    platform.machine() not in ("x86_64", "AMD64"), reason="onnxruntime fuses differently elsewhere"
)


def integer_kernels(model):
    found = deployed_operators(model)
    return sum(found[kernel] for kernel in INTEGER_KERNELS)


def deployed_operators(model):
    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        options.optimized_model_filepath = str(Path(folder, "deployed.onnx"))
        onnxruntime.InferenceSession(model.SerializeToString(), options)
        graph = onnx.load(options.optimized_model_filepath).graph
    return Counter(node.op_type for node in graph.node)
