"""Run the result as it will be deployed: with onnxruntime's optimizer on.

The optimizer is lossy, and one flipped code can grow to several percent, so no fixed bound will
do. The result may be as far from the exact values as other right ways of running the model are.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from qpasses.runtime.client import Runtime
from qpasses.runtime.messages import RunFailure, Sample
from qpasses.validation import bounds, tensors
from qpasses.validation.execution import Values, run_whole
from qpasses.validation.pieces.noise import jiggled, scales_of
from qpasses.validation.program import Program

_MARGIN = 3.0
_FLOOR = 1e-3
_REDRAWN = 2.0**-7
"""Moving each scale by this share makes every quantizer round anew, and changes little else."""


@dataclass(frozen=True)
class Deployed:
    """Relative L2 errors of one output, against the original's exact values."""

    output: str
    original: float
    result: float
    bound: float


def run_deployed(
    program: Program, samples: Sequence[Sample], runtime: Runtime
) -> Values | RunFailure:
    try:
        return run_whole(program, samples, runtime, optimize=True)
    except RunFailure as failure:
        return failure


@dataclass(frozen=True)
class Deployment:
    original: Program
    samples: Sequence[Sample]
    exact: Values
    runtime: Runtime

    def measure(self, before: Values | None, after: Values, validated: Values) -> list[Deployed]:
        """`validated` is the result with the optimizer off, which has been found right."""
        errors, own = self._errors(after), self._errors(before or self.exact)
        noises = [own, self._errors(validated)]
        for seed in range(3):
            allowed = {name: _MARGIN * max(one[name] for one in noises) + _FLOOR for name in errors}
            if seed == 2 or all(errors[name] <= allowed[name] for name in errors):
                break
            noises.append(self._errors(self._redrawn(seed)))
        return [Deployed(name, own[name], errors[name], allowed[name]) for name in errors]

    def _errors(self, outputs: Values) -> dict[str, float]:
        """Classes and counts jump, and so does a length that the data decides: those are left."""
        found = {}
        for name, exact in self.exact.items():
            if tensors.is_float(exact[0]) or tensors.is_code(exact[0]):
                pairs = [
                    (a, b) for a, b in zip(exact, outputs[name], strict=True) if a.shape == b.shape
                ]
                error = bounds.distance([a for a, _ in pairs], [b for _, b in pairs])
                found[name] = error if not math.isnan(error) else math.inf
        return found

    def _redrawn(self, seed: int) -> Values:
        model = onnx.ModelProto()
        model.CopyFrom(self.original.model)
        copy, rng = Program.of(model, self.original.folder), np.random.default_rng(seed)
        for program in copy.nested:
            scales = scales_of(program.nodes, program) | _dynamic_scales(program)
            for name, scale in scales.items():
                tensor = program.constants[name]
                tensor.CopyFrom(
                    onnx.numpy_helper.from_array(jiggled(scale, rng, _REDRAWN), tensor.name)
                )
        result = run_deployed(copy, self.samples, self.runtime)
        return self.exact if isinstance(result, RunFailure) else result


def _dynamic_scales(program: Program) -> dict[str, np.ndarray]:
    """The weights' scales where they multiply that of a DynamicQuantizeLinear."""
    found = {}
    for node in program.nodes:
        if node.op == "DynamicQuantizeLinear":
            for reader in program.readers.get(node.proto.output[1], ()):
                if reader.op == "Mul":
                    arrays = {name: program.array(name) for name in reader.inputs}
                    found |= {name: one for name, one in arrays.items() if one is not None}
    return found
