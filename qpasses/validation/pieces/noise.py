"""How far a value moves when what it is computed from changes in the last few bits.

That tells a tie that rounds the other way, or a sum that cancels, from a fault.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from qpasses.execution import tensors
from qpasses.execution.executor import Values
from qpasses.execution.operators import takes_scales
from qpasses.execution.program import Node, Program
from qpasses.graph.constants import Array
from qpasses.validation.pieces.reference import Reference

_SCALE_TYPES = (onnx.TensorProto.FLOAT, *tensors.HALVES)
_AMPLITUDE = 2.0**-16
_TRIALS = ((0, 1), (0, -1), (1, 1), (1, -1))
"""Each pattern of noise is tried both ways, so that every tie tips in one of the two."""


def region_under_noise(
    reference: Reference, region: Sequence[Node], name: str, scales_only: bool
) -> list[list[Any]]:
    """For each trial, the original's value when the region's scales, and inputs, are noisy."""
    executor, program = reference.executor, reference.program
    members = [*program.ancestry(_static_reads(region, program)), *region]
    scales = {one: [scale] * executor.count for one, scale in scales_of(members, program).items()}
    feeds = reference.get(program.leaves(region)) | scales
    trials = [feeds | one for one in _trials(scales if scales_only else feeds, scales)]
    joined = {one: [value for trial in trials for value in trial[one]] for one in feeds}
    results = replace(executor, count=executor.count * len(trials)).run(region, joined, [name])[
        name
    ]
    return [results[at : at + executor.count] for at in range(0, len(results), executor.count)]


def function_under_noise(
    compute: Callable[[Values], list[Any]], operands: Values
) -> list[list[Any]]:
    return [compute(trial) for trial in _trials(operands, {})]


def scales_of(nodes: Iterable[Node], program: Program) -> dict[str, Array]:
    """The constant quantization scales that the nodes read."""
    names = (name for node in nodes for name in _scale_inputs(node, program))
    floats = [
        name
        for name in dict.fromkeys(names)
        if name in program.constants and program.constants[name].data_type in _SCALE_TYPES
    ]
    return {name: tensors.load(program.constants[name], program.folder) for name in floats}


def jiggled(array: Array, rng: np.random.Generator, amplitude: float) -> Array:
    """Each element moved by a half to the whole of this share of itself, up or down."""
    step = max(abs(amplitude), 2 * tensors.epsilon(array.dtype)) * np.sign(amplitude)
    noise = rng.random(array.shape, np.float32) - np.float32(0.5)
    noise += np.copysign(np.float32(0.5), noise)
    with np.errstate(over="ignore"):
        return np.asarray(array * (1 + np.float32(step) * noise)).astype(array.dtype)


def _scale_inputs(node: Node, program: Program) -> Sequence[str]:
    """After DynamicQuantizeLinear, a Mul joins the scale of a weight to the one just measured."""
    if takes_scales(node):
        return node.inputs[1:]
    sources = (program.producers.get(name) for name in node.inputs if node.op == "Mul")
    return node.inputs if any(one and one.op == "DynamicQuantizeLinear" for one in sources) else ()


def _static_reads(nodes: Iterable[Node], program: Program) -> list[str]:
    return [name for node in nodes for name in node.reads if name in program.static]


def _trials(feeds: Values, scales: Values) -> list[Values]:
    trials = []
    for seed, sign in _TRIALS:
        rng = np.random.default_rng(seed)
        trials.append({
            name: [_noisy(value, rng, sign, name in scales) for value in values]
            for name, values in feeds.items()
        })  # fmt: skip
    return trials


def _noisy(value: Any, rng: np.random.Generator, sign: int, is_scale: bool) -> Any:
    """A tensor of whole numbers, such as a mask, carries no rounding."""
    if not tensors.is_float(value) or tensors.is_code(value):
        return value
    if not is_scale and np.array_equal(value, np.rint(value)):
        return value
    return jiggled(value, rng, sign * _AMPLITUDE)
