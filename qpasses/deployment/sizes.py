"""Choose the samples on which a runtime must be right, so that free sizes are tried too."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

import numpy as np

from qpasses.errors import UnverifiedError
from qpasses.execution import copies, tensors
from qpasses.execution.executor import session
from qpasses.execution.program import Program
from qpasses.model.stored import StoredModel
from qpasses.options import Options
from qpasses.runtime.client import Runtime
from qpasses.runtime.messages import Cause, RunFailure, Sample
from qpasses.samples.generator import Generator
from qpasses.samples.given import GivenSamples

_MAX_SAMPLES = 2
"""Of the caller's, and as many others."""
_MAX_SETS = 7


def sample_sets(model: StoredModel, options: Options, runtime: Runtime) -> Iterator[list[Sample]]:
    """Give lists of samples that onnxruntime runs, each for when the last was refused.

    onnxruntime takes sizes that others refuse, such as an image smaller than a window. So generated
    sizes grow; or, beside the caller's samples, give way to those doubled along a free axis.
    """
    program = copies.program_of(model)
    free = free_axes(program)
    given = list(islice(GivenSamples(options.inputs, program), _MAX_SAMPLES))
    failures: list[RunFailure] = []

    def usable(samples: Sequence[Sample]) -> list[Sample]:
        found: list[Sample] = []
        for sample in samples[:_MAX_SAMPLES]:
            # These runtimes take a default for a constant.
            fed = {name: value for name, value in sample.items() if name not in program.defaults}
            try:
                if not any(map(tensors.shows_nothing, loaded.run([fed])[0].values())):
                    found.append(fed)
            except RunFailure as failure:
                if failure.cause not in (Cause.INPUTS, Cause.ABORT):
                    raise
                failures.append(failure)
        return found

    with session(program, runtime) as loaded:
        given = usable(given)
        attempts = Generator(program).attempts()
        if given:
            try:
                others = next(filter(None, map(usable, attempts)), []) if free else []
            except UnverifiedError:
                others = []
            if others:
                yield given + others
            yield given + usable([_doubled(given[0], free, at) for at in (0, -1)] if free else [])
            return
        largest = -1
        larger = (samples for samples in attempts if tensors.total_size(samples[0]) > largest)
        for samples in islice(filter(None, map(usable, larger)), _MAX_SETS):
            largest = max(map(tensors.total_size, samples))
            yield samples
    if largest < 0:
        why = f": {failures[0]}" if failures else ""
        raise UnverifiedError(f"no generated input suits the model, so pass --inputs{why}")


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
