"""Store activations as uint8, which onnxruntime's integer kernels take on x86."""

from __future__ import annotations

from collections.abc import Iterator
from math import inf, prod

from onnx_ir import Node

from qpasses.graph.operators import (
    attribute,
    definition,
    input_at,
    operand,
    operator,
    weight_position,
)
from qpasses.graph.quantization import DEQUANTIZE, QUANTIZE
from qpasses.graph.sizes import static_dims
from qpasses.ops import Trait
from qpasses.rewrite import EXACT, Const, Editor, QuantParams, graph_pass
from qpasses_rules.qdq.regions import Region
from qpasses_rules.qdq.signedness import FLIP_WITH_BRIDGES, INT8, UINT8, shift_regions
from qpasses_rules.targets.onnxruntime.analysis.layers import Layer
from qpasses_rules.targets.onnxruntime.analysis.node_units import (
    is_folded,
    quantizer,
    reads_signed,
)

_NEED_ONE_TYPE = frozenset({"Add", "Concat", "Mul", "Where"})
_LARGE_TABLE = 2**22
_BRIDGE_COST = 64
"""Converting one code at run time costs what an integer kernel gains on this many products."""


@graph_pass(numerics=EXACT)
def activations_to_uint8(editor: Editor) -> None:
    """Store int8 activations, and the constants that they are combined with, as uint8.

    On x86 onnxruntime has fast kernels only for uint8 activations, and converts by itself only a
    quantizer with a single reader. Weights stay int8, which is the quicker pairing.

    Codes that must stay int8, such as the model's inputs and outputs, are converted where they
    enter or leave, if the layers there gain more than that costs.
    """
    shift_regions(editor, INT8, _gains_by_uint8, FLIP_WITH_BRIDGES)


def _gains_by_uint8(region: Region) -> bool:
    if not all(QuantParams.of(node).per_tensor for node in region.nodes(*QUANTIZE, *DEQUANTIZE)):
        return False
    uses, is_constant = list(_uses(region)), all(map(is_folded, region.sources()))
    if is_constant and any(position == weight_position(node) for node, position in uses):
        return False
    if any(_is_quick_already(node, position) for node, position in uses):
        return False
    writers = (operand(node).producer() for node in region.nodes(*QUANTIZE))
    neighbours = filter(None, (*writers, *(node for node, _ in uses)))
    layers = [layer for layer in map(Layer.of, neighbours) if layer and layer.quantized]
    if region.border:
        pays = sum(_products_per_code(layer, region) for layer in layers) >= _BRIDGE_COST
        return pays and all(
            zero_point is None or Const.of(zero_point) for zero_point in region.zero_points()
        )
    if layers or not is_constant:
        return True
    # An embedding table is not worth rewriting for the sake of the one sum that follows it.
    is_small = all(
        constant.size < _LARGE_TABLE for constant in map(Const.of, region.values) if constant
    )
    return is_small and any(
        node.op_type in _NEED_ONE_TYPE and quantizer(node.outputs[0]) for node, _ in uses
    )


def _is_quick_already(node: Node, position: int) -> bool:
    """uint8 times int8 takes half the time of uint8 times uint8, be the second a weight or not."""
    is_second = node.op_type == "MatMulIntegerToFloat" and position == 1
    return is_second and operand(node).dtype == UINT8


def _products_per_code(layer: Layer, region: Region) -> float:
    """Count the multiplications that the layer does for each code of the region that it meets."""
    shape, node = static_dims(layer.weight), layer.node
    if shape is None or len(shape) < 2 or all(map(is_folded, region.border)):
        return inf  # A constant is converted once, at load.
    if (node, weight_position(node) or 1) in _uses(region):
        return 0 if reads_signed(node) else inf  # After uint8, int8 could saturate.
    is_conv = definition(node).has(Trait.CONVOLUTION)
    outputs = shape[0 if is_conv or attribute(node, "transB") else -1]
    per_result = prod(shape) / max(outputs, 1)
    if not any(node is reader for reader, _ in _uses(region)):
        return per_result
    overlap = prod(shape[2:]) / prod(attribute(node, "strides") or ()) if is_conv else 1
    return float(outputs * overlap / attribute(node, "group", 1))


def _uses(region: Region) -> Iterator[tuple[Node, int]]:
    """Where the region's values are read, as codes or dequantized."""
    for node, own in region.ties.items():
        if operator(node) in DEQUANTIZE:
            yield from node.outputs[0].uses()
        else:
            yield from ((node, at) for tie in own for at in tie.codes if input_at(node, at))
