"""What only whole runs show: errors that add up, and the outputs as they will be deployed.

One flipped code can grow to several percent, so no fixed bound will do. An output may be as far
from its exact values as other right ways of running the original are.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
import onnx

from qpasses.execution import tensors
from qpasses.execution.executor import Values, try_whole
from qpasses.execution.program import Node, Program
from qpasses.graph.constants import Array
from qpasses.runtime.client import Runtime
from qpasses.runtime.messages import RunFailure, Sample
from qpasses.validation import tolerances
from qpasses.validation.background import in_background
from qpasses.validation.difference import distance, energy
from qpasses.validation.sensitivity import trials_of

Errors: TypeAlias = dict[str, float]
"""Relative L2, by output."""

_REDRAWS = 2


class Drift(NamedTuple):
    output: str
    error: float
    bound: float
    is_within: bool

    def __str__(self) -> str:
        off = f"output {self.output!r} is {self.error:.2%} off"
        return f"{off}, where rounding explains {self.bound:.2%}"


@dataclass
class Noise:
    """How far the original's outputs move when it is run in other right ways."""

    original: Program
    samples: Sequence[Sample]
    exact: Values
    """Its outputs on those samples."""
    runtime: Runtime

    def __post_init__(self) -> None:
        self._redrawn: list[Errors] = []
        self._deployed = in_background(
            lambda: try_whole(self.original, self.samples, self.runtime, optimize=True)
        )

    @property
    def deployed(self) -> Values | RunFailure:
        """The original's outputs with onnxruntime's default options."""
        return self._deployed.result()

    def wait(self) -> None:
        self._deployed.result()

    def known(self, name: str) -> float:
        """Give the largest noise of an output that has been measured so far."""
        return max(errors.get(name, 0.0) for errors in (self._optimized, *self._redrawn))

    @cached_property
    def _optimized(self) -> Errors:
        return self.errors(self.deployed)

    def drifts(self, outputs: Values, floor: float | None = None) -> list[Drift]:
        """Hold outputs to the noise. More of that is measured only if what is known falls short."""
        errors, floor = self.errors(outputs), floor or least_bound(self.original)
        while True:
            found = [self._drift(name, error, outputs, floor) for name, error in errors.items()]
            if all(drift.is_within for drift in found) or len(self._redrawn) == _REDRAWS:
                return found
            moved = redrawn(self.original, self.samples, seed=len(self._redrawn))
            self._redrawn.append(self.errors(try_whole(*moved, self.runtime, optimize=True)))

    def errors(self, outputs: Values | RunFailure, exact: Values | None = None) -> Errors:
        """Measure each output but classes, and lengths that the data decides, which jump."""
        found: Errors = {}
        outputs = self.exact if isinstance(outputs, RunFailure) else outputs
        for name, wanted in (exact or self.exact).items():
            if tensors.is_float(wanted[0]) or tensors.is_code(wanted[0]):
                pairs = [
                    (a, b) for a, b in zip(wanted, outputs[name], strict=True) if a.shape == b.shape
                ]
                error = distance([a for a, _ in pairs], [b for _, b in pairs])
                found[name] = math.inf if math.isnan(error) else error
        return found

    def _drift(self, name: str, error: float, outputs: Values, floor: float) -> Drift:
        noise = self.known(name)
        bound = min(floor + tolerances.WHOLE_MARGIN * noise, tolerances.WHOLE_MOST)
        if error <= bound or error > tolerances.WHOLE_MARGIN * noise:
            return Drift(name, error, bound, error <= bound)
        ours, theirs = (sum(map(energy, side[name])) for side in (outputs, self.exact))
        keeps_size = max(ours, theirs) <= tolerances.WHOLE_SIZE_RATIO**2 * min(ours, theirs)
        return Drift(name, error, bound, keeps_size)


def least_bound(original: Program) -> float:
    """Give what rounding may add up to at an output, in the model's coarsest float type."""
    ulps = (tensors.epsilon(tensors.numpy_type(half)) for half in original.halves)
    return max(tolerances.WHOLE, tolerances.HALF_PEAK_OVER_TYPICAL * max(ulps, default=0))


def redrawn(
    original: Program, samples: Sequence[Sample], seed: int
) -> tuple[Program, list[Sample]]:
    """Move the scales and float inputs a little, so that the model rounds anew."""
    copy, rng = original.copy(), np.random.default_rng(seed)
    for program in copy.nested:
        for name, scale in scales_of(program.nodes, program).items():
            moved = scale * (
                1 + tolerances.REDRAWN_SCALE * rng.choice([-1, -0.6, 0.6, 1], scale.shape)
            )
            tensor = program.constants[name]
            tensor.CopyFrom(
                onnx.numpy_helper.from_array(np.asarray(moved, scale.dtype), tensor.name)
            )
    return copy, [
        {name: trials_of(value, tolerances.REDRAWN_INPUT)[2 + seed] for name, value in one.items()}
        for one in samples
    ]


def scales_of(nodes: Iterable[Node], program: Program) -> dict[str, Array]:
    """Give the constant quantization scales that the nodes read."""
    names: list[str] = []
    for node in nodes:
        names += map(node.input, node.definition.scale_positions)
        # After DynamicQuantizeLinear, a Mul joins the scale of a weight to the one just measured.
        sources = (program.producers.get(name) for name in node.inputs if node.op == "Mul")
        if any(source and source.op == "DynamicQuantizeLinear" for source in sources):
            names += node.inputs
    stored = {name: program.array(name) for name in names}
    return {
        name: scale
        for name, scale in stored.items()
        if scale is not None and scale.dtype.kind == "f"
    }
