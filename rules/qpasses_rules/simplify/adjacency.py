"""A veto on bringing together nodes that onnxruntime's optimizer would then fuse at a loss."""

from onnx_ir import Node, Value

from qpasses.analysis.units import eventual_quantizer
from qpasses.graph.operators import input_at, operator
from qpasses.graph.quantization import QUANTIZE
from qpasses.rewrite import Const, Dequantized, Quantized, QuantParams
from qpasses.rewrite.observer import Change
from qpasses_rules.quantization.pairs import same_params

_LAYERS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})


def invites_lossy_fusion(change: Change) -> str | None:
    """It merges two pairs in a row, and quantizes a float weight between two quantizers."""
    for old, new in () if change.step.is_required else change.results.items():
        if (real := Dequantized.of(new)) and not Dequantized.of(old):
            if any(_starts_another_pair(reader, real) for reader in old.consumers()):
                return "onnxruntime would merge two different Q/DQ pairs"
            layers = filter(_is_float_layer, old.consumers())
            enclosed = any(eventual_quantizer(layer.outputs[0]) for layer in layers)
        else:
            enclosed = (
                _follows_dequantize(new)
                and not _follows_dequantize(old)
                and eventual_quantizer(old) is not None
            )
        if enclosed:
            return "onnxruntime would quantize a float weight"
    return None


def _starts_another_pair(reader: Node, real: Dequantized) -> bool:
    if operator(reader) not in QUANTIZE or not Quantized.of(real.codes):
        return False
    is_alike = reader.outputs[0].dtype == real.codes.dtype
    return is_alike and not same_params(real.params, QuantParams.of(reader))


def _is_float_layer(node: Node) -> bool:
    return operator(node) in _LAYERS and Const.of(input_at(node, 1)) is not None


def _follows_dequantize(value: Value) -> bool:
    """Whether a layer with a float weight computes the value from a dequantized input."""
    layer = value.producer()
    return bool(layer and _is_float_layer(layer) and Dequantized.of(layer.inputs[0]))
