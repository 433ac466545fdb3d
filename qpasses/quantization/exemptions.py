"""Find the nodes that stay float whatever the budget, since the samples cannot vouch for them."""

from __future__ import annotations

from collections.abc import Collection
from math import prod

from onnx import TensorProto

from qpasses.quantization.sampling import is_mask
from qpasses.runtime.program import Node, Program

CONSTANT, LENGTH = "the input is the same in every sample", "the result decides a length"
_LENGTH_INPUTS = {
    "ConstantOfShape": slice(1), "Expand": slice(1, 2), "Range": slice(3), "Tile": slice(1, 2),
}  # fmt: skip
_MOST_DECIDING = 3
"""Weights that decide a length, for each other weight."""
_SIZES = ("Shape", "Size")


def exemptions(program: Program, constant_inputs: Collection[str]) -> dict[str, str]:
    """Give the reason for each such node, by name."""
    reasons = dict.fromkeys(_reading_constants(program, constant_inputs), CONSTANT)
    reasons |= dict.fromkeys(_deciding_lengths(program), LENGTH)
    return {node.proto.name: reason for node, reason in reasons.items()}


def _reading_constants(program: Program, inputs: Collection[str]) -> list[Node]:
    """A range that was fitted to one speaker or one sample rate would clip the next."""
    fixed, found = set(inputs), []
    # Masks and positions reach every attention, whose ranges do not depend on them.
    floats = {name for name in inputs if not is_mask(name) and _is_float(name, program)}
    for node in program.nodes:
        varying = {name for name in node.reads if name not in program.static}
        if node.op in _SIZES or varying.isdisjoint(fixed):
            continue
        if varying & floats or (node.is_layer and not fixed.isdisjoint(node.inputs[:2])):
            found.append(node)
        if varying <= fixed:
            fixed.update(node.writes)
            floats.update(node.writes if varying & floats else ())
    return found


def _deciding_lengths(program: Program) -> list[Node]:
    """One duration that rounds the other way shifts all that follows, and a probe may miss it."""
    counts = (node.inputs[_LENGTH_INPUTS.get(node.op, slice(0))] for node in program.nodes)
    sizes = {node.writes[0] for node in program.nodes if node.op in _SIZES}
    names = {name for some in counts for name in some} - sizes
    deciding = program.ancestry(names, stop=sizes.__contains__)
    # Where most of the model decides, as in a detector that counts boxes, the trials must tell.
    others = set(program.nodes).difference(deciding)
    return (
        deciding if _MOST_DECIDING * _weights(others, program) > _weights(deciding, program) else []
    )


def _weights(nodes: Collection[Node], program: Program) -> int:
    read = (program.constants.get(name) for node in nodes if node.is_layer for name in node.reads)
    return sum(prod(tensor.dims) for tensor in read if tensor is not None)


def _is_float(name: str, program: Program) -> bool:
    kind = TensorProto.DataType.Name(program.inputs[name].tensor_type.elem_type)
    return "FLOAT" in kind or kind == "DOUBLE"
