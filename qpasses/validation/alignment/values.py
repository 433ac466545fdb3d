"""The values of a model on one sample, computed a piece at a time. Large ones wait on disk."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import numpy as np

from qpasses.model.shelved import Shelved
from qpasses.runtime.client import Runtime
from qpasses.runtime.executor import Executor
from qpasses.runtime.messages import Sample
from qpasses.runtime.program import Node, Program

_MEMORY_BYTES = 1 << 28
_SMALL_BYTES = 1 << 16


class Shelf:
    """Keeps arrays: in memory at first, and in a temporary folder once that has had its share."""

    def __init__(self) -> None:
        self._room = _MEMORY_BYTES
        self._kept: list[Any] = []

    def keep(self, value: Any) -> Callable[[], Any]:
        """Give the function that fetches the value."""
        is_large = isinstance(value, np.ndarray) and value.nbytes > _SMALL_BYTES
        if not is_large:
            return lambda: value
        fits = value.nbytes <= self._room
        self._room -= fits * value.nbytes
        self._kept.append(value if fits else Shelved(value))
        return partial(self._fetch, len(self._kept) - 1)

    def close(self) -> None:
        self._kept.clear()

    def _fetch(self, number: int) -> Any:
        kept = self._kept[number]
        return kept.fetch() if isinstance(kept, Shelved) else kept


class Values:
    """Reading a value that is not held computes it from those that are."""

    def __init__(self, program: Program, sample: Sample, runtime: Runtime, shelf: Shelf) -> None:
        self.program = program.freezing(program.defaults.keys() - sample.keys())
        self.inputs = list(sample)
        self.executor, self._shelf = Executor(self.program, runtime, 1), shelf
        self._held = {name: shelf.keep(value) for name, value in sample.items()}

    @property
    def nodes(self) -> list[Node]:
        """The nodes whose results depend on the sample."""
        return [node for node in self.program.nodes if node.writes[0] not in self.program.static]

    def __getitem__(self, name: str) -> Any:
        if name in self._held:
            return self._held[name]()
        if name in self.program.constants:
            return self.program.array(name)
        return self.compute([name])[name]

    def hold(self, name: str, fetch: Callable[[], Any]) -> None:
        """Let the nodes that read `name` get what `fetch` gives."""
        self._held[name] = fetch

    def advance(self, names: Collection[str]) -> dict[str, Any]:
        """Compute these values and hold them."""
        results = self.compute(names)
        self._held.update({name: self._shelf.keep(value) for name, value in results.items()})
        return results

    def compute(
        self, names: Collection[str], replaced: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Compute these values, as they would be if some others were `replaced`."""
        program, replaced = self.program, replaced or {}
        readers = (node for name in replaced for node in program.readers.get(name, ()))
        first_stale = min((node.position for node in readers), default=len(program.graph.node))

        def is_at_hand(name: str) -> bool:
            writer = program.producers.get(name)
            is_fresh = writer is None or writer.position < first_stale
            return name in replaced or name in program.static or (name in self._held and is_fresh)

        nodes = program.ancestry(names, is_at_hand)
        fed = {name: self[name] for name in program.leaves(nodes)} | dict(replaced)
        results = self.executor.run(nodes, {name: [fed[name]] for name in fed}, names)
        return {name: results[name][0] for name in names}
