"""Share the samples out between calibration, probing and the final judgement."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from math import ceil
from typing import Any

import numpy as np

from qpasses.base.arrays import is_float, real
from qpasses.base.errors import UsageError
from qpasses.ops import Role
from qpasses.runtime.messages import Sample
from qpasses.runtime.program import Program
from qpasses.samples.completion import has_cache
from qpasses.samples.given import GivenSamples
from qpasses.samples.roles import usage_of

_FEWEST, _FEWEST_WITH_SMALL_OUTPUTS, _ADVISED = 4, 8, 32
_SMALL_OUTPUT = 256
"""Numbers in a sample. So few say little about the error, and so more samples are run."""
FEWEST_HELD, MOST_JUDGED, _PADDED_EVERY = 2, 64, 4
_PROBED_NUMBERS, _MOST_PROBED, _PROBED_TOKENS = 2000, 6, 48
_WILD = 1000
"""An input this much larger than all but a few others would leave those a fraction of a code."""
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


@dataclass(frozen=True)
class WithPadding(Sequence[Sample]):
    """The samples, each fourth followed by itself cut short and padded, as in a batch of texts.

    Padding and short texts drive activations where full texts do not, and the ranges must hold.
    """

    samples: Sequence[Sample]
    program: Program

    @classmethod
    def where_needed(cls, samples: Sequence[Sample], program: Program) -> Sequence[Sample]:
        return cls(samples, program) if _text_inputs(samples[0], program) else samples

    def __len__(self) -> int:
        return len(self.samples) + len(self.samples) // _PADDED_EVERY

    def __getitem__(self, index: Any) -> Any:
        turn, place = divmod(range(len(self))[index], _PADDED_EVERY + 1)
        sample = dict(self.samples[turn * _PADDED_EVERY + min(place, _PADDED_EVERY - 1)])
        for name in _text_inputs(sample, self.program) if place == _PADDED_EVERY else ():
            full = sample[name]
            kept = max(full.shape[1] >> (1 + turn % 4), 1)
            sample[name] = np.zeros_like(full)
            sample[name][:, :kept] = full[:, [*range(kept - 1), -1]]
        return sample


def _text_inputs(sample: Sample, program: Program) -> list[str]:
    """Name the mask and the ids of an encoder's text, unless that is padded already."""
    if has_cache(program):
        return []
    whole = {k: v for k, v in sample.items() if np.ndim(v) == 2 and v.size and v.dtype.kind in "ib"}
    masks = [whole[k] for k in whole if usage_of(k, program, is_float=False).role == Role.MASK]
    if len(masks) != 1 or not masks[0].all():
        return []
    alike = [name for name, value in whole.items() if value.shape == masks[0].shape]
    return alike if len(alike) > 1 else []


def fewest(numbers: int | None) -> int:
    """Give how many samples are needed, where an output has this many numbers."""
    return (
        _FEWEST_WITH_SMALL_OUTPUTS if numbers is not None and numbers < _SMALL_OUTPUT else _FEWEST
    )


def require_samples(count: int, numbers: int | None = None) -> None:
    """Raise UsageError if there are too few samples."""
    if count < (least := fewest(numbers)):
        raise UsageError(
            f"quantize needs real inputs, to calibrate on some and judge on the others, and has "
            f"{count or 'none'}; pass at least {least} with --inputs, and better "
            f"{_ADVISED}"
        )


def check_sane(samples: GivenSamples, program: Program) -> None:
    """Raise UsageError for a sample with a NaN, or with values far beyond those of the others."""
    handles_nan = not program.operators.isdisjoint(("IsInf", "IsNaN"))
    peaks: dict[str, list[tuple[float, int]]] = defaultdict(list)
    for at, sample in enumerate(samples):
        for name in (name for name, value in sample.items() if is_float(value) and value.size):
            if is_mask(name):  # It may hide by a huge number.
                continue
            sizes = np.abs(real(sample[name]))
            if not (handles_nan or np.isfinite(sizes.max())):
                raise UsageError(
                    f"{samples.label(at)}: input {name!r} has a NaN or an infinity; "
                    "mend that sample, or leave it out"
                )
            peaks[name].append((float(sizes.max(initial=0, where=np.isfinite(sizes))), at))
    for name, own in peaks.items():
        own.sort(reverse=True)
        for (peak, at), (usual, _) in islice(pairwise(own), max(len(own) // 10, 1)):
            if usual and peak > _WILD * usual:
                raise UsageError(
                    f"{samples.label(at)}: input {name!r} reaches {peak:.3g}, and in most samples "
                    f"no more than {usual:.3g}; mend that sample, or leave it out"
                )


def is_mask(name: str) -> bool:
    return "mask" in name.lower() or "bias" in name.lower()


def split(samples: Sequence[Sample], numbers: int) -> tuple[Subset, Subset]:
    """Give the samples to calibrate on, and those to hold out.

    The last ones are held out: neighbours tend to be alike, as frames of one recording are, and
    judging on the neighbours of calibration samples would flatter the result.
    """
    count = len(samples)
    require_samples(count, numbers)
    held = min(max(count // (2 if numbers < _SMALL_OUTPUT else 4), FEWEST_HELD), MOST_JUDGED)
    return Subset(samples, range(count - held)), Subset(samples, range(count - held, count))


def for_probing(
    samples: Sequence[Sample], numbers: int, work: float, program: Program
) -> list[Sample]:
    """Pick the few samples that are run once for each site. A text is cut short.

    Small outputs need more of them. So does any model, as far as `work` allows: the estimated
    nanoseconds that one sample takes.
    """
    wanted = max(ceil(_PROBED_NUMBERS / max(numbers, 1)), int(_PROBING_TIME / (work + 1)))
    return [_shortened(sample, program) for sample in spread(samples, min(wanted, _MOST_PROBED))]


def spread(samples: Sequence[Sample], most: int) -> Subset:
    count = min(most, len(samples))
    return Subset(samples, [(2 * k + 1) * len(samples) // (2 * count) for k in range(count)])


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
