"""Models as onnxruntime runs them with its own optimizer on."""

import tempfile
from collections import Counter
from pathlib import Path

import onnx
import onnxruntime


def operators(model):
    return Counter(node.op_type for node in model.graph.node)


def session(model, saved=""):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    # The last level adds only layouts that depend on the processor.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(saved)
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def deployed_operators(model):
    with tempfile.TemporaryDirectory() as folder:
        session(model, saved := Path(folder, "deployed.onnx"))
        return operators(onnx.load(saved))
