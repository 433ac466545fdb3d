"""Mirror an activation: `255 - code` under the negated scale stands for the same number.

The integer layers and QLinearAdd multiply by their scales in float, whatever the sign. On ARM,
QLinearAdd takes a slower loop for that.
"""

from collections.abc import Sequence

import numpy as np
from onnx_ir import DataType, Node

from qpasses.graph.operators import operand, operator, producer
from qpasses.graph.quantization import DEQUANTIZE, QUANTIZE
from qpasses.rewrite import Array, Const, Dequantized, Editor
from qpasses_rules.qdq.recoding import Conversion, node_order, recode
from qpasses_rules.qdq.regions import Region, region_at
from qpasses_rules.targets.onnxruntime.analysis.node_units import (
    CLAMPS,
    before_movement,
    bias_of,
    quantizer,
)
from qpasses_rules.targets.onnxruntime.analysis.saturation import Product
from qpasses_rules.targets.onnxruntime.codes.movement import REARRANGING
from qpasses_rules.targets.onnxruntime.node_units.operands import constant_bias

_MIRROR = Conversion(codes=np.invert, scale=np.negative)

# onnxruntime fuses these with the quantizer after them as if its scale were positive.
_NEED_POSITIVE_SCALE = (
    *CLAMPS,
    *DEQUANTIZE,
    "AveragePool",
    "GlobalAveragePool",
    "MaxPool",
    "Softmax",
)


def mirror(
    editor: Editor, readers: Sequence[Product], samples: Sequence[Array]
) -> dict[Product, float]:
    """Mirror what they read if that at least halves the worst error; give the new errors."""
    real = Dequantized.of(operand(readers[0].layer.node))
    region = region_at(real.node, 0) if real else None
    if region is None or not _can_mirror(region, [product.layer.node for product in readers]):
        return {}
    mirrored = {product: product.error([~sample for sample in samples]) for product in readers}
    if 2 * max(mirrored.values()) > max(product.error(samples) for product in readers):
        return {}
    return mirrored if recode(editor, region, node_order(editor), _MIRROR) else {}


def _can_mirror(region: Region, layers: Sequence[Node]) -> bool:
    quantizers = region.nodes(*QUANTIZE, *DEQUANTIZE)
    sources = [*region.sources(), *map(before_movement, region.sources())]
    return (
        region.dtype == DataType.UINT8
        and len(quantizers) + len(region.nodes(*REARRANGING, "Shape")) == len(region.ties)
        and all(Const.of(operand(node, 1)) for node in quantizers)
        and not any(producer(source, *_NEED_POSITIVE_SCALE) for source in sources)
        and all(_ends_in_quantizers(node, layers) for node in region.nodes(*DEQUANTIZE))
        # A bias is in steps of the sums, whose sign changes too.
        and all(constant_bias(bias_of(layer)) is not None for layer in layers)
    )


def _ends_in_quantizers(dequantize: Node, layers: Sequence[Node]) -> bool:
    """Zero comes out as -0.0, which nothing but a quantizer must see."""
    return not dequantize.outputs[0].is_graph_output() and all(
        (user in layers or operator(user) == "Add") and quantizer(user.outputs[0])
        for user in dequantize.successors()
    )
