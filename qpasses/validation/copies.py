"""The copies that validation runs: like the stored models, but exact and repeatable."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from qpasses.errors import UsageError
from qpasses.graph.operators import RANDOM
from qpasses.model.stored import StoredModel
from qpasses.runtime.client import Runtime
from qpasses.validation.program import Node, Program

_Operand = tuple[int, int]
"""The positions of a kernel's codes and of their zero point."""

_KERNELS: dict[str, tuple[_Operand | None, ...]] = {
    "MatMulInteger": ((0, 2), (1, 3)),
    "ConvInteger": ((0, 2), (1, 3)),
    "QLinearMatMul": ((0, 2), (3, 5)),
    "QLinearConv": ((0, 2), (3, 5)),
    "QGemm": ((0, 2), (3, 5)),
    "MatMulIntegerToFloat": ((0, 4), (1, 5)),
    "QAttention": ((0, 6), (1, 7)),
    "DynamicQuantizeMatMul": (None, (1, 3)),
    "DynamicQuantizeLSTM": (None, (1, 9), (2, 11)),
}
"""The operands that each multiplies. None is one that it quantizes to uint8 itself."""


def program_of(stored: StoredModel, outputs: Sequence[str] = ()) -> Program:
    """A copy that may be edited, with local functions inlined and cut down to `outputs`."""
    model = onnx.ModelProto()
    model.CopyFrom(stored.proto)
    if model.functions:
        from onnx.inliner import inline_local_functions

        model = inline_local_functions(model)
    if outputs:
        _cut_down(model.graph, outputs)
    return Program.of(model, stored.folder)


def pin_seeds(program: Program, original: dict[str, int] | None = None) -> dict[str, int]:
    """Seed each random node that has no seed; give the seeds by output name.

    A candidate's node takes the seed of its namesake in the original, else the next one left.
    """
    nodes = list(_unseeded(program))
    given = original or {}
    names = {node.writes[0] for node in nodes}
    spare = [seed for name, seed in given.items() if name not in names]
    spare += range(len(given) + 1, len(given) + len(nodes) + 1)
    seeds = {}
    for node in nodes:
        seed = seeds[node.writes[0]] = given.get(node.writes[0]) or spare.pop(0)
        stated = seed if node.op.endswith("Dropout") else float(seed)
        node.proto.attribute.append(helper.make_attribute("seed", stated))
    return seeds


def unsaturated(program: Program, runtime: Runtime) -> Program:
    """The program with no product of signed and unsigned codes, on a CPU where those saturate."""
    if program.operators.isdisjoint(_KERNELS) or not saturates(runtime):
        return program
    model = onnx.ModelProto()
    model.CopyFrom(program.model)
    for nested in Program.of(model, program.folder).nested:
        for node in nested.nodes:
            for operand in _signed_among_unsigned(node, nested):
                _shift(node.proto, operand, nested.graph)
    return Program.of(model, program.folder).freezing(program.frozen)


@cache
def saturates(runtime: Runtime) -> bool:
    """Without VNNI, onnxruntime on x86 adds pairs of uint8 by int8 products in 16 bits."""
    probe = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 13]> probe (uint8[1,2] a, int8[2,1] b) => (int32[1,1] y)'
        "{ y = MatMulInteger(a, b) }"
    )
    feeds = {"a": np.full((1, 2), 255, np.uint8), "b": np.full((2, 1), 127, np.int8)}
    (result,) = runtime.run(probe.SerializeToString(), [feeds], serial=True)
    return bool(result["y"].item() != 2 * 255 * 127)


def _cut_down(graph: onnx.GraphProto, outputs: Sequence[str]) -> None:
    known = {name for node in graph.node for name in node.output}
    known |= {one.name for one in graph.input} | {one.name for one in graph.initializer}
    if missing := set(outputs) - known:
        raise UsageError(f"the model has no value named {min(missing)!r} to use as an output")
    declared = {one.name: one for one in graph.output}
    chosen = [declared.get(name, onnx.ValueInfoProto(name=name)) for name in dict.fromkeys(outputs)]
    del graph.output[:]
    graph.output.extend(chosen)
    needed = Program(onnx.ModelProto(), Path(), graph)
    kept = [node.proto for node in needed.nodes]
    kept[:0] = (node for node in graph.node if node.output[0] in needed.constants)
    del graph.node[:]
    graph.node.extend(kept)


def _unseeded(program: Program) -> Iterator[Node]:
    for nested in program.nested:
        for node in nested.nodes:
            # Dropout draws nothing, and at early opsets takes no seed, without a training mode.
            draws = node.op in RANDOM and (node.op != "Dropout" or node.input(2))
            if draws and node.attribute("seed") is None:
                yield node


def _signed_among_unsigned(node: Node, program: Program) -> list[_Operand]:
    types = {
        operand: _code_type(node.input(operand[1]), program)
        or _code_type(node.input(operand[0]), program)
        if operand
        else TensorProto.UINT8
        for operand in _KERNELS.get(node.op, ())
    }
    if TensorProto.UINT8 not in types.values():
        return []
    return [operand for operand, dtype in types.items() if operand and dtype == TensorProto.INT8]


def _code_type(name: str, program: Program) -> int | None:
    """The element type, traced back to a constant, an input or a quantizer."""
    while (node := program.producers.get(name)) is not None:
        if node.op == "Cast":
            return int(node.attribute("to"))
        if node.op == "DynamicQuantizeLinear":
            return TensorProto.UINT8
        if node.op == "QuantizeLinear" and not node.input(2):
            return int(node.attribute("output_dtype") or TensorProto.UINT8)
        typed_by = {"QuantizeLinear": 2, "CastLike": 1, "Where": 1, "QLinearConcat": 1}
        if node.bodies or (node.proto.domain and not node.op.startswith("Q")):
            return None
        name = node.input(typed_by.get(node.op, 0))
    if name in program.constants:
        return program.constants[name].data_type
    if name in program.inputs:
        return program.inputs[name].tensor_type.elem_type
    return _code_type(name, program.outer) if program.outer else None


def _shift(node: onnx.NodeProto, operand: _Operand, graph: onnx.GraphProto) -> None:
    """Add 128 to the codes and to their zero point, at run time, so that no weight is copied."""
    node.input.extend([""] * (operand[1] + 1 - len(node.input)))
    for position in operand:
        signed, name = node.input[position], f"{node.output[0]}/unsigned{position}"
        if signed:
            graph.initializer.append(helper.make_tensor(f"{name}/128", TensorProto.INT32, [], [128]))
            graph.node.extend([
                helper.make_node("Cast", [signed], [f"{name}/wide"], to=TensorProto.INT32),
                helper.make_node("Add", [f"{name}/wide", f"{name}/128"], [f"{name}/moved"]),
                helper.make_node("Cast", [f"{name}/moved"], [name], to=TensorProto.UINT8),
            ])  # fmt: skip
        else:
            graph.initializer.append(helper.make_tensor(name, TensorProto.UINT8, [], [128]))
        node.input[position] = name
