"""The copies of stored models that are run: like them, but with the same result every time."""

from __future__ import annotations

from collections.abc import Iterator
from copy import deepcopy

import onnx
from onnx import helper

from qpasses.graph.operators import RANDOM
from qpasses.model.stored import StoredModel
from qpasses.ops import Trait
from qpasses.runtime.program import Node, Program, bodies_of

_MUST_BE_SEEN = Trait.RANDOM | Trait.INTEGER | Trait.WRITES_CODES


def program_of(stored: StoredModel) -> Program:
    """Give a copy that may be edited."""
    model = deepcopy(stored.proto)
    inner = (Node.of(node) for function in model.functions for node in function.node)
    if any(
        node.definition.has(_MUST_BE_SEEN) or node.op == "Round" or node.bodies for node in inner
    ):
        model = inlined(model)
    return Program.of(model, stored.folder, stored)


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


def with_float_blocks(program: Program, original: Program | None = None) -> Program:
    """Give the program with MatMulNBits in float, as its `accuracy_level` only permits less.

    A level above that of the original, at the node with that weight or else at any, is a change
    and stays.
    """
    if not any(_accuracy_levels(program).values()):
        return program
    levels = sorted(_accuracy_levels(original or program).items(), key=lambda pair: pair[1])
    given, copy = {node.input(1): level for node, level in levels}, program.copy()
    for node, level in _accuracy_levels(copy).items():
        if level <= given.get(node.input(1), max(given.values(), default=0)):
            for stated in node.proto.attribute:
                if stated.name == "accuracy_level":
                    stated.i = 0
    return copy


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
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
