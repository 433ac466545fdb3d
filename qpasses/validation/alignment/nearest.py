"""The alignment for a lossy model: each value goes with the original's that is nearest to it.

Names are only hints, and so is the structure of the graphs. The numbers decide.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qpasses.base import progress
from qpasses.base.arrays import Array, is_code, is_float
from qpasses.metrics.likeness import ROUNDING, Index, sketch
from qpasses.runtime.program import Node
from qpasses.validation.alignment import layers
from qpasses.validation.alignment.grid import Grid
from qpasses.validation.alignment.match import Match
from qpasses.validation.alignment.numbering import Numbering
from qpasses.validation.alignment.pairs import Alignment, Sides
from qpasses.validation.alignment.rescaling import Rescaling
from qpasses.validation.alignment.trace import Trace
from qpasses.validation.alignment.values import Values
from qpasses.validation.numerics import Numerics

ALIKE = 0.25
"""Above this noise, numbers alone make no match."""
CLEARLY_LESS = 0.5

_A_LITTLE_LESS = 0.98
_MIN_TELLING_SIZE = 16
_MAX_LOOKAHEAD = 3
_NODES_AT_ONCE = 24


class Matcher:
    """Making one runs the original, and matches the inputs."""

    def __init__(
        self,
        reference: Values,
        candidate: Values,
        inputs: Mapping[str, str],
        outputs: Mapping[str, str],
    ) -> None:
        """`inputs` and `outputs` have the candidate's name for each of the original's."""
        self.reference, self.candidate = reference, candidate
        self._outputs = {new: old for old, new in outputs.items()}
        trace = Trace(reference.executor, {})
        sides = Sides(trace, candidate.executor, {}, self._outputs, Numbering())
        self._alignment = Alignment(sides, lambda _: (Numerics.LOSSY, ()))
        self._order: dict[str, int] = {}
        """The place of each of the reference's float values, among those computed."""
        self.elements = 0
        sketches: dict[int, dict[str, Array]] = defaultdict(dict)
        for name, value in _all_values(reference):
            if is_float(value) and value.size:
                sketches[value.size][name], self._order[name] = sketch(value), len(self._order)
                self.elements += value.size
        self._indexes = {size: Index(some) for size, some in sketches.items()}
        for name in inputs.keys() & reference.inputs:
            array = candidate[inputs[name]]
            self.adopt(inputs[name], Match(name, dtype=array.dtype if is_float(array) else None))

    def adopt(self, name: str, match: Match) -> None:
        """From here on, let the candidate read the reference's value in place of its own."""
        if match.dtype is not None and not (match.rescaling or match.order):
            value = self.reference[match.name]
            if value.dtype == match.dtype and match.shape in (None, value.shape):
                match = Match(match.name)
        self._alignment.assume(name, match)
        self.candidate.hold(name, lambda: self._encoded(match))

    def changed_nodes(self) -> Iterator[Node]:
        """Yield the candidate's nodes in order, but match those that the reference has too."""
        program = self.candidate.program
        for node in progress.counted(program.nodes, "comparing layers"):
            same = self._alignment.unchanged(node)
            if node.writes[0] not in program.static:
                for name, origin in same.items():
                    self.adopt(name, Match(origin))
                if not same:
                    yield node

    def piece(self, name: str) -> list[Node]:
        """List the candidate's nodes that compute the value from matched ones."""
        static = self.candidate.program.static
        return [node for node in self._alignment.cut([name])[0] if node.writes[0] not in static]

    def sources(self, piece: Sequence[Node]) -> dict[str, Match]:
        leaves, matches = self.candidate.program.leaves(piece), self._alignment.matches
        return {name: matches[name] for name in leaves if name in matches}

    def best(self, name: str, array: Array, piece: Sequence[Node]) -> Match | None:
        """Take the value that a name or the structure points to, unless another is much nearer."""
        hints = self._hints(name, piece)
        for hint in () if is_float(array) else hints:
            other = self.reference[hint]
            if _is_like(other, array) and (is_code(array) or np.array_equal(other, array)):
                return Match(hint)
        places = (self._order.get(source.name, 0) for source in self.sources(piece).values())
        earliest = len(self._order) if name in self._outputs else max(places, default=0)
        limit = ALIKE if array.size >= _MIN_TELLING_SIZE else ROUNDING
        scores = {}
        for match, got, noise in self._options(name, array, hints):
            weight = hints.get(match.name, 0)
            if weight and (noise < ALIKE or self.reference[match.name].shape == got.shape):
                scores[match] = min(noise * CLEARLY_LESS, ALIKE), -weight, noise
            elif noise < limit and self._order[match.name] >= earliest:
                scores[match] = noise, 0, noise
        return min(scores, key=scores.__getitem__, default=None)

    def is_made_up_for(self, name: str, match: Match, rescaling: Rescaling | None) -> bool:
        """Tell whether later layers do better on the candidate's value than on the reference's.

        They do after smoothing, equalization or a rotation, but not after a fault. A `rescaling`
        is tried without the candidate's noise, so that the least gain is telling.
        """
        program, probe = self.candidate.program, name
        rescaled = {name: self._encoded(replace(match, rescaling=rescaling))} if rescaling else {}
        for _ in range(0 if name in self._outputs else _MAX_LOOKAHEAD):
            if (layer := layers.next_weighted_layer(probe, program)) is None:
                break
            probe = layers.layer_results(layer, program)[-1]
            own, other = (
                self._noises(probe, self.candidate.compute([probe], fed)[probe])
                for fed in (rescaled, {name: self._encoded(match)})
            )
            if min(*own, *other) < ALIKE:  # Else this layer's result is unlike any, either way.
                shares = CLEARLY_LESS, _A_LITTLE_LESS if rescaling else CLEARLY_LESS
                return bool((own < other * shares).any())
        return False

    def _noises(self, name: str, array: Array) -> Array:
        """Give the array's least noise as it is, and once its channels are rescaled."""
        hints = self._hints(name, self.piece(name))
        options = sorted(self._options(name, array, hints), key=lambda option: option[2])
        likely = [option for option in options if option[0].name in hints] or options[:1]
        left = (Rescaling.fit(self.reference[match.name], got)[1] for match, got, _ in likely)
        return np.array([options[0][2] if options else np.inf, min(left, default=np.inf)])

    def _hints(self, name: str, piece: Sequence[Node]) -> dict[str, int]:
        """Name the likely values, each with its weight. Structure counts for more than a name."""
        if name in self._outputs:
            return {self._outputs[name]: 1}
        program = self.reference.program
        hints = dict.fromkeys(self._expected(name, piece), 2)
        if program.has(name) and name not in program.static:
            hints[name] = hints.get(name, 0) + 1
        return dict(sorted(hints.items(), key=lambda hint: -hint[1]))

    def _expected(self, name: str, piece: Sequence[Node]) -> list[str]:
        """Name the reference's values that the same steps lead to from the piece's inputs."""
        reached = {leaf: [match.name] for leaf, match in self.sources(piece).items()}
        for node in piece:
            operands = layers.operands_of(node, self.candidate.program)
            sources = [source for operand in operands for source in reached.get(operand, ())]
            for at, result in enumerate(node.writes):
                reached[result] = list(dict.fromkeys(self._step(node, at, sources)))
        return reached[name]

    def _step(self, node: Node, at: int, sources: list[str]) -> list[str]:
        reference = self.reference.program
        readers = [reader for source in sources for reader in reference.readers.get(source, ())]
        if node.is_layer:
            alike = (other for other in readers if other.is_layer)
            found = [x for other in alike for x in layers.layer_results(other, reference)[::-1]]
        else:
            alike = (other for other in readers if node.op in (other.op, f"QLinear{other.op}"))
            found = [result for other in alike for result in other.writes[at : at + 1]]
        if node.op in layers.CONVERSIONS or layers.finishes_layer(node, self.candidate.program):
            found = [*sources, *found]
        if node.definition.result_parameters:  # A quantizer's range can do the work of a Relu.
            after = (other for name in found for other in reference.readers.get(name, ()))
            found = [*found, *(other.writes[0] for other in after if other.op in ("Clip", "Relu"))]
        return found

    def _options(
        self, name: str, array: Array, hints: Iterable[str]
    ) -> Iterator[tuple[Match, Array, float]]:
        """List what the array may stand for, each with the array as floats and its rough noise."""
        grid = Grid.behind(name, self.candidate.program) if is_code(array) else None
        if (index := self._indexes.get(array.size)) and (grid or is_float(array)):
            channels_last = (0, *range(2, array.ndim), 1)
            for order in (None, channels_last) if array.ndim > 2 else (None,):
                got = (form := Match("", order=order, grid=grid, dtype=array.dtype)).decoded(array)
                for other, noise in index.noises(got, hints).items():
                    yield replace(form, name=other, shape=got.shape), got, noise

    def _encoded(self, match: Match) -> Any:
        return match.encoded(self.reference[match.name])


def _all_values(values: Values) -> Iterator[tuple[str, Any]]:
    yield from ((name, values[name]) for name in values.inputs)
    nodes = values.nodes
    for start in progress.counted(range(0, len(nodes), _NODES_AT_ONCE), "running the reference"):
        some = nodes[start : start + _NODES_AT_ONCE]
        yield from values.advance([name for node in some for name in node.writes]).items()


def _is_like(value: Any, other: Array) -> bool:
    is_array = isinstance(value, np.ndarray)
    return is_array and (value.dtype, value.shape) == (other.dtype, other.shape)
