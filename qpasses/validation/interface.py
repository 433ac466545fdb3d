"""Whether a caller of the original could call the candidate in its place."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence

import numpy as np

from qpasses.runtime import tensors
from qpasses.runtime.messages import Sample
from qpasses.runtime.program import Program
from qpasses.samples.declared import Declared, declared_inputs, spell


def interface_faults(original: Program, candidate: Program) -> Iterator[str]:
    theirs, ours = declared_inputs(original), declared_inputs(candidate)
    yield from _faults("input", theirs, ours)
    yield from _faults("output", _outputs(original), _outputs(candidate))
    for name in ours.keys() & original.defaults.keys():
        if name not in candidate.defaults:
            yield f"input {name!r} has lost its default"
        elif _default(name, original) != _default(name, candidate):
            yield f"input {name!r} has another default"


def misdeclared_outputs(
    original: Program, candidate: Program, outputs: Sequence[Sample]
) -> Iterator[str]:
    """Declared shapes are often stale, so each is held to the shapes that really come out."""
    theirs, ours = _outputs(original), _outputs(candidate)
    for name in theirs:
        values = (sample[name] for sample in outputs)
        for shape in (value.shape for value in values if isinstance(value, np.ndarray)):
            if theirs[name].admits(shape) and not ours[name].admits(shape):
                yield f"output {name!r} is declared {ours[name]}, but has shape {spell(shape)}"


def _default(name: str, program: Program) -> Hashable:
    return tensors.fingerprint(program.defaults[name], program.folder)


def _outputs(program: Program) -> dict[str, Declared]:
    return {one.name: Declared.of(one.name, one.type) for one in program.graph.output}


def _faults(
    side: str, theirs: Mapping[str, Declared], ours: Mapping[str, Declared]
) -> Iterator[str]:
    yield from (f"{side} {name!r} is missing" for name in theirs if name not in ours)
    yield from (f"{side} {name!r} is new" for name in ours if name not in theirs)
    if list(theirs) != list(ours):
        yield f"the {side}s are in another order"
    for name in (name for name in theirs if name in ours):
        if not _fits(theirs[name], ours[name], side):
            yield f"{side} {name!r} is {ours[name]} instead of {theirs[name]}"


def _fits(theirs: Declared, ours: Declared, side: str) -> bool:
    """An input must take all that the original's does; an output may say more of itself."""
    if theirs.dtype and (theirs.dtype, theirs.is_sequence) != (ours.dtype, ours.is_sequence):
        return False
    if side == "output":
        return True
    return ours.shape is None if theirs.shape is None else ours.admits(theirs.shape)
