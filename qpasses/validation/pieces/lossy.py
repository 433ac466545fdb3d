"""A lossy rule states in numpy what its result is. The result is held to that instead."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from qpasses.execution.executor import Executor, Stuck, Values
from qpasses.execution.program import Node, Program
from qpasses.history import Statement
from qpasses.validation import bounds
from qpasses.validation.pieces import noise
from qpasses.validation.pieces.findings import Layer, Uncheckable
from qpasses.validation.pieces.search import Search
from qpasses.validation.pieces.twins import Twin
from qpasses.validation.pieces.workbench import Workbench


def hold_to_statement(name: str, statement: Statement, bench: Workbench, search: Search) -> None:
    """Check the value, then let the candidate go on from the original's in its place."""
    alignment = bench.alignment
    layer, actual = _against_statement(name, statement, bench)
    if not layer.difference.within:
        raise bench.mismatch(layer, name, actual)
    if origin := bench.namesake(name) or search.nearest(name, actual):
        loss = bounds.distance(alignment.fetch((), [origin])[1][origin], actual)
        layer = replace(layer, loss=loss)
        alignment.pair(name, Twin(origin))
    bench.layers.append(layer)


def _against_statement(
    name: str, statement: Statement, bench: Workbench
) -> tuple[Layer, list[Any]]:
    """How the value compares, and what it holds."""
    alignment = bench.alignment
    piece = alignment.piece([name])
    rules = bench.examiner.rules(piece)
    ours = [one for one in statement.operands if alignment.candidate.has(one)]
    theirs = [one for one in statement.operands if one not in ours]
    if lost := [one for one in theirs if not alignment.original.has(one)]:
        raise Uncheckable(repr(name), f"its operand {lost[0]!r} is in neither model", rules)
    computed, fetched = bench.compute([name, *ours], theirs)
    actual = computed[name]
    operands = {one: (computed | fetched)[one] for one in statement.operands}
    stated = _evaluate(statement, operands, len(actual))
    bound = bounds.Bound(bench.examiner.rounding(piece, actual), bounds.STRAY_CODES)
    difference = bounds.compare(stated, actual, bound)
    if not difference.within and not difference.fault:
        evaluate = partial(_evaluate, statement, count=len(actual))
        noisy = noise.function_under_noise(evaluate, operands)
        difference = bounds.excused(difference, stated, actual, noisy)
    return Layer(name, piece[-1], rules, difference), actual


@dataclass(frozen=True)
class Restated(Executor):
    """Runs the original with stated values in place of its own.

    This is for the values that a later rule fused away, so that the candidate cannot show them.
    """

    statements: Mapping[str, Statement] = field(default_factory=dict)

    def run(
        self,
        nodes: Sequence[Node],
        feeds: Values,
        wanted: Collection[str],
        stuck: Stuck | None = None,
    ) -> Values:
        values, start = dict(feeds), 0
        stops = [at for at, node in enumerate(nodes) if node.writes[0] in self.statements]
        for stop in [*stops, len(nodes)]:
            needed = {*wanted, *(name for node in nodes[stop:] for name in node.reads)}
            stretch = nodes[start:stop]
            names = [name for node in stretch for name in node.writes if name in needed]
            reads = nodes[stop].reads if stop < len(nodes) else wanted
            names += (name for name in reads if name in self.program.static and name not in values)
            values |= super().run(stretch, values, names, stuck) if names else {}
            if stop < len(nodes):
                name = nodes[stop].writes[0]
                values[name] = _evaluate(self.statements[name], values, self.count)
            start = stop + 1
        return {name: values[name] for name in wanted}


def swallowed(
    statements: Mapping[str, Statement], original: Program, candidate: Program
) -> dict[str, Statement]:
    """The statements that only the original has the values for."""
    return {
        name: statement
        for name, statement in statements.items()
        if name in original.producers and not candidate.has(name)
        if all(map(original.has, statement.operands))
    }


def reading_operands(original: Program, statements: Mapping[str, Statement]) -> Program:
    """A copy in which each stated value's node reads the operands of its statement instead."""
    program = replace(original)
    for name, statement in statements.items():
        node = program.producers[name]
        node.op = f"statement of {name}"  # No node of the candidate does the same.
        node.inputs = node.reads = statement.operands
    program.nodes = program.ancestry(program.outputs)
    program.producers = {name: node for node in program.nodes for name in node.writes}
    return program


def _evaluate(statement: Statement, values: Values, count: int) -> list[Any]:
    rows = ([values[name][at] for name in statement.operands] for at in range(count))
    with np.errstate(all="ignore"):
        return [np.asarray(statement.compute(*row)) for row in rows]
