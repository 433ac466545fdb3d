"""Rewrites that are right, but after which onnxruntime's optimizer would do harm or less good.

It fuses some neighbours at a loss. And on x86, whose integer kernels take uint8 activations, it
converts an int8 pair to uint8 only if the QuantizeLinear and DequantizeLinear have one reader each.
"""

from collections.abc import Iterator

from onnx_ir import DataType, Node, Value

from qpasses.graph.constants import is_constant
from qpasses.graph.contents import contents
from qpasses.graph.operators import input_at, operator, producer
from qpasses.graph.quantization import QUANTIZE
from qpasses.graph.sizes import static_dims
from qpasses.graph.structure import use_count
from qpasses.rewrite import Const, Dequantized, Quantized, QuantParams
from qpasses.rewrite.observer import Change
from qpasses_rules.qdq.pairs import same_params
from qpasses_rules.targets.onnxruntime.analysis.node_units import eventual_quantizer

_MAX_DEPTH = 12
_LAYERS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})


def invites_lossy_fusion(change: Change) -> str | None:
    """It merges two pairs in a row, and quantizes a float weight between two quantizers."""
    for old, new in () if change.step.is_required else change.results.items():
        if (real := Dequantized.of(new)) and not Dequantized.of(old):
            if any(_starts_another_pair(reader, real) for reader in old.consumers()):
                return "onnxruntime would merge two different Q/DQ pairs"
            layers = filter(_is_float_layer, old.consumers())
            enclosed = any(eventual_quantizer(layer.outputs[0]) for layer in layers)
        else:
            enclosed = (
                _follows_dequantize(new)
                and not _follows_dequantize(old)
                and eventual_quantizer(old) is not None
            )
        if enclosed:
            return "onnxruntime would quantize a float weight"
    return None


def _starts_another_pair(reader: Node, real: Dequantized) -> bool:
    if operator(reader) not in QUANTIZE or not Quantized.of(real.codes):
        return False
    is_alike = reader.outputs[0].dtype == real.codes.dtype
    return is_alike and not same_params(real.params, QuantParams.of(reader))


def _is_float_layer(node: Node) -> bool:
    return operator(node) in _LAYERS and Const.of(input_at(node, 1)) is not None


def _follows_dequantize(value: Value) -> bool:
    """Whether a layer with a float weight computes the value from a dequantized input."""
    layer = value.producer()
    return bool(layer and _is_float_layer(layer) and Dequantized.of(layer.inputs[0]))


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
