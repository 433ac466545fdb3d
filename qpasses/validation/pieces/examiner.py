"""Hold one value of the candidate to the bound of the rules that made it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import Any

import numpy as np
import onnx

from qpasses.execution.operators import quantizers_in_series, quantizes
from qpasses.execution.program import Node
from qpasses.graph.operators import RANDOM
from qpasses.history import History
from qpasses.numerics import Numerics
from qpasses.runtime.extras import HALF_PRECISION
from qpasses.runtime.messages import RunFailure
from qpasses.validation import bounds
from qpasses.validation.bounds import Bound, Difference
from qpasses.validation.pieces import noise
from qpasses.validation.pieces.alignment import Alignment
from qpasses.validation.pieces.findings import Layer
from qpasses.validation.pieces.twins import Twin

_NOISY_QUANTIZERS = 1
_VOUCHED_NOISY_QUANTIZERS = 4
"""How many quantizers in series noise may cross, without a rule's word for it and with. Past a
few, noise grows large enough to excuse anything."""


class Claim(Enum):
    """Why two values are compared."""

    GUESS = auto()
    """They might be one value."""
    MEANT = auto()
    """They go by one name, or are one output."""
    LONE = auto()
    """One operator computes both from the same activations, so only its constants may round."""


class Examiner:
    def __init__(self, alignment: Alignment, history: History | None) -> None:
        self._alignment, self._history = alignment, history

    def rules(self, piece: Iterable[Node]) -> list[str]:
        """Those that touched the piece, or anything in its subgraphs."""
        return self._rules_at(name for node in piece for name in node.all_writes())

    def classes(self, rules: Iterable[str]) -> set[Numerics]:
        return {self._history.numerics[rule] for rule in rules} if self._history else set()

    def numerics(self, piece: list[Node]) -> Numerics:
        """The loosest class among the rules behind the piece and behind what it reads."""
        if self._history is None:
            return Numerics.ROUNDING
        # A pass that edits the whole graph leaves no mark on single nodes.
        rules = self.rules(piece) or self._history.numerics
        nearby = self._rules_at(self._alignment.candidate.leaves(piece))
        return max(self.classes([*rules, *nearby]), default=Numerics.EXACT)

    def rounding(self, piece: list[Node], result: list[Any]) -> float:
        """The bound for the coarsest type among the result, the piece's operands and its casts.

        A type that the original does without is no excuse.
        """
        candidate, fed = self._alignment.candidate, self._alignment.types
        read = [name for node in piece for name in node.reads]
        stated = {candidate.constants[one].data_type for one in read if one in candidate.constants}
        stated.update(node.attribute("to") for node in piece if node.op == "Cast")
        stated &= self._alignment.original.outermost.halves
        dtypes = [*map(onnx.helper.tensor_dtype_to_np_dtype, stated)]
        dtypes += (fed[one] for one in read if one in fed)
        halved = HALF_PRECISION.get(self._alignment.executor.runtime.name, ())
        dtypes += (np.dtype(np.float16) for node in piece if node.op in halved)
        return max(bounds.rounding_of(dtypes), bounds.rounding_bound(result).relative)

    def examine(
        self,
        name: str,
        twin: Twin,
        theirs: list[Any],
        actual: list[Any],
        claim: Claim = Claim.GUESS,
    ) -> Layer:
        alignment = self._alignment
        piece = alignment.piece([name])
        expected, bound = twin.arranged(theirs), self._bound(piece, twin.origin, theirs)
        if claim == Claim.LONE:
            bound = replace(bound, flips=0.0)
        difference = bounds.compare(expected, actual, bound)
        if not difference.within and not difference.fault and bound != Bound():
            difference = self._under_noise(difference, piece, twin, expected, actual, claim)
        return Layer(name, alignment.candidate.producers.get(name), self.rules(piece), difference)

    def _rules_at(self, names: Iterable[str]) -> list[str]:
        touched = self._history.touched if self._history else {}
        return list(dict.fromkeys(rule for name in names for rule in touched.get(name, ())))

    def _bound(self, piece: list[Node], origin: str, expected: list[Any]) -> Bound:
        numerics, alignment = self.numerics(piece), self._alignment
        relative = self.rounding(piece, expected)
        # onnxruntime rounds to half precision only where a piece ends, so there no rule is exact.
        if numerics == Numerics.EXACT and relative == bounds.FLOAT32_ROUNDING:
            return Bound()
        nodes = [*piece, *filter(None, [alignment.original.producers.get(origin)])]
        # QLinearSoftmax rounds the reciprocal of its scale down to a whole number.
        if numerics >= Numerics.ONE_STEP or any(node.op == "QLinearSoftmax" for node in nodes):
            return Bound(relative, bounds.MOST_CODES)
        rounds = any(quantizes(node) or node.op == "Cast" for node in nodes)
        return Bound(relative, bounds.STRAY_CODES if rounds else 0.0)

    def _under_noise(
        self,
        difference: Difference,
        piece: list[Node],
        twin: Twin,
        expected: list[Any],
        actual: Sequence[Any],
        claim: Claim,
    ) -> Difference:
        alignment, vouched = self._alignment, claim == Claim.MEANT and self._history is not None
        if not vouched and difference.unit != "absolute" and _is_far(difference, expected, actual):
            return difference
        region = alignment.reference.region(twin.origin, alignment.origins(piece))
        depth = quantizers_in_series(region, alignment.original)
        if not region or depth > (_VOUCHED_NOISY_QUANTIZERS if vouched else _NOISY_QUANTIZERS):
            return difference
        if any(node.op in RANDOM for node in region):
            return difference  # Each trial would draw other numbers, which excuse anything.
        try:
            trials = noise.region_under_noise(
                alignment.reference, region, twin.origin, claim == Claim.LONE
            )
        except RunFailure:
            return difference
        return bounds.excused(difference, expected, actual, [twin.arranged(one) for one in trials])


def _is_far(difference: Difference, expected: Sequence[Any], actual: Sequence[Any]) -> bool:
    if difference.unit == "codes":
        return difference.error > 1 or difference.share > bounds.MOST_CODES
    return bounds.distance(expected, actual) > bounds.NEAR
