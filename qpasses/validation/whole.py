"""What only whole runs show: errors that add up, and the outputs as they will be deployed.

One flipped code can grow to several percent, so no fixed bound will do. An output may be as far
from its exact values as other right ways of running the original are.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx

from qpasses.base.arrays import Array, energy, epsilon, is_code, is_float
from qpasses.base.threads import in_background
from qpasses.metrics import tolerances
from qpasses.metrics.outputs import relative_error
from qpasses.runtime import tensors
from qpasses.runtime.client import Runtime
from qpasses.runtime.messages import Mode, RunFailure, Sample
from qpasses.runtime.program import Node, Program
from qpasses.validation.alignment.structure import after_steps
from qpasses.validation.pieces.nudging import trials_of

Outputs: TypeAlias = Sequence[Sample]
"""By name, for each sample."""

_REDRAWS = 2
"""Each takes a run of the original, and is made only if the noise so far does not explain all."""


class Drift(NamedTuple):
    output: str
    error: float
    bound: float
    is_within: bool

    def __str__(self) -> str:
        if math.isinf(self.error):
            return f"output {self.output!r} has another shape, or a new NaN or infinity"
        off = f"output {self.output!r} is {self.error:.2%} off"
        return f"{off}, where rounding explains {self.bound:.2%}"


def attempt(
    runtime: Runtime, program: Program, samples: Sequence[Sample], mode: Mode = Mode.REFERENCE
) -> Outputs | RunFailure:
    """Run the program, and give a failure as the result."""
    try:
        return runtime.run(program, samples, mode)
    except RunFailure as failure:
        return failure


def paired(expected: Outputs, actual: Outputs, name: str) -> tuple[list[Any], list[Any]]:
    """Give one output of both sides, on every sample."""
    return [sample[name] for sample in expected], [sample[name] for sample in actual]


def errors(expected: Outputs, actual: Outputs) -> dict[str, float]:
    """Give the relative error of each output."""
    return {name: relative_error(*paired(expected, actual, name)) for name in expected[0]}


class Noise:
    """How far the original's outputs move when it is run in other right ways."""

    def __init__(
        self, original: Program, samples: Sequence[Sample], exact: Outputs, runtime: Runtime
    ) -> None:
        """Making one starts a run of the original as deployed. `exact` are its own outputs."""
        self.samples, self.exact, self._original, self._runtime = samples, exact, original, runtime
        self._deployed = in_background(lambda: attempt(runtime, original, samples, Mode.DEPLOYED))
        self._redrawn: list[dict[str, float]] = []
        self._fading: set[str] = set()
        """Outputs that rounding alone makes or erases, like a detector's on noise."""

    @property
    def deployed(self) -> Outputs | RunFailure:
        return self._deployed.result()

    def known(self, name: str) -> float:
        """Give the largest noise of an output that has been measured so far."""
        return max(found[name] for found in (self._of_optimizer, *self._redrawn))

    def drifts(self, outputs: Outputs, floor: float | None = None) -> list[Drift]:
        """Hold outputs to the noise. More of that is measured only if what is known falls short."""
        found, floor = errors(self.exact, outputs), floor or least_bound(self._original)
        while True:
            drifts = [self._drift(name, error, outputs, floor) for name, error in found.items()]
            if all(drift.is_within for drift in drifts) or len(self._redrawn) == _REDRAWS:
                return drifts
            moved = _redrawn(self._original, self.samples, seed=len(self._redrawn))
            self._redrawn.append(self._errors(own := attempt(self._runtime, *moved, Mode.DEPLOYED)))
            if not isinstance(own, RunFailure):
                self._fading |= {n for n in found if not _keeps_size(*paired(self.exact, own, n))}

    @cached_property
    def _of_optimizer(self) -> dict[str, float]:
        return self._errors(self.deployed)

    def _errors(self, outputs: Outputs | RunFailure) -> dict[str, float]:
        return errors(self.exact, self.exact if isinstance(outputs, RunFailure) else outputs)

    def _drift(self, name: str, error: float, outputs: Outputs, floor: float) -> Drift:
        wanted, got = paired(self.exact, outputs, name)
        jumps = name in self._after_decisions
        if not is_float(wanted[0]) and not is_code(wanted[0]) and not isinstance(wanted[0], list):
            # Labels near a tie flip, and a few samples may not have shown that yet.
            count = sum(map(np.size, wanted))
            floor = math.sqrt(tolerances.FLIPPED_LABELS / max(count, 1)) if jumps else 0
        noise = self.known(name)
        bound = min(floor + tolerances.WHOLE_MARGIN * noise, max(floor, tolerances.WHOLE_MOST))
        if error <= bound:
            return Drift(name, error, bound, True)
        is_resized = jumps and any(map(_has_other_length, wanted, got))
        is_erratic = is_resized or (
            math.isfinite(error) and error <= tolerances.WHOLE_MARGIN * noise
        )
        has_its_size = name in self._fading or _keeps_size(wanted, got)
        return Drift(name, error, bound, is_erratic and has_its_size)

    @cached_property
    def _after_decisions(self) -> set[str]:
        return after_steps(self._original)


