"""The changes that make two runtimes' outputs comparable."""

from __future__ import annotations

from copy import deepcopy
from dataclasses import replace
from itertools import starmap

import numpy as np
import onnx

from qpasses.metrics.tolerances import FUNCTION_SCALE
from qpasses.model.stored import StoredModel
from qpasses.runtime import copies

_DISTRIBUTIONS = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
_PLACE = 0.625
"""Where a fixed draw lies: in deviations from the mean, or as a share of the range."""
_NO_DEVIATION = 1e-20
"""Not 0, which some runtimes refuse."""


def comparable(model: StoredModel) -> StoredModel:
    """Give the model in a form whose outputs two runtimes should agree on."""
    return _with_lifted_sigmoids(with_fixed_draws(model))


def with_fixed_draws(model: StoredModel) -> StoredModel:
    """Narrow each normal or uniform distribution to one number, so that runtimes draw the same.

    The nodes stay, so they must still run, and give the right shape.
    """
    program = copies.program_of(model)
    nodes = [node for part in program.nested for node in part.nodes if node.op in _DISTRIBUTIONS]
    for node in nodes:
        if "Normal" in node.op:
            mean, scale = node.attribute("mean", 0.0), node.attribute("scale", 1.0)
            narrow = {"mean": mean + _PLACE * scale, "scale": _NO_DEVIATION}
        else:
            low, high = node.attribute("low", 0.0), node.attribute("high", 1.0)
            drawn = np.float32(low + _PLACE * (high - low))
            narrow = {"low": float(drawn), "high": float(np.nextafter(drawn, np.float32(np.inf)))}
        others = [stated for stated in node.proto.attribute if stated.name not in narrow]
        node.proto.ClearField("attribute")
        node.proto.attribute.extend([*others, *starmap(onnx.helper.make_attribute, narrow.items())])
    return replace(model, proto=program.model) if nodes else model


def _with_lifted_sigmoids(model: StoredModel) -> StoredModel:
    """Add a little to each output of a Sigmoid, so that its error is measured against that.

    Each runtime approximates a Sigmoid to an absolute error, which is all that there is to a map
    of probabilities in which nothing was found.
    """
    sources = {name: node.op_type for node in model.proto.graph.node for name in node.output}
    outputs = [out.name for out in model.proto.graph.output if sources.get(out.name) == "Sigmoid"]
    if not outputs:
        return model
    proto = deepcopy(model.proto)
    for declared in (declared for declared in proto.graph.output if declared.name in outputs):
        lift, lifted = f"{declared.name}/lift", f"{declared.name}/lifted"
        dtype = declared.type.tensor_type.elem_type
        proto.graph.initializer.append(onnx.helper.make_tensor(lift, dtype, [], [FUNCTION_SCALE]))
        proto.graph.node.append(onnx.helper.make_node("Add", [declared.name, lift], [lifted]))
        declared.name = lifted
    return replace(model, proto=proto)
