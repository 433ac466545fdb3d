"""How far a runtime's outputs are off, and how far another rounding alone would move them."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import onnx

from qpasses.execution import copies, tensors
from qpasses.execution.executor import fed_to
from qpasses.graph.constants import Array
from qpasses.metrics import Distances
from qpasses.model.stored import StoredModel
from qpasses.runtime.messages import Sample

_NUDGE = 2.0**-7
"""Moving scales and inputs by up to this share makes the quantizers round anew."""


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


def with_other_rounding(model: StoredModel, sample: Sample) -> tuple[StoredModel, Sample]:
    """Move each scale and float input a little, to see what another rounding does."""
    program = copies.program_of(model)
    rng = np.random.default_rng(0)

    def nudged(array: Array) -> Array:
        return np.asarray(array * (1 + _NUDGE * rng.uniform(-1, 1, array.shape)), array.dtype)

    scales = (node.input(at) for node in program.nodes for at in node.definition.scale_positions)
    for name in dict.fromkeys(scales):
        if (scale := program.array(name)) is not None:
            tensor = program.constants[name]
            tensor.CopyFrom(onnx.numpy_helper.from_array(nudged(scale), tensor.name))
    moved = {
        name: nudged(value) if tensors.is_float(value) else value
        for name, value in fed_to(program, sample).items()
    }
    return replace(model, proto=program.model), moved
