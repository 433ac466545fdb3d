"""Choose the samples on which a runtime must be right, so that free sizes are tried too."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from qpasses.errors import UnverifiedError
from qpasses.execution import copies, tensors
from qpasses.execution.executor import try_whole
from qpasses.execution.program import Program
from qpasses.model.stored import StoredModel
from qpasses.options import Options
from qpasses.runtime.client import Runtime
from qpasses.runtime.messages import Cause, RunFailure, Sample
from qpasses.samples.given import GivenSamples
from qpasses.validation.baseline import Baseline

_MAX_GIVEN = 2


def sample_sets(model: StoredModel, options: Options, runtime: Runtime) -> Iterator[list[Sample]]:
    """Give lists of samples that onnxruntime runs, each for when the last was refused.

    onnxruntime takes sizes that others refuse, such as an image smaller than a window. So generated
    sizes grow; or, beside the caller's samples, give way to those doubled along a free axis.
    """
    program = copies.program_of(model)
    free, given = free_axes(program), [*GivenSamples(options.inputs, program)[:_MAX_GIVEN]]
    baseline = Baseline(model, replace(options, inputs=given), runtime)

    def fed(samples: Sequence[Sample]) -> list[Sample]:
        """Leave out the inputs that have a default, which these runtimes take for a constant."""
        return [
            {name: value for name, value in sample.items() if name not in program.defaults}
            for sample in samples
        ]

    def usable(samples: Sequence[Sample]) -> list[Sample]:
        return [sample for sample in fed(samples) if _shows_something(program, sample, runtime)]

    generated = (fed(run.samples) for run in baseline.growing())
    if given:
        with contextlib.suppress(UnverifiedError):
            yield from islice(generated, bool(free))
        last = usable([*given, *(_doubled(given[0], free, at) for at in (0, -1) if free)])
    elif first := next(generated, None):
        yield first
        yield from generated
        return
    else:
        last = usable(baseline.run().samples[:_MAX_GIVEN])
    if not last:
        raise UnverifiedError("no input gives numbers to compare, so pass --inputs that do")
    yield last


def _shows_something(program: Program, sample: Sample, runtime: Runtime) -> bool:
    outputs = try_whole(program, [sample], runtime)
    if not isinstance(outputs, RunFailure):
        return not any(tensors.shows_nothing(value) for (value,) in outputs.values())
    if outputs.cause not in (Cause.INPUTS, Cause.ABORT):
        raise outputs
    return False


def free_axes(program: Program) -> dict[str, list[int]]:
    """Give the free axes of each input that has any."""
    shapes = {
        name: declared.tensor_type.shape.dim
        for name, declared in program.inputs.items()
        if name not in program.defaults
    }
    axes = {
        name: [axis for axis, size in enumerate(shape) if size.dim_value <= 0]
        for name, shape in shapes.items()
    }
    return {name: free for name, free in axes.items() if free}


def _doubled(sample: Sample, free: Mapping[str, Sequence[int]], which: int) -> Sample:
    """Repeat each input along its first or last free axis."""
    return {
        name: np.concatenate([value, value], free[name][which]) if name in free else value
        for name, value in sample.items()
    }
