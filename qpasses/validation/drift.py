"""How far rounding alone can carry a whole model's outputs.

One flipped code can grow to several percent, so no fixed bound will do. Outputs may be as far from
the exact values as other right ways of running the original are.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import onnx

from qpasses.execution import tensors
from qpasses.execution.executor import Values
from qpasses.execution.program import Program
from qpasses.runtime.messages import RunFailure
from qpasses.validation import bounds
from qpasses.validation.pieces.noise import jiggled, scales_of

Errors: TypeAlias = dict[str, float]
"""Relative L2, by output."""

_MARGIN = 3.0
_FLOOR = 1e-3
_REDRAWS = 2
_REDRAWN = 2.0**-7
"""Moving each scale by this share makes every quantizer round anew, and changes little else."""


class Drift(NamedTuple):
    output: str
    error: float
    bound: float


@dataclass(frozen=True)
class Yardstick:
    original: Program
    exact: Values
    """Its outputs."""
    run: Callable[[Program], Values | RunFailure]
    """Runs a variant of it on the same samples."""

    def measure(self, outputs: Values, noises: Sequence[Errors]) -> list[Drift]:
        """`noises` are the errors of right runs. More are made only if these fall short."""
        errors = self.errors(outputs)
        drifts = _held(errors, noises)
        for seed in range(_REDRAWS):
            if excess(drifts):
                noises = [*noises, self.errors(self.run(_redrawn(self.original, seed)))]
                drifts = _held(errors, noises)
        return drifts

    def errors(self, outputs: Values | RunFailure) -> Errors:
        """Classes jump, as do lengths that the data decides, so those are left out."""
        found: Errors = {}
        outputs = self.exact if isinstance(outputs, RunFailure) else outputs
        for name, exact in self.exact.items():
            if tensors.is_float(exact[0]) or tensors.is_code(exact[0]):
                pairs = [
                    (a, b) for a, b in zip(exact, outputs[name], strict=True) if a.shape == b.shape
                ]
                error = bounds.distance([a for a, _ in pairs], [b for _, b in pairs])
                found[name] = error if not math.isnan(error) else math.inf
        return found


def excess(drifts: Sequence[Drift]) -> Drift | None:
    """The first that is beyond its bound."""
    return next((one for one in drifts if one.error > one.bound), None)


def _held(errors: Errors, noises: Sequence[Errors]) -> list[Drift]:
    return [
        Drift(name, error, _MARGIN * max(one[name] for one in noises) + _FLOOR)
        for name, error in errors.items()
    ]


def _redrawn(original: Program, seed: int) -> Program:
    copy, rng = original.copy(), np.random.default_rng(seed)
    for program in copy.nested:
        for name, scale in scales_of(program.nodes, program).items():
            tensor = program.constants[name]
            moved = jiggled(scale, rng, _REDRAWN)
            tensor.CopyFrom(onnx.numpy_helper.from_array(moved, tensor.name))
    return copy
