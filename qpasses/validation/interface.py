"""Whether a caller of the original could call the candidate in its place."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from qpasses.validation import tensors
from qpasses.validation.inputs.declared import Declared, declared_inputs
from qpasses.validation.program import Program


def interface_faults(original: Program, candidate: Program) -> Iterator[str]:
    theirs, ours = declared_inputs(original), declared_inputs(candidate)
    yield from _faults("input", theirs, ours)
    yield from _faults("output", _outputs(original), _outputs(candidate))
    for name in ours.keys() & original.defaults.keys():
        if name not in candidate.defaults:
            yield f"input {name!r} has lost its default"
        elif (
            len(
                {
                    tensors.fingerprint(one.defaults[name], one.folder)
                    for one in (original, candidate)
                }
            )
            > 1
        ):
            yield f"input {name!r} has another default"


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
        return True  # Declared shapes are often stale; the shapes that come out are compared.
    if ours.shape is None or theirs.shape is None:
        return ours.shape is None
    return len(ours.shape) == len(theirs.shape) and all(
        isinstance(mine, str) or mine == other
        for mine, other in zip(ours.shape, theirs.shape, strict=True)
    )
