"""Concatenated int8 activations, whose negative codes OpenVINO loses before a convolution."""

from onnx_ir import DataType, Node

from qpasses.graph.operators import operand
from qpasses.graph.quantization import DEQUANTIZE, QUANTIZE, code_type
from qpasses.rewrite import EXACT, Editor, graph_pass
from qpasses_rules.qdq.signedness import shift_regions
from qpasses_rules.targets.shared.conditions import QUANTIZERS, origin, reached

_KEEP_CODES = ("MaxPool", "Relu")


def joins_signed_codes(quantize: Node) -> bool:
    """Whether a QuantizeLinear to int8 lies on a short way from a Concat to a Conv."""
    if code_type(quantize) != DataType.INT8:
        return False
    between = (*QUANTIZERS, *_KEEP_CODES)
    if origin(operand(quantize), between, "Concat"):
        return bool(reached(quantize, between, "Conv", "QLinearConv"))
    joins = reached(quantize, DEQUANTIZE, "Concat")
    return any(reached(concat, _KEEP_CODES, "Conv") for concat in joins)


@graph_pass(numerics=EXACT)
def concatenate_unsigned(editor: Editor) -> None:
    """Store as uint8 the int8 activations between a Concat and a convolution."""
    shift_regions(
        editor,
        DataType.INT8,
        lambda region: any(map(joins_signed_codes, region.nodes(*QUANTIZE))),
    )
