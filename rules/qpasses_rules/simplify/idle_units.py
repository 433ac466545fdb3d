"""A Q/DQ unit around a node that does nothing."""

from functools import partial

from onnx_ir import Node

from qpasses.graph.layout import RESHAPING
from qpasses.graph.operators import operand, operator, producer
from qpasses.graph.quantization import QUANTIZE
from qpasses.graph.sizes import dims
from qpasses.graph.slices import listed
from qpasses.rewrite import EXACT, Dequantized, Editor, graph_pass
from qpasses_rules.quantization.pairs import cancel_dequantize_quantize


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
    if node.op_type == "Pad":
        return set(listed(node, "pads") or ()) == {0}
    return dims(operand(node)) is not None and dims(operand(node)) == dims(node.outputs[0])
