"""Vetoes that keep onnxruntime's treatment of int8 Q/DQ pairs as it is.

On x86 its integer kernels take uint8 activations. It converts an int8 pair to uint8 if, and only
if, the QuantizeLinear and the DequantizeLinear have one reader each.
"""

from collections.abc import Iterator

from onnx_ir import DataType, Node, Value

from qpasses.graph.constants import is_constant
from qpasses.graph.contents import contents
from qpasses.graph.operators import operator, producer
from qpasses.graph.quantization import QUANTIZE
from qpasses.graph.sizes import static_dims
from qpasses.graph.structure import use_count
from qpasses.rewrite import Dequantized, Quantized
from qpasses.rewrite.observer import Change

_MAX_DEPTH = 12


def shares_int8_pair(change: Change) -> str | None:
    """A second reader leaves the layers on both sides of a pair in float."""
    read = (value for node in change.built for value in node.inputs)
    for value in {*change.results.values(), *read}:
        if _is_in_pair(value) and value is not None and _becomes_shared(value, change):
            return "onnxruntime would no longer run an int8 pair's layers in integers"
    return None


def unshares_table_pair(change: Change) -> str | None:
    """The pair after an int8 embedding table must stay int8, as a Shape reading it ensures.

    Once converted it no longer matches the table, which is then dequantized whole on every run.
    """
    for measured in _measured_by(change.root):
        if _follows_table(measured):
            readers = measured.consumers()
            if sum(not _goes(node, change) for node in readers) == 1 < len(readers):
                return "onnxruntime would dequantize a whole embedding table on every run"
    return None


def _measured_by(root: Node | None) -> Iterator[Value]:
    """The tensors whose dynamic shapes the node's shape operands are computed from."""
    pending, seen = [root] if root else [], set()
    while pending:
        node = pending.pop()
        if node.op_type == "Shape":
            yield from (value for value in node.inputs if value and static_dims(value) is None)
            continue
        for value in node.inputs:
            if value not in seen and value and (source := value.producer()) and contents(value):
                seen.add(value)
                pending.append(source)


def _follows_table(value: Value) -> bool:
    real = Dequantized.of(value)
    codes = Quantized.of(real.codes) if real and _is_in_pair(value) else None
    lookup = producer(codes.source, "Gather") if codes else None
    table = Dequantized.of(lookup.inputs[0]) if lookup else None
    return table is not None and table.codes.dtype == DataType.INT8 and is_constant(table.codes)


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
