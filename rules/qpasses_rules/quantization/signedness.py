"""Move codes between int8 and uint8.

`(code + 128) - (zero_point + 128)` is the same number, and the two ranges correspond, so the
shift is exact for any zero point as long as everything in a region moves at once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from onnx_ir import DataType, Node, Value

from qpasses.analysis.layers import Layer, weight_position
from qpasses.analysis.units import is_widened, quantizer
from qpasses.graph.operators import input_at, operand, operator
from qpasses.graph.quantization import DEQUANTIZE, QUANTIZE, flipped
from qpasses.rewrite import EXACT, Builder, Const, Editor, QuantParams, graph_pass
from qpasses_rules.quantization.recoding import Conversion, node_order, recode
from qpasses_rules.quantization.regions import Region, regions

INT8, UINT8 = DataType.INT8, DataType.UINT8

_NEED_ONE_TYPE = frozenset({"Add", "Concat", "Mul", "Where"})
_LARGE_TABLE = 2**22


def _flipped_at_run_time(b: Builder, codes: Value) -> Value:
    offset, other = (128, UINT8) if codes.dtype == INT8 else (-128, INT8)
    return b.Cast(b.Add(b.Cast(codes, to=DataType.INT32), offset), to=other)


FLIP = Conversion(flipped)
FLIP_WITH_BRIDGES = Conversion(flipped, bridge=_flipped_at_run_time)


@graph_pass(numerics=EXACT)
def activations_to_uint8(editor: Editor) -> None:
    """Store int8 activations, and the constants that they are combined with, as uint8.

    On x86 onnxruntime has fast kernels only for uint8 activations, and converts by itself only a
    quantizer with a single reader. Weights stay int8, which is the quicker pairing.

    Codes that must stay int8, such as the model's inputs and outputs, are converted where they
    enter or leave, if a layer gains by it.
    """
    shift_regions(editor, INT8, _gains_by_uint8, FLIP_WITH_BRIDGES)


@graph_pass(numerics=EXACT)
def symmetric_uint8_to_int8(editor: Editor) -> None:
    """Turn uint8 with zero point 128 into int8 with zero point 0, data and zero point together."""
    shift_regions(editor, UINT8, _is_symmetric)


def shift_regions(
    editor: Editor, source: DataType, wanted: Callable[[Region], bool], convert: Conversion = FLIP
) -> None:
    """Give each wanted region of the source type the other 8-bit type, where that can be done."""
    order = node_order(editor)
    for region in regions(order, source):
        if wanted(region):
            recode(editor, region, order, convert)


def _is_symmetric(region: Region) -> bool:
    zero_points = [Const.of(one) for one in region.zero_points()]
    return bool(zero_points) and all(one and one.is_all(128) for one in zero_points)


def _gains_by_uint8(region: Region) -> bool:
    if not all(QuantParams.of(node).per_tensor for node in region.nodes(*QUANTIZE, *DEQUANTIZE)):
        return False
    uses, is_constant = list(_uses(region)), all(map(_is_constant, region.sources()))
    if is_constant and any(position == weight_position(node) for node, position in uses):
        return False
    writers = (operand(node).producer() for node in region.nodes(*QUANTIZE))
    meets_a_layer = any(map(_is_quantized_layer, (*writers, *(node for node, _ in uses))))
    if region.border:
        return meets_a_layer and all(one is None or Const.of(one) for one in region.zero_points())
    if meets_a_layer or not is_constant:
        return True
    # An embedding table is not worth rewriting for the sake of the one sum that follows it.
    is_small = all(one.size < _LARGE_TABLE for one in map(Const.of, region.values) if one)
    return is_small and any(
        node.op_type in _NEED_ONE_TYPE and quantizer(node.outputs[0]) for node, _ in uses
    )


def _is_constant(source: Value) -> bool:
    return is_widened(source) or Const.of(source) is not None


def _is_quantized_layer(node: Node | None) -> bool:
    layer = Layer.of(node) if node else None
    return layer is not None and layer.quantized


def _uses(region: Region) -> Iterator[tuple[Node, int]]:
    """Where the region's values are read, as codes or dequantized."""
    for node, own in region.ties.items():
        if operator(node) in DEQUANTIZE:
            yield from node.outputs[0].uses()
        else:
            yield from ((node, at) for tie in own for at in tie.codes if input_at(node, at))
