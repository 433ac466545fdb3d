"""Plant one bug, of a kind that optimizers really have, in a model."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
import onnx

from qpasses.base.arrays import Array
from qpasses.model.stored import StoredModel
from qpasses.runtime.program import Node, Program
from qpasses.validation.whole import scales_of

Edit: TypeAlias = Callable[[np.random.Generator], None]
Sites: TypeAlias = Iterator[tuple[Node, Edit]]
"""Each place where a bug fits, with the edit that plants it there."""


@dataclass(frozen=True)
class Mutant:
    kind: str
    node: str
    model: StoredModel


def mutants(stored: StoredModel, kind: str, seed: int = 0) -> Iterator[Mutant]:
    """A mutant for each place where this kind of bug fits, in a seeded random order."""
    rng = np.random.default_rng([seed, list(KINDS).index(kind)])
    count = sum(1 for _ in KINDS[kind](Program.of(stored.proto, stored.folder)))
    for chosen in rng.permutation(count):
        copy = replace(stored, proto=deepcopy(stored.proto))
        node, edit = list(KINDS[kind](Program.of(copy.proto, copy.folder)))[chosen]
        edit(rng)
        yield Mutant(kind, str(node), copy)


def renamed(stored: StoredModel, seed: int = 0) -> StoredModel:
    """The model with the names of its inner values shuffled, so that they only mislead."""
    proto = deepcopy(stored.proto)
    graph = proto.graph
    inner = {name for node in graph.node for name in node.output if name}
    names = sorted(inner - {one.name for one in graph.output})
    new = dict(zip(names, map(str, np.random.default_rng(seed).permutation(names)), strict=True))
    for node in graph.node:
        node.input[:] = [new.get(name, name) for name in node.input]
        node.output[:] = [new.get(name, name) for name in node.output]
    del graph.value_info[:]
    return replace(stored, proto=proto)


def _column_swapped(program: Program) -> Sites:
    for node in program.nodes:
        weight = _stored(node.input(node.definition.find(node.definition.weight)), program)
        if weight and len(dims := program.constants[weight].dims) > 1:
            axis = 0 if "Conv" in node.op or node.op == "MatMulNBits" else -1
            if dims[axis] > 1:
                yield node, _changing(program, weight, _swapping(axis))


def _table_zeroed(program: Program) -> Sites:
    def zero_a_twentieth(table: Array, rng: np.random.Generator) -> Array:
        rows = max(1, len(table) // 20)
        start = rng.integers(len(table) // rows) * rows
        table[start : start + rows] = 0
        return table

    for node in program.nodes:
        for position in node.definition.table_positions.values():
            table = _stored(node.input(position), program)
            if table and len(program.constants[table].dims) > 1:
                yield node, _changing(program, table, zero_a_twentieth)


def _scale_off(program: Program) -> Sites:
    for node in program.nodes:
        for name in scales_of([node], program):
            yield node, _changing(program, name, lambda scale, _: scale * 1.01)


def _zero_point_off(program: Program) -> Sites:
    for node in program.nodes:
        described = node.definition
        positions = [one.zero_point for one in described.quantized_inputs]
        for name in map(node.input, [*positions, *described.result_parameters[1:]]):
            if name in program.constants:
                yield node, _changing(program, name, lambda zero, _: zero ^ 1, only_for=node)


def _mask_ignored(program: Program) -> Sites:
    def ignore(mask: str) -> None:
        for node in program.readers[mask]:
            node.proto.input[:] = ["all ones" if one == mask else one for one in node.inputs]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(program.inputs[mask].tensor_type.elem_type)
        one = onnx.numpy_helper.from_array(np.ones(1, dtype))
        program.graph.node.insert(0, onnx.helper.make_node("Shape", [mask], ["mask shape"]))
        ones = onnx.helper.make_node("ConstantOfShape", ["mask shape"], ["all ones"], value=one)
        program.graph.node.insert(1, ones)

    for name in program.inputs:
        if "mask" in name and name in program.readers:
            yield program.readers[name][0], _ignoring_rng(ignore, name)


def _axis_wrong(program: Program) -> Sites:
    def move(node: Node) -> None:
        for stated in node.proto.attribute:
            if stated.name == "axis":
                stated.i += -1 if stated.i else 1
            elif stated.name == "axes":
                stated.ints[0] += -1 if stated.ints[0] else 1

    for node in program.nodes:
        per_axis = node.op == "DequantizeLinear" and np.size(program.array(node.input(1))) > 1  # type: ignore[arg-type]
        has_axis = any(one.name in ("axis", "axes") for one in node.proto.attribute)
        if has_axis and (per_axis or node.op in ("CumSum", "ReduceMean", "Softmax")):
            yield node, _ignoring_rng(move, node)


def _dropped(*operators: str) -> Callable[[Program], Sites]:
    return lambda program: (
        (node, _ignoring_rng(_bypass, node, node.inputs[0]))
        for node in program.nodes
        if node.op in operators
    )


def _bias_dropped(program: Program) -> Sites:
    for node in program.nodes:
        if node.input(position := node.definition.find(node.definition.bias)):
            yield node, _ignoring_rng(node.proto.input.__setitem__, position, "")
        elif node.op == "Add":
            data = [name for name in node.inputs if name not in program.static]
            bias = [_stored(name, program) for name in node.inputs if name in program.static]
            if len(data) == 1 and bias[0] and np.prod(program.constants[bias[0]].dims) > 1:
                yield node, _ignoring_rng(_bypass, node, data[0])


KINDS: dict[str, Callable[[Program], Sites]] = {
    "weight column swapped": _column_swapped,
    "part of a table zeroed": _table_zeroed,
    "scale off by 1%": _scale_off,
    "zero point off by one": _zero_point_off,
    "mask ignored": _mask_ignored,
    "wrong axis": _axis_wrong,
    "Relu dropped": _dropped("Relu", "LeakyRelu"),
    "bias dropped": _bias_dropped,
    "Transpose dropped": _dropped("Transpose"),
}


def _stored(name: str, program: Program) -> str:
    """The constant that a weight is dequantized or reshaped from; blank if it is no weight."""
    while name in program.static and name in program.producers:
        name = program.producers[name].input(0)
    return name if name in program.constants else ""


def _swapping(axis: int) -> Callable[[Array, np.random.Generator], Array]:
    def swap(weight: Array, rng: np.random.Generator) -> Array:
        columns = np.moveaxis(weight, axis, 0)
        pair = rng.choice(len(columns), 2, replace=False)
        columns[pair] = columns[pair[::-1]]
        return weight

    return swap


def _changing(
    program: Program,
    name: str,
    change: Callable[[Array, np.random.Generator], Array],
    only_for: Node | None = None,
) -> Edit:
    """Change a constant for all its readers, or give one of them a changed copy."""

    def edit(rng: np.random.Generator) -> None:
        array = np.array(program.array(name))
        changed = np.asarray(change(array, rng), array.dtype)
        if only_for is None:
            tensor = program.constants[name]
            tensor.CopyFrom(onnx.numpy_helper.from_array(changed, tensor.name))
        else:
            program.graph.initializer.append(onnx.numpy_helper.from_array(changed, f"{name} copy"))
            only_for.proto.input[only_for.inputs.index(name)] = f"{name} copy"

    return edit


def _bypass(node: Node, source: str) -> None:
    node.proto.CopyFrom(onnx.helper.make_node("Identity", [source], node.writes, node.proto.name))


def _ignoring_rng(edit: Callable[..., None], *arguments: object) -> Edit:
    return lambda _: edit(*arguments)
