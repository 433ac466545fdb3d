"""The forms that MIGraphX parses and fuses."""

from onnx_ir import DataType

from qpasses.graph.quantization import DEQUANTIZE
from qpasses.rewrite import (
    EXACT,
    Editor,
    graph_pass,
)
from qpasses_rules.qdq.signedness import shift_regions


@graph_pass(numerics=EXACT)
def uint8_to_int8(editor: Editor) -> None:
    """Store uint8 codes as int8, whatever their zero point. MIGraphX fuses only int8."""
    shift_regions(editor, DataType.UINT8, lambda region: bool(region.nodes(*DEQUANTIZE)))
