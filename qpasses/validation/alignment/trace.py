"""The original's values, computed on demand and held only while something may want them."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Container, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from qpasses.base.arrays import is_all_nan, is_float
from qpasses.runtime import tensors
from qpasses.runtime.executor import Executor, Values
from qpasses.runtime.messages import RunFailure
from qpasses.runtime.program import Node
from qpasses.samples.declared import Declared
from qpasses.samples.generator import MAX_ELEMENTS
from qpasses.samples.roles import usage_of
from qpasses.samples.values import Draw
from qpasses.validation.alignment.structure import MEASURES


class Trace:
    """Runs the original as far as it is asked to.

    Where a node cannot run, or gives only NaN, numbers are made up for its outputs. A trace that
    `is_strict` raises RunFailure instead.
    """

    def __init__(self, executor: Executor, feeds: Values, is_strict: bool = False) -> None:
        self.executor, self.program, self._is_strict = executor, executor.program, is_strict
        self.made_up: dict[Node, str] = {}
        """Why, for each such node met so far."""
        self.feeds = feeds
        self._held: Values = dict(feeds)
        self._done: set[Node] = set()

    def __contains__(self, name: str) -> bool:
        return name in self.program.producers or name in self.feeds

    def restarted(self, samples: Sequence[int] | None = None) -> Trace:
        """Give a trace that holds nothing yet, of these samples or of all."""
        chosen = range(self.executor.count) if samples is None else samples
        feeds = {name: [values[at] for at in chosen] for name, values in self.feeds.items()}
        return Trace(replace(self.executor, count=len(chosen)), feeds, self._is_strict)

    def copy(self) -> Trace:
        """Give a trace that holds the same values, and goes on by itself."""
        other = Trace(self.executor, self.feeds, self._is_strict)
        other.made_up, other._held, other._done = {**self.made_up}, {**self._held}, {*self._done}
        return other

    def get(self, names: Collection[str], keep: Container[str] | None = None) -> Values:
        """Give these values as arrays. `keep` is that of `held`."""
        values = self.held(names, keep)
        return {name: self.executor.runtime.fetch(value) for name, value in values.items()}

    def held(self, names: Collection[str], keep: Container[str] | None = None) -> Values:
        """Give these values, of which the large ones are still in the child.

        With `keep`, let go of all that neither it nor a later node needs.
        """
        program, static, names = self.program, self.program.static, dict.fromkeys(names)

        def is_useful(name: str) -> bool:
            is_kept = name in self._held if keep is None else name in keep
            return is_kept or name in names or name in self.feeds or self._live(name)

        missing = [name for name in names if name not in self._held and name not in static]
        nodes = program.ancestry(missing, lambda name: name in self._held or name in static)
        feeds = {name: self._held[name] for name in program.leaves(nodes)}
        self._done.update(nodes)
        self._held = {name: value for name, value in self._held.items() if is_useful(name)}
        if nodes:
            wanted = [name for node in nodes for name in node.writes if is_useful(name)]
            self._held |= self._compute(nodes, feeds, wanted)
        constants = [name for name in names if name in static]
        found = self._compute([], {}, constants) if constants else {}
        return found | {name: self._held[name] for name in names if name not in static}

    def between(self, origins: Collection[str], name: str) -> list[Node]:
        """Give the nodes on the way from these values to that one."""
        earliest = min(map(self.position, origins), default=math.inf)

        def is_edge(value: str) -> bool:
            source = self.program.producers.get(value)
            measures = source is not None and source.op in MEASURES
            return measures or value in origins or self.position(value) < earliest

        reached, region = set(origins), []
        for node in self.program.ancestry([] if name in origins else [name], is_edge):
            if name in node.writes or not reached.isdisjoint(node.reads):
                reached.update(node.writes)
                region.append(node)
        return region

    def position(self, name: str) -> int:
        return self.program.producers[name].position if name in self.program.producers else -1

    def _live(self, name: str) -> bool:
        return not self._done.issuperset(self.program.readers.get(name, ()))

    def _compute(self, nodes: Sequence[Node], feeds: Values, wanted: Sequence[str]) -> Values:
        stuck = None if self._is_strict else self._stand_in
        values = replace(self.executor, holds=True).run(nodes, feeds, wanted, stuck)
        if not nodes or not stuck or not any(all(map(is_all_nan, one)) for one in values.values()):
            return values
        values = dict(feeds)
        for node in nodes:
            values |= self._with_numbers(node, values)
        return {name: values[name] for name in wanted}

    def _with_numbers(self, node: Node, values: Values) -> Values:
        """Run a node, and make up what is only NaN.

        Its inputs are made up first, since a rule may rely on the range of its result.
        """
        results = self.executor.run([node], values, node.writes, self._stand_in)
        if not self._drawn(results, is_all_nan):
            return results
        self.made_up[node] = "gives only NaN on every sample"
        fetch = self.executor.runtime.fetch
        read = {name: fetch(values[name]) for name in node.reads if name in values}
        if drawn := self._drawn(read, _is_never_finite):
            results = self.executor.run([node], read | drawn, node.writes, self._stand_in)
        return results | self._drawn(results, is_all_nan)

    def _drawn(self, values: Values, is_void: Callable[[Any], bool]) -> Values:
        return {
            name: [self._draw(name, like, at) for at, like in enumerate(arrays)]
            for name, arrays in values.items()
            if all(map(is_void, arrays))
        }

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
        if not hasattr(like, "shape"):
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


def _is_never_finite(value: Any) -> bool:
    return is_float(value) and not np.isfinite(value).any()
