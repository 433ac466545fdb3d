"""Where each operator takes its quantized tensors, in either domain."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from qpasses.graph.operators import MICROSOFT, input_at


class Positions(NamedTuple):
    codes: int
    scale: int | None
    zero_point: int


_FIRST, _SECOND = Positions(0, 1, 2), Positions(3, 4, 5)
_UNSCALED = Positions(0, None, 2), Positions(1, None, 3)

BY_OP_TYPE: dict[str, tuple[Positions, ...]] = {
    **dict.fromkeys(("ConvInteger", "MatMulInteger"), _UNSCALED),
    **dict.fromkeys(("DequantizeLinear", "QLinearLeakyRelu", "QLinearSigmoid"), (_FIRST,)),
    **dict.fromkeys(
        ("QLinearAveragePool", "QLinearGlobalAveragePool", "QLinearSoftmax"), (_FIRST,)
    ),
    **dict.fromkeys(("QGemm", "QLinearConv", "QLinearMatMul"), (_FIRST, _SECOND)),
    **dict.fromkeys(("QLinearAdd", "QLinearMul"), (_FIRST, _SECOND)),
    **dict.fromkeys(("DynamicQuantizeMatMul", "MatMulNBits"), (Positions(1, 2, 3),)),
    "DynamicQuantizeLSTM": (Positions(1, 8, 9), Positions(2, 10, 11)),
    "GatherBlockQuantized": (Positions(0, 2, 3),),
    "MatMulBnb4": (Positions(1, None, 3),),
    "MatMulIntegerToFloat": (Positions(0, 2, 4), Positions(1, 3, 5)),
    "QAttention": (Positions(0, 3, 6), Positions(1, 4, 7)),
    "QEmbedLayerNormalization": (Positions(2, 8, 13), Positions(3, 9, 14), Positions(4, 10, 15)),
    "QLinearWhere": (Positions(1, 2, 3), Positions(4, 5, 6)),
}


def quantized_inputs(node: ir.Node) -> list[tuple[ir.Value, Positions]]:
    """The codes that the node reads, each with where its parameters stand."""
    layout = BY_OP_TYPE.get(node.op_type, ()) if node.domain in ("", MICROSOFT) else ()
    return [(codes, at) for at in layout if (codes := input_at(node, at.codes))]
