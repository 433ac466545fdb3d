"""The original's values, computed on demand and held only while something may want them."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from qpasses.execution import tensors
from qpasses.execution.executor import Executor, Values
from qpasses.execution.program import Node
from qpasses.runtime.messages import RunFailure
from qpasses.samples.declared import Declared
from qpasses.samples.generator import MAX_ELEMENTS
from qpasses.samples.roles import usage_of
from qpasses.samples.values import Draw

_MEASURES = ("Shape", "Size")


class Reference:
    """Where a node cannot run, or gives only NaN, numbers are made up for its outputs."""

    def __init__(self, executor: Executor, feeds: Values) -> None:
        self.executor, self.program = executor, executor.program
        self.made_up: dict[Node, str] = {}
        """Why, for each such node met so far."""
        self._feeds = feeds
        self._held: Values = dict(feeds)
        self._done: set[Node] = set()

    def __contains__(self, name: str) -> bool:
        return name in self.program.producers or name in self._feeds

    def get(self, names: Collection[str], keep: Collection[str] | None = None) -> Values:
        """With `keep`, values that neither it nor a node still to run needs are let go."""
        program, static = self.program, self.program.static
        missing = [name for name in names if name not in self._held and name not in static]
        nodes = program.ancestry(missing, lambda name: name in self._held or name in static)
        feeds = {name: self._held[name] for name in program.leaves(nodes)}
        self._done.update(nodes)
        useful = {*names, *self._feeds, *(self._held if keep is None else keep)}
        self._held = {
            name: value for name, value in self._held.items() if name in useful or self._live(name)
        }
        if nodes:
            written = (name for node in nodes for name in node.writes)
            wanted = [name for name in written if name in useful or self._live(name)]
            self._held |= self._compute(nodes, feeds, wanted)
        constants = [name for name in names if name in static]
        found = self.executor.run([], {}, constants, self._stand_in) if constants else {}
        return found | {name: self._held[name] for name in names if name not in static}

    def after(self, origins: Collection[str], reach: int) -> list[Node]:
        """The nodes that follow the latest of these values: the fewest steps away, and the next."""
        if not origins:
            return []
        latest = max(origins, key=self._position)
        nearest = self._descendants(latest, lambda node, steps: steps)
        soonest = self._descendants(latest, lambda node, steps: node.position)
        pairs = itertools.islice(zip(nearest, soonest, strict=True), reach)
        return list(dict.fromkeys(node for pair in pairs for node in pair))

    def region(self, name: str, origins: Collection[str]) -> list[Node]:
        """The nodes between these values and that one, with what they derive from constants."""
        import networkx as nx

        program = self.program
        earliest = min(map(self._position, origins), default=math.inf)

        def is_edge(value: str) -> bool:
            source = program.producers.get(value)
            measures = source is not None and source.op in _MEASURES
            return measures or value in origins or self._position(value) < earliest

        ancestors = program.ancestry([name], is_edge)
        flow: nx.DiGraph[Node | str] = nx.DiGraph()
        flow.add_edges_from(("", origin) for origin in (*origins, name))
        for node in ancestors:
            flow.add_edges_from((read, node) for read in node.reads)
            flow.add_edges_from((node, written) for written in node.writes)
        between = nx.descendants(flow, "")
        return [node for node in ancestors if node in between or name in node.writes]

    def _descendants(self, name: str, rank: Callable[[Node, int], int]) -> Iterator[Node]:
        """Lowest rank first, leaving out what is computed from shapes alone."""
        queue: list[tuple[int, int, int, Node]] = []
        names, steps, seen = [name], 0, set[Node]()
        while True:
            for node in (reader for one in names for reader in self.program.readers.get(one, ())):
                if node not in seen:
                    seen.add(node)
                    heapq.heappush(queue, (rank(node, steps), node.position, steps + 1, node))
            if not queue:
                return
            _, _, steps, node = heapq.heappop(queue)
            names = [] if node.op in _MEASURES else list(node.writes)
            yield node

    def _position(self, name: str) -> int:
        return self.program.producers[name].position if name in self.program.producers else -1

    def _live(self, name: str) -> bool:
        return not self._done.issuperset(self.program.readers.get(name, ()))

    def _compute(self, nodes: Sequence[Node], feeds: Values, wanted: Sequence[str]) -> Values:
        values = self.executor.run(nodes, feeds, wanted, self._stand_in)
        if not any(all(map(tensors.is_all_nan, one)) for one in values.values()):
            return values
        values = dict(feeds)
        for node in nodes:
            results = self.executor.run([node], values, node.writes, self._stand_in)
            for name, arrays in results.items():
                if all(map(tensors.is_all_nan, arrays)):
                    self.made_up[node] = "gives only NaN on every sample"
                    arrays = [self._draw(name, one, at) for at, one in enumerate(arrays)]
                values[name] = arrays
        return {name: values[name] for name in wanted}

    def _stand_in(self, node: Node, feeds: Values, failure: RunFailure) -> Values:
        self.made_up[node] = f"cannot be run: {failure}"
        first = next((feeds[name] for name in node.reads if name in feeds), None)
        likes = first or [np.zeros(1, np.float32)] * self.executor.count
        return {
            name: [self._draw(name, like, at) for at, like in enumerate(likes)]
            for name in node.writes
        }

    def _draw(self, name: str, like: Any, sample: int) -> Any:
        """Numbers of the declared type and shape. What is not declared is taken from `like`."""
        if not isinstance(like, np.ndarray):
            like = np.zeros(1, np.float32)
        graph = self.program.graph
        stated = next((one for one in (*graph.value_info, *graph.output) if one.name == name), None)
        declared = Declared.of(name, stated.type) if stated else None
        dtype = (declared and declared.dtype) or tensors.element_type(like)
        usage = usage_of(name, self.program, ir.DataType(dtype).is_floating_point())
        if declared is None or declared.shape is None:
            shape = list(like.shape)
            for axis, size in usage.sizes.items():
                if -len(shape) <= axis < len(shape):
                    shape[axis] = size
        else:
            sizes = zip(declared.shape, (*like.shape, *[2] * len(declared.shape)), strict=False)
            shape = [size if isinstance(size, int) else guess for size, guess in sizes]
        draw = Draw(name, ir.DataType(dtype), tuple(shape), usage, sample)
        return (draw if math.prod(shape) <= MAX_ELEMENTS else replace(draw, shape=(1,))).array()
