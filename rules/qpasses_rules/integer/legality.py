"""Where float may remain: before the first quantizer and after the last dequantizer."""

from collections.abc import Callable, Iterable

from onnx_ir import Node

from qpasses.graph.constants import is_constant
from qpasses.graph.operators import operand, operator
from qpasses.graph.quantization import DEQUANTIZE, QUANTIZE
from qpasses.graph.structure import walk

_LAYERS = ("Attention", "Conv", "ConvTranspose", "Einsum", "GRU", "Gemm", "LSTM", "MatMul", "RNN")
_BODY = frozenset({*QUANTIZE, *DEQUANTIZE, *_LAYERS, "ConvInteger", "MatMulInteger"})
"""Operators that belong to the network itself, rather than prepare its input or output."""

_LONGEST_FRINGE = 256
"""More nodes than this are not pre- or post-processing. It keeps each search short."""


def no_float_between_quantizers(node: Node) -> str | None:
    """Any float tensor between the first quantizer and the last, and any float layer."""
    name = operator(node)
    if name in QUANTIZE:
        return "rescales in float" if _leads_to_body(node, Node.predecessors) else None
    if name in DEQUANTIZE or not _handles_floats(node):
        return None
    if name in _LAYERS:
        return "is a float layer"
    follows, precedes = (_leads_to_body(node, way) for way in (Node.predecessors, Node.successors))
    if follows != precedes:
        return None
    return "computes in float between quantizers" if follows else "is not quantized"


def no_mixed_signedness(node: Node) -> str | None:
    """A product of int8 and uint8, which saturates on some CPUs."""
    if operator(node) in ("MatMulInteger", "ConvInteger"):
        mixed = operand(node, 0).dtype != operand(node, 1).dtype
        return "mixes int8 and uint8, which saturates on some CPUs" if mixed else None
    return None


def _handles_floats(node: Node) -> bool:
    """A float constant alone, such as the scales of a Resize, is a setting and not data."""
    data = [value for value in node.inputs if value is not None and not is_constant(value)]
    return any(value.dtype and value.dtype.is_floating_point() for value in (*data, *node.outputs))


def _leads_to_body(start: Node, neighbours: Callable[[Node], Iterable[Node]]) -> bool:
    found = dict.fromkeys(walk([start]))
    pending = list(found)
    while pending and len(found) < _LONGEST_FRINGE:
        node = pending.pop()
        if node is not start and operator(node) in _BODY:
            return True
        fresh = [near for near in walk(neighbours(node)) if near not in found]
        found.update(dict.fromkeys(fresh))
        pending += fresh
    return bool(pending)
