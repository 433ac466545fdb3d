"""Replace random operators by lookups, so that every run of either model gets the same draws.

A seed is not enough. A generator moves on with each run, and by as many draws as the run took, so
two sessions fall out of step as soon as they differ in their order of samples or in one length.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from qpasses.runtime.copies import pin_seeds
from qpasses.runtime.program import Node, Program

_REPLACED = frozenset({
    "Bernoulli", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike",
})  # fmt: skip
_PERIOD = 16381
"""Of the draws. It is prime, so that they fall in step with no axis."""
_LEAST_OPSET, _CAST_LIKE_OPSET = 9, 15


def with_fixed_draws(program: Program, original: Program | None = None) -> Program:
    """Give the program with the draws of `original`. What cannot be replaced is only seeded."""
    if program.operators.isdisjoint(_REPLACED | {"Dropout", "Multinomial"}):
        return program
    copy, opset = program.copy(), program.opsets.get("", 0)
    pin_seeds(copy, pin_seeds(original.copy()) if original else None)
    for nested in copy.nested if opset >= _LEAST_OPSET else ():
        for at in reversed(range(len(protos := nested.graph.node))):
            node = Node.of(protos[at])
            if node.op in _REPLACED and node.attribute("seed") is not None:
                lookup = _lookup(node, opset, min(program.halves, default=TensorProto.FLOAT))
                del protos[at]
                for proto in reversed(lookup):
                    protos.insert(at, proto)
    return Program.of(copy.model, copy.folder, copy.owner)


def _lookup(node: Node, opset: int, likely_type: int) -> list[onnx.NodeProto]:
    """Give nodes that lay a table of draws out in the shape of the node's result."""
    nodes: list[onnx.NodeProto] = []

    def add(op: str, *inputs: str, **attributes: Any) -> str:
        name = f"{node.writes[0]}/qpasses_draw_{len(nodes)}"
        nodes.append(helper.make_node(op, inputs, [name], **attributes))
        return name

    def constant(value: Any, dtype: type = np.int64) -> str:
        return add("Constant", value=numpy_helper.from_array(np.asarray(value, dtype)))

    random = np.random.default_rng(np.float32(node.attribute("seed")).view(np.uint32))
    if "Normal" in node.op:
        table = random.normal(node.attribute("mean", 0), node.attribute("scale", 1), _PERIOD)
    else:
        table = random.uniform(node.attribute("low", 0), node.attribute("high", 1), _PERIOD)
    like, period = node.input(0), constant(_PERIOD)
    shape = add("Shape", like) if like else constant(node.attribute("shape"))
    # NonZero counts, and Div and Mul take the remainder, at opsets without Range and Mod.
    ones = add("ConstantOfShape", shape, value=numpy_helper.from_array(np.ones(1, bool)))
    places = add("NonZero", add("Reshape", ones, constant([-1])))
    places = add("Sub", places, add("Mul", add("Div", places, period), period))
    draws = add("Reshape", add("Gather", constant(table, np.float32), places), shape)
    if node.op == "Bernoulli":
        draws = add("Less", draws, add("Cast", like, to=TensorProto.FLOAT))
    if dtype := node.attribute("dtype", None if like else TensorProto.FLOAT):
        add("Cast", draws, to=dtype)
    elif opset >= _CAST_LIKE_OPSET:
        add("CastLike", draws, like)
    else:
        add("Cast", draws, to=likely_type)
    nodes[-1].output[0] = node.writes[0]
    return nodes
