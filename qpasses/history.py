"""The record of a rewrite, which validation and the report read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from qpasses.numerics import Numerics


@dataclass(frozen=True)
class Statement:
    """What a value must equal after a lossy rewrite: a numpy function of other named values."""

    operands: tuple[str, ...]
    compute: Callable[..., NDArray[Any]]


@dataclass
class History:
    applied: Counter[str] = field(default_factory=Counter)
    """Times each rule fired."""
    numerics: dict[str, Numerics] = field(default_factory=dict)
    """The class of each rule that fired."""
    touched: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """By value name in the result: the rules that made its node or rewired that node's inputs."""
    statements: dict[str, Statement] = field(default_factory=dict)
    """By value name in the result."""
    former_names: dict[str, str] = field(default_factory=dict)
    """For values that were renamed because a value of another subgraph had the same name."""
    notes: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    """Entries that rules add to the report, by section."""
