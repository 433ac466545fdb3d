"""Share the samples out between calibration, probing and the final judgement."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any

import numpy as np

from qpasses.errors import UsageError
from qpasses.execution.program import Program
from qpasses.runtime.messages import Sample

_FEWEST, _FEWEST_WITH_SMALL_OUTPUTS, _ADVISED = 4, 8, 32
_SMALL_OUTPUT = 256
"""Numbers in a sample. So few say little about the error, and so more samples are run."""
_MOST_HELD_OUT = 64
_PROBED_NUMBERS, _MOST_PROBED, _PROBED_TOKENS = 2000, 6, 48
_PROBING_TIME = 1.5e9


@dataclass(frozen=True)
class Subset(Sequence[Sample]):
    """Some of a sequence, which is still read only when asked."""

    samples: Sequence[Sample]
    positions: Sequence[int]

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, index: Any) -> Any:
        return self.samples[self.positions[index]]


def require_samples(count: int, numbers: int = _SMALL_OUTPUT) -> None:
    """Raise UsageError if there are too few samples, where an output has this many numbers."""
    least = _FEWEST_WITH_SMALL_OUTPUTS if numbers < _SMALL_OUTPUT else _FEWEST
    if count < least:
        raise UsageError(
            f"quantize needs real inputs, to calibrate on some and judge on the others, and has "
            f"{count or 'none'}; pass at least {least} with --inputs, one to a file, and better "
            f"{_ADVISED}"
        )


def split(samples: Sequence[Sample], numbers: int) -> tuple[Subset, Subset]:
    """Give the samples to calibrate on, and those to hold out.

    The last ones are held out: neighbours tend to be alike, as frames of one recording are, and
    judging on the neighbours of calibration samples would flatter the result.
    """
    count = len(samples)
    require_samples(count, numbers)
    held = min(max(count // (2 if numbers < _SMALL_OUTPUT else 4), 2), _MOST_HELD_OUT)
    return Subset(samples, range(count - held)), Subset(samples, range(count - held, count))


def for_probing(
    samples: Sequence[Sample], numbers: int, work: float, program: Program
) -> list[Sample]:
    """Pick the few samples that are run once for each site. A text is cut short.

    Small outputs need more of them. So does any model, as far as `work` allows: the estimated
    nanoseconds that one sample takes.
    """
    wanted = max(ceil(_PROBED_NUMBERS / max(numbers, 1)), int(_PROBING_TIME / (work + 1)))
    count = min(wanted, _MOST_PROBED, len(samples))
    picked = [samples[(2 * k + 1) * len(samples) // (2 * count)] for k in range(count)]
    return [_shortened(sample, program) for sample in picked]


def _shortened(sample: Sample, program: Program) -> Sample:
    """Cut the ids, mask and positions of a text, if nothing else has a say in their length."""
    filled = {name: value for name, value in sample.items() if np.size(value)}
    shapes = {np.shape(value) for value in filled.values()}
    declared = (program.inputs[name].tensor_type.shape.dim for name in filled)
    is_free = all(len(dims) == 2 and not dims[1].dim_value for dims in declared)
    if len(shapes) != 1 or not is_free or any(v.dtype.kind == "f" for v in filled.values()):
        return sample
    ((_, length),) = shapes
    kept = [*range(min(length, _PROBED_TOKENS) - 1), length - 1]  # The last token often closes it.
    return {**sample, **{name: value[:, kept] for name, value in filled.items()}}
