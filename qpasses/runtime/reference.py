"""Keep onnxruntime from the shortcuts that it takes even with its optimizer off.

These edits are made as a program is loaded, and add no value that its caller could see. So all
that is built on a program is the same on every processor.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import onnx
from onnx import TensorProto, helper

from qpasses.graph.layout import REDUCTIONS, RESHAPING
from qpasses.ops import QuantizedInput, Trait, operators
from qpasses.runtime.program import Node, Program, in_order

Edit: TypeAlias = Callable[[Node, Program], Iterator[onnx.NodeProto]]
"""Changes a node in place, and yields the nodes that it then needs."""

FOURIER = ("DFT", "STFT")
_KERNELS = frozenset(kernel.name.rpartition(".")[2] for kernel in operators(Trait.INTEGER))
_SUMMED_IN_VECTORS = (TensorProto.FLOAT, TensorProto.DOUBLE)
_INT8_LEVEL = 4
_ROUNDING = """g (x) => (y) {{
  rows = Constant<value = int64[2] {{-1, {K}}}>()        flat = Reshape(x, rows)
  pads = Constant<value = int64[4] {{0, 0, 0, {extra}}}>()  padded = Pad(flat, pads)
  split = Constant<value = int64[3] {{-1, 1, {B}}}>()    blocks = Reshape(padded, split)
  sizes = Abs(blocks)                                    peaks = GlobalMaxPool(sizes)
  most = Constant<value = float {{127}}>()               share = Div(peaks, most)
  least = Constant<value = float {{1e-37}}>()            steps = Max(share, least)
  exact = Div(blocks, steps)  codes = Round(exact)       rounded = Mul(codes, steps)
  joined = Constant<value = int64[2] {{-1, {padded}}}>() long = Reshape(rounded, joined)
  cuts = Constant<value = int64[4] {{0, 0, 0, -{extra}}}>()  short = Pad(long, cuts)
  shape = Shape(x)                                       y = Reshape(short, shape)
}}"""


def has_integer_kernels(program: Program) -> bool:
    return not program.operators.isdisjoint(_KERNELS)


def may_fuse_signed_codes(program: Program) -> bool:
    """Tell whether the optimizer could make a uint8 by int8 kernel that is not there yet."""
    return "DequantizeLinear" in program.operators and not program.operators.isdisjoint(
        ("DynamicQuantizeLinear", "QuantizeLinear", *_KERNELS)
    )


def edited(program: Program, edits: Sequence[Edit]) -> onnx.ModelProto:
    """Give the model, as a copy if there are edits, with the nodes that they yield for its own."""
    if not edits:
        return program.model
    copy = program.copy()
    for part in reversed(copy.nested):
        written = {name for proto in part.graph.node for name in proto.output} if part.outer else ()
        own = [node for node in part.nodes if not part.outer or node.writes[0] in written]
        if added := [proto for edit in edits for node in own for proto in edit(node, part)]:
            part.graph.node.extend(added)
            if part.outer:
                _sort(part.graph)
    return copy.model


def _sort(graph: onnx.GraphProto) -> None:
    """Sort the nodes, since onnxruntime refuses a subgraph that is out of order."""
    order = in_order([Node.of(proto) for proto in graph.node])
    places = {node.writes: place for place, node in enumerate(order)}
    graph.node.sort(key=lambda proto: places[(*filter(None, proto.output),)])


def unsigned_operands(node: Node, program: Program) -> Iterator[onnx.NodeProto]:
    """Turn a uint8 by int8 product into uint8 by uint8, which no processor saturates.

    It adds 128 to the codes and to their zero point at run time, so no weight is copied.
    """
    for operand in _signed_among_unsigned(node, program):
        assert operand.zero_point is not None
        inputs = node.proto.input
        inputs.extend([""] * (operand.zero_point + 1 - len(inputs)))
        for position in (operand.codes, operand.zero_point):
            signed, name = inputs[position], f"{node.writes[0]}/unsigned{position}"
            half = helper.make_tensor("", TensorProto.INT32, [], [128])
            yield helper.make_node("Constant", [], [total := f"{name}/128"], value=half)
            if signed:
                yield helper.make_node("Cast", [signed], [f"{name}/wide"], to=TensorProto.INT32)
                yield helper.make_node("Add", [f"{name}/wide", total], [total := f"{name}/sum"])
            yield helper.make_node("Cast", [total], [name], to=TensorProto.UINT8)
            inputs[position] = name


def _signed_among_unsigned(node: Node, program: Program) -> list[QuantizedInput]:
    if node.op not in _KERNELS:
        return []
    types = {
        operand: _code_type(node.input(operand.zero_point), program)
        or _code_type(node.input(operand.codes), program)
        for operand in node.definition.quantized_inputs
    }
    if TensorProto.UINT8 not in types.values() and not node.definition.has(Trait.QUANTIZES_INPUT):
        return []
    return [operand for operand, dtype in types.items() if dtype == TensorProto.INT8]


def _code_type(name: str, program: Program) -> int | None:
    """Give the element type, traced back to a constant, an input or a quantizer."""
    while (node := program.producers.get(name)) is not None:
        if node.op == "Cast":
            return int(node.attribute("to"))
        if node.op == "DynamicQuantizeLinear":
            return TensorProto.UINT8
        if node.op == "QuantizeLinear" and not node.input(2):
            return int(node.attribute("output_dtype") or TensorProto.UINT8)
        typed_by = {"QuantizeLinear": 2, "CastLike": 1, "Where": 1, "QLinearConcat": 1}
        if node.bodies or (node.proto.domain and not node.op.startswith(("Q", "Nhwc"))):
            return None
        name = node.input(typed_by.get(node.op, 0))
    if name in program.constants:
        return program.constants[name].data_type
    if name in program.defaults:
        return program.defaults[name].data_type
    if name in program.inputs:
        return program.inputs[name].tensor_type.elem_type
    return _code_type(name, program.outer) if program.outer else None


def rounded_blocks(node: Node, program: Program) -> Iterator[onnx.NodeProto]:
    """Round the activation of an int8 MatMulNBits, for a processor that has no such kernel."""
    if node.op != "MatMulNBits" or node.attribute("accuracy_level") != _INT8_LEVEL:
        return
    if (scales := program.constants.get(node.input(2))) and scales.data_type != TensorProto.FLOAT:
        return
    depth, block = node.attribute("K"), node.attribute("block_size")
    text = _ROUNDING.format(K=depth, B=block, extra=-depth % block, padded=depth + -depth % block)
    names: dict[str, str] = defaultdict(lambda: f"{node.writes[0]}/rounded{len(names)}")
    names["x"] = node.inputs[0]
    for proto in onnx.parser.parse_graph(text).node:
        proto.input[:] = [names[name] for name in proto.input]
        proto.output[:] = [names[name] for name in proto.output]
        yield proto
    node.proto.input[0] = names["y"]


def sums_mapped_weight(node: Node, program: Program) -> bool:
    """Tell whether the node sums a weight that onnxruntime reads in place, from its file."""
    if node.op not in (*REDUCTIONS, "Einsum") and "Normalization" not in node.op:
        return False
    name = node.input(0)
    while (source := program.producers.get(name)) and source.op in (*RESHAPING, "Identity"):
        name = source.input(0)
    weight = program.constants.get(name)
    return bool(weight and weight.external_data and weight.data_type in _SUMMED_IN_VECTORS)


def aligned_sums(node: Node, program: Program) -> Iterator[onnx.NodeProto]:
    """Copy a weight before it is summed, since the order of the terms follows their address."""
    if sums_mapped_weight(node, program):
        node.proto.input[0] = copy = f"{node.writes[0]}/aligned"
        yield helper.make_node("Sum", [node.input(0)], [copy])


def fourier_in_double(node: Node, _: Program) -> Iterator[onnx.NodeProto]:
    """Run a DFT or an STFT in double, since in float32 they lose several digits."""
    if node.op not in FOURIER:
        return
    proto, result = node.proto, node.writes[0]
    for position in (0, 2) if node.op == "STFT" and node.input(2) else (0,):
        proto.input[position] = wide = f"{result}/wide{position}"
        yield helper.make_node("Cast", [node.input(position)], [wide], to=TensorProto.DOUBLE)
    proto.output[0] = f"{result}/wide"
    yield helper.make_node("CastLike", [proto.output[0], node.input(0)], [result])
