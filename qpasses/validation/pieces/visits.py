"""Inputs on which to compare the bodies of an If, Loop or Scan, whether or not a run gets there."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from qpasses.runtime.messages import RunFailure
from qpasses.validation.execution import Executor, Values
from qpasses.validation.program import Node, Program

_TRIPS = 8


@dataclass(frozen=True)
class Visit:
    """One comparison of a body of the original with a body of the candidate."""

    theirs: str
    ours: str
    samples: list[int]
    """For each run of the body, the sample whose outer values it sees."""
    arguments: list[list[Any]]
    """For each input of the body, its value in each run."""


def branch_visits(condition: list[Any], negated: bool, is_constant: bool) -> Iterator[Visit]:
    """Each branch on the samples that take it; on all of them if none does."""
    names = ("then_branch", "else_branch")
    for wanted, theirs, ours in zip((True, False), names, names[:: 1 - 2 * negated], strict=True):
        taking = [at for at, one in enumerate(condition) if bool(one.item()) == wanted]
        if taking or not is_constant:
            yield Visit(theirs, ours, taking or list(range(len(condition))), [])


def loop_visit(node: Node, executor: Executor, values: Values) -> Visit:
    """The first trips of a Loop or Scan of the original, as far as its body will run."""
    body = executor.program.body(node, "body")
    runner = replace(executor, program=body)
    scanned = node.attribute("num_scan_inputs", 0)
    is_loop = node.op == "Loop"
    carried = [values[name] for name in (node.inputs[2:] if is_loop else node.inputs[:-scanned])]
    trips: list[list[list[Any]]] = []
    with contextlib.suppress(RunFailure):
        for trip in range(_TRIPS):
            if is_loop:
                counters = np.array(trip, np.int64), np.array(True)
                arguments = [*([one] * executor.count for one in counters), *carried]
            else:
                arguments = [*carried, *_slices(node, values, trip)]
            trips = trips or [arguments]
            carried = _trip(body, runner, values, arguments)[is_loop:][: len(carried)]
            trips += [arguments] * bool(trip)
    samples = list(range(executor.count)) * len(trips)
    joined = [[one for part in parts for one in part] for parts in zip(*trips, strict=True)]
    return Visit("body", "body", samples, joined)


def _trip(
    body: Program, runner: Executor, outer: Values, arguments: list[list[Any]]
) -> list[list[Any]]:
    feeds = {name: one for name, one in outer.items() if name not in body.producers}
    feeds |= zip(body.inputs, arguments, strict=True)
    results = runner.run(body.nodes, feeds, dict.fromkeys(body.outputs))
    return [results[name] for name in body.outputs]


def _slices(node: Node, values: Values, trip: int) -> Iterator[list[Any]]:
    scanned = node.inputs[-node.attribute("num_scan_inputs") :]
    axes = node.attribute("scan_input_axes") or [0] * len(scanned)
    for name, axis in zip(scanned, axes, strict=True):
        yield [
            np.asarray(
                one.take(trip, axis, mode="clip") if one.shape[axis] else one.sum(axis, one.dtype)
            )
            for one in values[name]
        ]