def _has_other_length(wanted: Any, got: Any) -> bool:
    return np.ndim(wanted) == np.ndim(got) and np.shape(wanted) != np.shape(got)


def _keeps_size(wanted: Sequence[Any], got: Sequence[Any]) -> bool:
    if not is_float(wanted[0]):
        return True
    least, most = sorted(sum(map(energy, side)) for side in (wanted, got))
    is_few = sum(map(np.size, [*wanted, *got])) <= tolerances.FEW_DETECTED
    return math.isfinite(most) and (is_few or most <= tolerances.WHOLE_SIZE_RATIO**2 * least)


def least_bound(original: Program) -> float:
    """Give what rounding may add up to at an output, in the model's coarsest float type."""
    ulps = (epsilon(tensors.numpy_type(half)) for half in original.halves)
    return max(tolerances.WHOLE, tolerances.HALF_PEAK_OVER_TYPICAL * max(ulps, default=0))


def _redrawn(
    original: Program, samples: Sequence[Sample], seed: int
) -> tuple[Program, list[Sample]]:
    """Move the scales, gains and float inputs a little, so that the model rounds anew."""
    copy, rng = original.copy(), np.random.default_rng(seed)
    for program in copy.nested:
        for name, scale in scales_of(program.nodes, program).items():
            steps = tolerances.REDRAWN_SCALE * rng.choice([-1, -0.6, 0.6, 1], scale.shape)
            tensor, moved = program.constants[name], np.asarray(scale * (1 + steps), scale.dtype)
            tensor.CopyFrom(onnx.numpy_helper.from_array(moved, tensor.name))
        for tensor in _half_gains(program):
            gains = tensors.load(tensor, program.folder)
            # By a last place or not at all, like the rounding of what they multiply.
            moved = np.nextafter(gains, gains * rng.integers(0, 3, gains.shape).astype(gains.dtype))
            tensor.CopyFrom(onnx.numpy_helper.from_array(moved, tensor.name))
    return copy, [
        {name: trials_of(value, tolerances.REDRAWN_INPUT)[2 + seed] for name, value in one.items()}
        for one in samples
    ]


def _half_gains(program: Program) -> list[onnx.TensorProto]:
    """List the float16 factors by channel. Token ids cannot be moved, but these come soon after."""
    scaling = (node for node in program.nodes if node.op == "Mul" or "Normalization" in node.op)
    names = dict.fromkeys(name for node in scaling for name in node.inputs[:2])
    stored = filter(None, map(program.constants.get, names))
    return [t for t in stored if t.data_type == onnx.TensorProto.FLOAT16 and len(t.dims) == 1]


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
