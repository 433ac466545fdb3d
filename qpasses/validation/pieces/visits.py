"""Inputs on which to compare the bodies of an If, Loop or Scan, whether or not a run gets there."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from qpasses.base.arrays import Array
from qpasses.runtime.executor import Executor, Values
from qpasses.runtime.messages import RunFailure
from qpasses.runtime.program import Node

_FIRST_TRIPS = 8
_MAX_TRIPS = 1024
_TRIPS_A_VISIT = 32

_Arguments: TypeAlias = list[list[Any]]
"""For each input of a body, its value in each run."""


@dataclass(frozen=True)
class Visit:
    """One comparison of a body of the original with a body of the candidate."""

    theirs: str
    ours: str
    samples: list[int]
    """For each run of the body, the sample whose outer values it sees."""
    arguments: _Arguments


class _Trip(NamedTuple):
    arguments: _Arguments
    is_made: bool
    """The first sample gets this far, if it has made the trips before."""
    runs: bool


def branch_visits(condition: list[Any], negated: bool, is_constant: bool) -> Iterator[Visit]:
    """Each branch on the samples that take it; on all of them if none does."""
    names = ("then_branch", "else_branch")
    for wanted, theirs, ours in zip((True, False), names, names[:: 1 - 2 * negated], strict=True):
        taking = [at for at, one in enumerate(condition) if bool(one.item()) == wanted]
        if taking or not is_constant:
            yield Visit(theirs, ours, taking or list(range(len(condition))), [])


def first_trips(node: Node, executor: Executor, values: Values) -> Visit:
    """Of a Loop or Scan of the original, be they made or not, as far as its body will run."""
    trips = list(itertools.islice(_trips(node, executor, values), _FIRST_TRIPS))
    return _visit(trips[:1] + [one for one in trips[1:] if one.runs], range(executor.count))


def later_trips(node: Node, executor: Executor, values: Values) -> Iterator[Visit]:
    """Those that it does make after the first."""
    for sample in range(executor.count):
        alone = {name: [one[sample]] for name, one in values.items()}
        trips = _trips(node, replace(executor, count=1), alone)
        made = itertools.takewhile(lambda one: one.is_made and one.runs, trips)
        later = itertools.islice(made, _FIRST_TRIPS, _MAX_TRIPS)
        while some := list(itertools.islice(later, _TRIPS_A_VISIT)):
            yield _visit(some, [sample])


def _visit(trips: list[_Trip], samples: Sequence[int]) -> Visit:
    by_input = zip(*(one.arguments for one in trips), strict=True)
    joined = [list(itertools.chain(*parts)) for parts in by_input]
    return Visit("body", "body", list(samples) * len(trips), joined)


def _trips(node: Node, executor: Executor, values: Values) -> Iterator[_Trip]:
    """Up to the first on which the body fails."""
    runner = replace(executor, program=executor.program.body(node, "body"))
    is_loop = node.op == "Loop"
    states = node.inputs[2:] if is_loop else node.inputs[: -node.attribute("num_scan_inputs")]
    carried, yes = [values[name] for name in states], [np.array(True)] * executor.count
    going, length = values.get(node.input(1), yes) if is_loop else yes, _length(node, values)
    for trip in itertools.count():
        if is_loop:
            arguments = [[np.array(trip, np.int64)] * executor.count, yes, *carried]
        else:
            arguments = [*carried, *_slices(node, values, trip)]
        results = _run_body(runner, values, arguments)
        yield _Trip(arguments, bool(trip < length and going[0].all()), results is not None)
        if results is None:
            return
        going, carried = results[0] if is_loop else yes, results[is_loop:][: len(carried)]


def _run_body(runner: Executor, outer: Values, arguments: _Arguments) -> _Arguments | None:
    body = runner.program
    feeds = {name: one for name, one in outer.items() if name not in body.producers}
    feeds |= zip(body.inputs, arguments, strict=True)
    try:
        results = runner.run(body.nodes, feeds, dict.fromkeys(body.outputs))
    except RunFailure:
        return None
    return [results[name] for name in body.outputs]


def _length(node: Node, values: Values) -> float:
    """The most trips that the first sample can make."""
    if node.op == "Loop":
        return values[node.inputs[0]][0].item() if node.inputs[0] else math.inf
    name, axis, _ = next(_scanned(node))
    return int(values[name][0].shape[axis])


def _scanned(node: Node) -> Iterator[tuple[str, int, int]]:
    """Each input that a Scan slices, its axis, and whether it goes backwards."""
    names = node.inputs[-node.attribute("num_scan_inputs") :]
    axes, directions = (
        node.attribute(one) or [0] * len(names)
        for one in ("scan_input_axes", "scan_input_directions")
    )
    return zip(names, axes, directions, strict=True)


def _slices(node: Node, values: Values, trip: int) -> Iterator[list[Any]]:
    for name, axis, backwards in _scanned(node):
        yield [_slice(np.flip(one, axis) if backwards else one, axis, trip) for one in values[name]]


def _slice(array: Array, axis: int, trip: int) -> Array:
    """Past the end the last one, and zeros if there is none."""
    if not array.shape[axis]:
        return np.asarray(array.sum(axis, array.dtype))
    return np.asarray(array.take(trip, axis, mode="clip"))
