"""Find the value of the reference that a value of the candidate stands for.

Names are only hints, and so is the structure of the graphs. The numbers decide.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from qpasses.base import progress
from qpasses.base.arrays import Array, is_code, is_float
from qpasses.quantization.blame import layers
from qpasses.quantization.blame.encoding import Encoding, Grid
from qpasses.quantization.blame.likeness import ROUNDING, Index, sketch
from qpasses.quantization.blame.pair import Pair
from qpasses.quantization.blame.rescaling import Rescaling
from qpasses.quantization.blame.structure import Structure
from qpasses.quantization.blame.values import Values
from qpasses.runtime.program import Node

ALIKE = 0.25
"""Above this noise, numbers alone make no match."""
CLEARLY_LESS = 0.5

_A_LITTLE_LESS = 0.98
_MIN_TELLING_SIZE = 16
_MAX_LOOKAHEAD = 3
_NODES_AT_ONCE = 24


class Match(NamedTuple):
    value: str
    """The reference's name for it."""
    encoding: Encoding | None = None
    """None where the candidate holds the value just as the reference does."""
    rescaling: Rescaling | None = None
    """What smoothing or equalization has done to it, and a later layer undoes."""

    def decoded(self, array: Array) -> Array:
        array = self.encoding.decoded(array) if self.encoding else array
        return self.rescaling.undone(array) if self.rescaling else array


class Matcher:
    """Making one runs the reference, and matches the inputs."""

    def __init__(self, pair: Pair, reference: Values, candidate: Values) -> None:
        self.reference, self.candidate = reference, candidate
        self.matches: dict[str, Match] = {}
        self._structure = Structure(reference.program, candidate.program)
        self._outputs = {new: old for old, new in pair.outputs.items()}
        self._order: dict[str, int] = {}
        """The place of each of the reference's float values, among those computed."""
        self.elements = 0
        sketches: dict[int, dict[str, Array]] = defaultdict(dict)
        for name, value in _all_values(reference):
            if is_float(value) and value.size:
                sketches[value.size][name], self._order[name] = sketch(value), len(self._order)
                self.elements += value.size
        self._indexes = {size: Index(some) for size, some in sketches.items()}
        for name in pair.inputs.keys() & reference.inputs:
            array = candidate[pair.inputs[name]]
            encoding = Encoding(array.dtype, array.shape) if is_float(array) else None
            self.adopt(pair.inputs[name], Match(name, encoding))

    def adopt(self, name: str, match: Match) -> None:
        """From here on, let the candidate read the reference's value in place of its own."""
        encoding = match.encoding
        if encoding and not match.rescaling and _is_like(self.reference[match.value], encoding):
            match = match if encoding.channels_last else Match(match.value)
        self.matches[name] = match
        self.candidate.hold(name, lambda: self._encoded(match))

    def adopt_if_unchanged(self, node: Node) -> bool:
        """Match a node's results without running it, if the reference does just the same."""
        same = {}
        for name in node.reads:
            if name not in self.candidate.program.static:
                if name not in self.matches or self.matches[name].encoding:
                    return False
                same[name] = self.matches[name].value
        if equal := self._structure.equal_node(node, same):
            for name, other in zip(node.writes, equal.writes, strict=True):
                self.adopt(name, Match(other))
        return equal is not None

    def piece(self, name: str) -> list[Node]:
        """List the candidate's nodes that compute the value from matched ones."""
        program = self.candidate.program
        return program.ancestry([name], lambda read: read in self.matches or read in program.static)

    def sources(self, piece: Sequence[Node]) -> dict[str, Match]:
        leaves = self.candidate.program.leaves(piece)
        return {name: self.matches[name] for name in leaves if name in self.matches}

    def best(self, name: str, array: Array, piece: Sequence[Node]) -> Match | None:
        """Take the value that a name or the structure points to, unless another is much nearer."""
        hints = self._hints(name, piece)
        for hint in () if is_float(array) else hints:
            other = self.reference[hint]
            if _is_like(other, array) and (is_code(array) or np.array_equal(other, array)):
                return Match(hint)
        places = (self._order.get(source.value, 0) for source in self.sources(piece).values())
        earliest = len(self._order) if name in self._outputs else max(places, default=0)
        limit = ALIKE if array.size >= _MIN_TELLING_SIZE else ROUNDING
        scores = {}
        for match, got, noise in self._options(name, array, hints):
            weight = hints.get(match.value, 0)
            if weight and (noise < ALIKE or self.reference[match.value].shape == got.shape):
                scores[match] = min(noise * CLEARLY_LESS, ALIKE), -weight, noise
            elif noise < limit and self._order[match.value] >= earliest:
                scores[match] = noise, 0, noise
        return min(scores, key=scores.__getitem__, default=None)

    def is_made_up_for(self, name: str, match: Match, rescaling: Rescaling | None) -> bool:
        """Tell whether later layers do better on the candidate's value than on the reference's.

        They do after smoothing, equalization or a rotation, but not after a fault. A `rescaling`
        is tried without the candidate's noise, so that the least gain is telling.
        """
        program, probe = self.candidate.program, name
        rescaled = {name: self._encoded(match._replace(rescaling=rescaling))} if rescaling else {}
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
        likely = [option for option in options if option[0].value in hints] or options[:1]
        left = (Rescaling.fit(self.reference[match.value], got)[1] for match, got, _ in likely)
        return np.array([options[0][2] if options else np.inf, min(left, default=np.inf)])

    def _hints(self, name: str, piece: Sequence[Node]) -> dict[str, int]:
        """Name the likely values, each with its weight. Structure counts for more than a name."""
        if name in self._outputs:
            return {self._outputs[name]: 1}
        program = self.reference.program
        sources = {leaf: match.value for leaf, match in self.sources(piece).items()}
        hints = dict.fromkeys(self._structure.expected(piece, sources, name), 2)
        if program.has(name) and name not in program.static:
            hints[name] = hints.get(name, 0) + 1
        return dict(sorted(hints.items(), key=lambda hint: -hint[1]))

    def _options(
        self, name: str, array: Array, hints: Iterable[str]
    ) -> Iterator[tuple[Match, Array, float]]:
        """List what the array may stand for, each with the array as floats and its rough noise."""
        grid = Grid.behind(name, self.candidate.program) if is_code(array) else None
        if index := self._indexes.get(array.size):
            for encoding in Encoding.options(array, grid):
                got = encoding.decoded(array)
                for other, noise in index.noises(got, hints).items():
                    yield Match(other, encoding), got, noise

    def _encoded(self, match: Match) -> Any:
        value = self.reference[match.value]
        value = match.rescaling.applied(value) if match.rescaling else value
        return match.encoding.encoded(value) if match.encoding else value


def _all_values(values: Values) -> Iterator[tuple[str, Any]]:
    yield from ((name, values[name]) for name in values.inputs)
    nodes = values.nodes
    for start in progress.counted(range(0, len(nodes), _NODES_AT_ONCE), "running the reference"):
        some = nodes[start : start + _NODES_AT_ONCE]
        yield from values.advance([name for node in some for name in node.writes]).items()


def _is_like(value: Any, other: Array | Encoding) -> bool:
    is_array = isinstance(value, np.ndarray)
    return is_array and (value.dtype, value.shape) == (other.dtype, other.shape)
