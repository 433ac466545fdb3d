"""What a piecewise comparison finds."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from qpasses.execution.program import Node
from qpasses.validation.bounds import Difference


@dataclass(frozen=True)
class Layer:
    """A value of the candidate, measured on the original's own inputs to its piece."""

    value: str
    node: Node | None
    rules: Sequence[str]
    difference: Difference
    loss: float | None = None
    """After a lossy rule, the relative L2 error. `difference` is then from its statement."""


def any_differs(layers: Iterable[Layer]) -> bool:
    return any(layer.difference.share or layer.loss is not None for layer in layers)


@dataclass
class Mismatch(Exception):
    layer: Layer
    save: Callable[[Path], None] | None = None
    """Writes the smallest region that shows it into a folder."""


@dataclass
class Uncheckable(Exception):
    subject: str
    reason: str
    rules: Sequence[str] = ()
