"""The copies that validation runs: like the stored models, but exact and repeatable."""

from __future__ import annotations

from collections.abc import Iterator
from copy import deepcopy
from functools import cache

import numpy as np
import onnx
from onnx import TensorProto, helper

from qpasses.execution.program import Node, Program, bodies_of
from qpasses.graph.operators import RANDOM
from qpasses.model.stored import StoredModel
from qpasses.ops import QuantizedInput, Trait, operators
from qpasses.runtime.client import Runtime

FOURIER = ("DFT", "STFT")
_KERNELS = frozenset(one.name.rpartition(".")[2] for one in operators(Trait.INTEGER))
_MUST_BE_SEEN = Trait.RANDOM | Trait.INTEGER | Trait.WRITES_CODES


def program_of(stored: StoredModel) -> Program:
    """A copy that may be edited."""
    model = deepcopy(stored.proto)
    inner = (Node.of(node) for function in model.functions for node in function.node)
    if any(
        node.definition.has(_MUST_BE_SEEN) or node.op == "Round" or node.bodies for node in inner
    ):
        model = _inlined(model)
    return Program.of(model, stored.folder)


def pin_seeds(program: Program, original: dict[str, int] | None = None) -> dict[str, int]:
    """Seed each random node that has no seed; give the seeds by output name.

    A candidate's node takes the seed of its namesake in the original, else the next one left.
    """
    nodes: dict[str, Node] = {}
    for node in _unseeded(program):
        name = node.writes[0]
        while name in nodes:  # Two branches may use one name.
            name += "'"
        nodes[name] = node
    given = original or {}
    spare = [seed for name, seed in given.items() if name not in nodes]
    spare += range(len(given) + 1, len(given) + len(nodes) + 1)
    seeds = {}
    for name, node in nodes.items():
        seed = seeds[name] = given.get(name) or spare.pop(0)
        stated = seed if node.op.endswith("Dropout") else float(seed)
        node.proto.attribute.append(helper.make_attribute("seed", stated))
    return seeds


def exact_copy(program: Program, runtime: Runtime, original: Program | None = None) -> Program:
    """The program without the shortcuts that onnxruntime takes even with its optimizer off.

    It saturates products of signed and unsigned codes on some CPUs, and MatMulNBits quantizes its
    activation at some accuracy levels. A level above that of the `original` stays, as a change.
    Its Fourier transforms lose several digits in float32, so they run in double.
    """
    shifts = not program.operators.isdisjoint(_KERNELS) and saturates(runtime)
    is_plain = program.operators.isdisjoint(FOURIER) and not any(_accuracy_levels(program).values())
    if not shifts and is_plain:
        return program
    copy = program.copy()
    _clear_accuracy_levels(copy, original or program)
    for part in copy.nested if shifts else ():
        for node in part.nodes:
            for operand in _signed_among_unsigned(node, part):
                _shift(node.proto, operand, part.graph)
    for part in copy.nested:
        for node in (node for node in part.nodes if node.op in FOURIER):
            _in_double(node.proto, part.graph)
    return Program.of(copy.model, copy.folder)


@cache
def saturates(runtime: Runtime) -> bool:
    """Without VNNI, onnxruntime on x86 adds pairs of uint8 by int8 products in 16 bits."""
    probe = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 13]>'
        "probe (uint8[1,2] a, int8[2,1] b) => (int32[1,1] y) { y = MatMulInteger(a, b) }"
    )
    feeds = {"a": np.full((1, 2), 255, np.uint8), "b": np.full((2, 1), 127, np.int8)}
    (result,) = runtime.run(probe.SerializeToString(), [feeds], serial=True)
    return bool(result["y"].item() != 2 * 255 * 127)


def _inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """Bring what local functions hide into view. onnx's inliner forgets default attributes."""
    from onnx.inliner import inline_local_functions

    defaults = {
        (one.domain, one.name, one.overload): one.attribute_proto for one in model.functions
    }
    pending = [*model.graph.node, *(node for one in model.functions for node in one.node)]
    for node in pending:
        pending += (inner for body in bodies_of(node).values() for inner in body.node)
        stated = {one.name for one in node.attribute}
        implied = defaults.get((node.domain, node.op_type, node.overload), ())
        node.attribute.extend(one for one in implied if one.name not in stated)
    return inline_local_functions(model)


def _unseeded(program: Program) -> Iterator[Node]:
    for nested in program.nested:
        for node in nested.nodes:
            # Dropout draws nothing, and at early opsets takes no seed, without a training mode.
            draws = node.op in RANDOM and (node.op != "Dropout" or node.input(2))
            if draws and node.attribute("seed") is None:
                yield node


def _accuracy_levels(program: Program) -> dict[Node, int]:
    nodes = (node for part in program.nested for node in part.nodes if node.op == "MatMulNBits")
    return {node: node.attribute("accuracy_level", 0) for node in nodes}


def _clear_accuracy_levels(program: Program, original: Program) -> None:
    """Clear each level that the original has too, at the node with that weight or else at any."""
    levels = sorted(_accuracy_levels(original).items(), key=lambda one: one[1])
    given = {node.input(1): level for node, level in levels}
    most = max(given.values(), default=0)
    for node, level in _accuracy_levels(program).items():
        if level <= given.get(node.input(1), most):
            for stated in node.proto.attribute:
                if stated.name == "accuracy_level":
                    stated.i = 0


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


def _shift(node: onnx.NodeProto, operand: QuantizedInput, graph: onnx.GraphProto) -> None:
    """Add 128 to the codes and to their zero point, at run time, so that no weight is copied."""
    assert operand.zero_point is not None
    node.input.extend([""] * (operand.zero_point + 1 - len(node.input)))
    for position in (operand.codes, operand.zero_point):
        signed, name = node.input[position], f"{node.output[0]}/unsigned{position}"
        if signed:
            graph.initializer.append(
                helper.make_tensor(f"{name}/128", TensorProto.INT32, [], [128])
            )
            graph.node.extend([
                helper.make_node("Cast", [signed], [f"{name}/wide"], to=TensorProto.INT32),
                helper.make_node("Add", [f"{name}/wide", f"{name}/128"], [f"{name}/moved"]),
                helper.make_node("Cast", [f"{name}/moved"], [name], to=TensorProto.UINT8),
            ])  # fmt: skip
        else:
            graph.initializer.append(helper.make_tensor(name, TensorProto.UINT8, [], [128]))
        node.input[position] = name


def _in_double(transform: onnx.NodeProto, graph: onnx.GraphProto) -> None:
    """Widen the signal and the window of a DFT or STFT, and narrow its result again."""
    signal, result = transform.input[0], transform.output[0]
    has_window = transform.op_type == "STFT" and any(transform.input[2:3])
    for position in (0, 2) if has_window else (0,):
        narrow, wide = transform.input[position], f"{transform.input[position]}/for {result}"
        graph.node.append(helper.make_node("Cast", [narrow], [wide], to=TensorProto.DOUBLE))
        transform.input[position] = wide
    transform.output[0] = f"{result}/wide"
    graph.node.append(helper.make_node("CastLike", [transform.output[0], signal], [result]))
