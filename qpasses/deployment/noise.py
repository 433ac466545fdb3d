"""How far a runtime's outputs are off, and the changes that make them comparable."""

from __future__ import annotations

import math
from collections.abc import Collection
from copy import deepcopy
from dataclasses import replace
from itertools import starmap

import numpy as np
import onnx

from qpasses.execution import copies, tensors
from qpasses.metrics import Distances
from qpasses.model.stored import StoredModel
from qpasses.runtime.messages import Sample
from qpasses.validation.tolerances import FUNCTION_SCALE

_DISTRIBUTIONS = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
_PLACE = 0.625
"""Where a fixed draw lies: in deviations from the mean, or as a share of the range."""
_NO_DEVIATION = 1e-20
"""Not 0, which some runtimes refuse."""


def relative_error(expected: Sample, actual: Sample) -> float:
    """Give the relative L2 error of the worst output."""
    distances = Distances()
    distances.add(_as_floats(expected), _as_floats(actual))
    if any(output.shape_mismatches for output in distances):
        return math.inf
    return math.sqrt(max(output.noise for output in distances))


def _as_floats(values: Sample) -> Sample:
    """Make codes comparable by size. OpenCV gives a scalar one axis."""
    return {
        name: np.atleast_1d(value.astype(np.float32) if tensors.is_code(value) else value)
        if isinstance(value, np.ndarray)
        else value
        for name, value in values.items()
    }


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


def sigmoid_outputs(model: StoredModel) -> list[str]:
    program = copies.program_of(model)
    sources = {name: program.producers.get(name) for name in program.outputs}
    return [name for name, source in sources.items() if source and source.op == "Sigmoid"]


def with_lifted(model: StoredModel, outputs: Collection[str]) -> StoredModel:
    """Add a little to these outputs, so that their error is measured against no less than that.

    Each runtime approximates a Sigmoid to an absolute error, which is all that there is to a map
    of probabilities in which nothing was found.
    """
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
