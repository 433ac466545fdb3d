"""Keep each int8 QuantizeLinear and DequantizeLinear pair to one reader.

On x86 onnxruntime has integer kernels only for uint8 activations. It converts an int8 pair, but
only if each of the two has a single reader; otherwise the layers on both sides run in float.
"""

from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import operator
from qpasses.graph.quantization import QUANTIZE
from qpasses.graph.structure import use_count
from qpasses.rewrite import Dequantized, Quantized
from qpasses.rewrite.observer import Change

_MAX_DEPTH = 12


def shares_int8_pair(change: Change) -> str | None:
    read = (value for node in change.built for value in node.inputs)
    for value in {*change.results.values(), *read}:
        if _is_in_pair(value) and value is not None and _becomes_shared(value, change):
            return "onnxruntime would no longer run an int8 pair's layers in integers"
    return None


def _is_in_pair(value: Value | None) -> bool:
    real = Dequantized.of(value)
    codes = Quantized.of(real.codes if real else value)
    if codes is None or codes.value.dtype != DataType.INT8:
        return False
    return real is None or use_count(codes.value) == 1


def _becomes_shared(value: Value, change: Change) -> bool:
    readers = [use.node for use in value.uses()]
    before = [node for node in readers if node not in change.built]
    gained = [use.node for old, new in change.results.items() if new is value for use in old.uses()]
    after = gained + [node for node in readers if not _goes(node, change)]
    if len(before) == 1 and len(after) > 1:
        return True
    # onnxruntime merges two pairs in a row into one, which has the readers of both.
    following = [node for node in gained if operator(node) in QUANTIZE]
    last = [real for node in following for real in node.successors()]
    return bool(following) and (len(after) > 1 or any(use_count(n.outputs[0]) > 1 for n in last))


def _goes(node: Node, change: Change, depth: int = _MAX_DEPTH) -> bool:
    """Whether the change leaves the node with nothing to compute for."""
    if node in change.built or not depth:
        return False
    return all(
        value in change.results
        or (
            not value.is_graph_output()
            and all(_goes(reader, change, depth - 1) for reader in value.consumers())
        )
        for value in node.outputs
    )
