"""A Q/DQ unit around a node that does nothing."""

from functools import partial

from onnx_ir import Node

from qpasses.graph.layout import RESHAPING
from qpasses.graph.operators import operand, operator, producer
from qpasses.graph.quantization import QUANTIZE
from qpasses.graph.sizes import same_dims
from qpasses.graph.slices import pads_nothing
from qpasses.rewrite import EXACT, Dequantized, Editor, graph_pass
from qpasses_rules.qdq.pairs import cancel_dequantize_quantize


@graph_pass(numerics=EXACT)
def drop_idle_units(editor: Editor) -> None:
    """Remove a Pad or Reshape that does nothing, with the quantizers that were put around it.

    The tensor keeps its own pair. Removing the node alone would leave it two alike in a row.
    """
    for node in editor.nodes():
        if node.graph is None or operator(node) not in QUANTIZE:
            continue
        inner = producer(operand(node), "Pad", *RESHAPING)
        if inner and _does_nothing(inner) and (x := Dequantized.of(operand(inner))):
            editor.rewrite(node, partial(cancel_dequantize_quantize.function, x=x), [node, inner])


def _does_nothing(node: Node) -> bool:
    return pads_nothing(node) if node.op_type == "Pad" else same_dims(operand(node), *node.outputs)
