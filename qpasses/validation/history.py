"""The record of a rewrite, which validation and the report read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray

from qpasses.model.stored import StoredModel
from qpasses.validation.numerics import Numerics


@dataclass(frozen=True)
class Statement:
    """What a value must equal after a lossy rewrite: a numpy function of other named values."""

    operands: tuple[str, ...]
    compute: Callable[..., NDArray[Any]]


class Packed(NamedTuple):
    """A value that holds some rows of another, as when the padding of a batch is left out."""

    source: str
    rows: str
    """The value that lists the rows."""
    shape: tuple[int, ...]
    """With -1 for the rows."""


class Replacement(NamedTuple):
    by: str
    """The name of the value that took its place. A new value takes the name too."""
    rules: tuple[str, ...]


@dataclass
class Phase:
    """A stretch of a rewrite in which every rule is lossy, or none is. Values go by name."""

    before: StoredModel | None = None
    """The model as the phase found it; None for the original."""
    is_lossy: bool = False
    rules: set[str] = field(default_factory=set)
    touched: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The rules that made each value's node, or rewired that node's inputs."""
    replaced: dict[str, Replacement] = field(default_factory=dict)
    statements: dict[str, Statement] = field(default_factory=dict)
    packed: dict[str, Packed] = field(default_factory=dict)
    widened: dict[str, str] = field(default_factory=dict)
    """Values in float32, each with the float16 one that it stands for."""
    unmarked: list[str] = field(default_factory=list)
    """The passes that edited the graph directly, and so may have changed anything."""

    def final_name(self, name: str) -> str:
        """Follow a value through all that replaced it."""
        while (replacement := self.replaced.get(name)) and replacement.by != name:
            name = replacement.by
        return name

    def rules_behind(self, name: str) -> list[str]:
        replacement = self.replaced.get(name)
        rules = *self.touched.get(name, ()), *(replacement.rules if replacement else ())
        return [rule for rule in rules if rule in self.rules]


@dataclass
class History:
    applied: Counter[str] = field(default_factory=Counter)
    """Times each rule fired."""
    numerics: dict[str, Numerics] = field(default_factory=dict)
    """The class of each rule that fired."""
    phases: list[Phase] = field(default_factory=lambda: [Phase()])
    former_names: dict[str, str] = field(default_factory=dict)
    """For values that were renamed because a value of another subgraph had the same name."""
    notes: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    """Entries that rules add to the report, by section."""
