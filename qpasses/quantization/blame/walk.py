"""Walk the candidate on the reference's values, so that a layer shows only the error it adds.

Each value that ends a layer is matched to one of the reference, and then replaced by it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from qpasses.base.arrays import Array, is_code, is_float
from qpasses.metrics.likeness import ROUNDING, difference, noise
from qpasses.quantization.blame.causes import Cause, cause_of
from qpasses.runtime.program import Node
from qpasses.validation.alignment.layers import (
    CONVERSIONS,
    ends_layer,
    has_weight,
    is_quantized,
)
from qpasses.validation.alignment.match import Match
from qpasses.validation.alignment.nearest import ALIKE, CLEARLY_LESS, Matcher
from qpasses.validation.alignment.rescaling import Rescaling
from qpasses.validation.alignment.values import Shelf

_NEARLY_EXACT = 1e-6
"""float16 stays below this noise."""
_RECOGNIZED = 0.01
_ARITHMETIC = frozenset({"Add", "Div", "Mul", "Sub"})


@dataclass(eq=False)
class Layer:
    """Some nodes of the candidate that add error, under the name of the chief one."""

    node: Node
    noise: float
    """What it adds to its own result, as a share of that result's power."""
    cause: Cause | None
    span: int
    """How many matmuls and convolutions it holds; several where no value between them matched."""
    errors: dict[str, Callable[[], Array]] = field(default_factory=dict)
    """Fetches what it adds to each value, by the reference's name."""


class Walk:
    def __init__(self, matcher: Matcher, shelf: Shelf) -> None:
        self._matcher, self._shelf = matcher, shelf
        self._candidate, self._program = matcher.candidate, matcher.candidate.program
        self._rescaled: set[str] = set()
        """Values that look like the reference's, but that a later layer's weights make up for."""
        self._layers: dict[Node, Layer] = {}

    def layers(self) -> list[Layer]:
        """List the layers that add error, in the order in which they run."""
        for node in self._matcher.changed_nodes():
            self._run(node)
        return list(self._layers.values())

    def _run(self, node: Node) -> None:
        if not self._rescaled.isdisjoint(node.reads) and not has_weight(node, self._program):
            self._rescaled.update(node.writes)
        if names := [name for name in node.writes if ends_layer(name, self._program)]:
            for name, value in self._candidate.advance(names).items():
                if isinstance(value, np.ndarray):
                    self._compare(name, value)

    def _compare(self, name: str, array: Array) -> None:
        piece = self._matcher.piece(name)
        if (match := self._matcher.best(name, array, piece)) is None:
            return
        is_inherited = name in self._rescaled and name not in self._program.outputs
        self._rescaled.discard(name)
        if is_float(array) or is_code(array):
            wanted, got = self._wanted(match.name, piece), match.decoded(array)
            error = difference(wanted, got)
            if (added := noise(wanted, error)) > _NEARLY_EXACT:
                rescaling, left = Rescaling.fit(wanted, got)
                telling = rescaling if left < min(added * CLEARLY_LESS, ALIKE) else None
                if is_inherited or self._is_made_up_for(name, match, piece, added, telling):
                    self._rescaled.add(name)
                    if not telling and (rescaling is None or left > _RECOGNIZED):
                        return  # It is rotated, and the layer that undoes that is compared.
                    match = replace(match, rescaling=rescaling)
                    error, added = difference(wanted, match.decoded(array)), left
            if added > ROUNDING:
                self._blame(piece, match.name, wanted, error, added)
        self._matcher.adopt(name, match)

    def _wanted(self, name: str, piece: Sequence[Node]) -> Any:
        """Give the reference's value. Recompute it from any input that carries error in."""
        reference, fed = self._matcher.reference, {}
        for leaf, match in self._matcher.sources(piece).items():
            if match.rounds(reference[match.name]):
                exact, seen = reference[match.name], match.decoded(self._candidate[leaf])
                fed[match.name] = seen.astype(exact.dtype, order="C").reshape(exact.shape)
        if not fed or name in fed:
            return fed.get(name, reference[name])
        return reference.compute([name], fed)[name]

    def _is_made_up_for(
        self, name: str, match: Match, piece: list[Node], added: float, rescaling: Rescaling | None
    ) -> bool:
        """`rescaling` is one that explains most of the `added` noise."""
        if all(node.op in CONVERSIONS for node in piece):
            return False
        # Plain arithmetic adds no error of its own, so it may be meant to change the value.
        is_plain = all(node.op in _ARITHMETIC for node in piece)
        is_suspect = is_plain or rescaling is not None or added > ALIKE
        return is_suspect and self._matcher.is_made_up_for(name, match, rescaling)

    def _blame(
        self, piece: list[Node], value: str, wanted: Array, error: Array, added: float
    ) -> None:
        chief = max(piece, key=self._prominence)
        if chief not in self._layers:
            cause = cause_of(piece, self._candidate, wanted, error, added)
            quantized = sum(is_quantized(node, self._program) for node in piece)
            self._layers[chief] = Layer(
                chief, added, cause, quantized or sum(node.is_layer for node in piece)
            )
        layer = self._layers[chief]
        layer.noise = max(layer.noise, added)
        layer.errors[value] = self._shelf.keep(error)

    def _prominence(self, node: Node) -> tuple[bool, ...]:
        """Rank a piece's nodes by how likely a reader is to call the whole by that one."""
        return (
            is_quantized(node, self._program),
            has_weight(node, self._program),
            node.is_layer,
            node.op.startswith("QLinear"),
            node.op in ("QuantizeLinear", "DynamicQuantizeLinear"),
            node.op not in CONVERSIONS,
            not self._program.static.isdisjoint(node.reads),
        )
