"""Find a change that nothing else in its piece makes up for.

A rewrite that alters one node's result must undo that further on: a bias that leaves an Add
enters a Conv. Where all that follows is as it was, the altered node has to agree by itself, even
if a Softmax or a quantizer would hide most of its error.
"""

from __future__ import annotations

from typing import TypeAlias

from qpasses.validation.pieces.alignment import Alignment
from qpasses.validation.pieces.numbering import operation

Pair: TypeAlias = tuple[str, str]
"""A value of the candidate, and the one in its place in the original."""


def lone_change(alignment: Alignment, end: Pair) -> Pair | None:
    """Where the two part, if it is at one node that is gone or that has other constants."""
    partings, walked = [], [end]
    for pair in walked:
        operands = _differing_operands(alignment, *pair)
        if operands is None or any(_is_constant(alignment, *one) for one in operands):
            partings.append((pair, operands))
        else:
            walked += [one for one in operands if one not in walked]
    if len(partings) != 1:
        return None
    ((pair, operands),) = partings
    if operands is None:
        return pair if _skips_a_node(alignment, *pair) else None
    return pair if all(_is_constant(alignment, *one) for one in operands) else None


def _differing_operands(alignment: Alignment, ours: str, theirs: str) -> list[Pair] | None:
    """None unless one operation computes both values."""
    candidate, original = alignment.candidate, alignment.original
    node, other = candidate.producers.get(ours), original.producers.get(theirs)
    if node is None or other is None or node.bodies or alignment.is_known(ours):
        return None
    if operation(node, candidate) != operation(other, original):
        return None
    positions = range(max(len(node.inputs), len(other.inputs)))
    pairs = dict.fromkeys((node.input(at), other.input(at)) for at in positions)
    return [pair for pair in pairs if any(pair) and not alignment.are_same(*pair)]


def _is_constant(alignment: Alignment, ours: str, theirs: str) -> bool:
    """An operand that is left out counts as one."""
    sides = (ours, alignment.candidate), (theirs, alignment.original)
    return all(not name or name in program.static for name, program in sides)


def _skips_a_node(alignment: Alignment, ours: str, theirs: str) -> bool:
    original = alignment.original
    skipped = original.producers.get(theirs)
    operands = original.leaves([skipped]) if skipped else []
    return len(operands) == 1 and alignment.are_same(ours, operands[0])
