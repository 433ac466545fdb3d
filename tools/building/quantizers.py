"""onnxruntime's quantizers and fusers, as people call them. Each turns `source` into `path`."""

from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import onnx
import onnxruntime
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

from tools.building.inputs import Samples

_FLOAT_BY_DEFAULT = {"DefaultTensorType": onnx.TensorProto.FLOAT}
"""Shape inference does not see through fused operators."""


def dynamic(source: Path, path: Path, _: Samples, **settings: Any) -> None:
    quantization.quantize_dynamic(_with_initializers(source), path, **settings)


def static(source: Path, path: Path, samples: Samples, **settings: Any) -> None:
    reader = SimpleNamespace(get_next=partial(next, iter(samples), None))
    quantization.quantize_static(_with_initializers(source), path, reader, **settings)


unsigned_dynamic = partial(dynamic, weight_type=QuantType.QUInt8)
per_channel = partial(static, per_channel=True)
symmetric = partial(per_channel, extra_options={"ActivationSymmetric": True})
layers_only = partial(static, op_types_to_quantize=["MatMul", "Gather"])
operators = partial(
    per_channel,
    quant_format=QuantFormat.QOperator,
    activation_type=QuantType.QUInt8,
    reduce_range=True,
)


def four_bits(source: Path, path: Path, _: Samples) -> None:
    from onnxruntime.quantization import matmul_nbits_quantizer

    blocks = matmul_nbits_quantizer.MatMulNBitsQuantizer(
        str(source), block_size=32, is_symmetric=True
    )
    blocks.process()
    blocks.model.save_model_to_file(str(path))


def saved_by_onnxruntime(source: Path, path: Path, _: Samples) -> None:
    """Save the graph that a session would run, short of its changes of layout."""
    settings = onnxruntime.SessionOptions()
    settings.optimized_model_filepath = str(path)
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    onnxruntime.InferenceSession(source, settings)


def fused_bert(source: Path, path: Path, samples: Samples) -> None:
    """Fuse MiniLM's attention and embeddings, then quantize the fused operators."""
    from onnxruntime.transformers.optimizer import optimize_model

    fused = optimize_model(str(source), "bert", num_heads=12, hidden_size=384, opt_level=0)
    fused.save_model_to_file(str(path))
    dynamic(path, path, samples, reduce_range=True, extra_options=_FLOAT_BY_DEFAULT)


def fused_dynamic(source: Path, path: Path, samples: Samples) -> None:
    """Fuse what looks like BERT, then quantize its attention and matmuls by channel."""
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(source), "bert", opt_level=0).save_model_to_file(str(path))
    settings = {"per_channel": True, "op_types_to_quantize": ["Attention", "MatMul"]}
    dynamic(path, path, samples, extra_options=_FLOAT_BY_DEFAULT, **settings)


def _with_initializers(source: Path) -> Path | onnx.ModelProto:
    """Turn Paddle's Constant nodes into initializers, the only weights that the quantizers see."""
    if (model := onnx.load(source)).graph.initializer:
        return source
    import onnxslim

    slimmed: onnx.ModelProto = onnxslim.slim(model)
    return slimmed
