"""A sample reads few rows of an embedding table, so a table that has changed is read in full."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from qpasses.execution.program import Node, Program
from qpasses.samples.roles import static_shape
from qpasses.validation.plan import Piece, Plan
from qpasses.validation.trace import Trace

_ELEMENTS_AT_ONCE = 1 << 23


def every_row(plan: Plan) -> Iterator[tuple[Piece, Trace]]:
    """Give each lookup in a changed table, with indices that between them reach all its rows."""
    sides = plan.sides
    for piece in (piece for piece in plan.pieces if len(piece.inputs) == 1):
        region, indices = plan.region(piece), plan.matches[piece.inputs[0]].name
        lookups = [node for node in region if node.input(1) == indices and node.definition.tables]
        if not lookups or piece.statement or sides.original.leaves(region) != [indices]:
            continue
        shape = static_shape(lookups[0].input(0), sides.original) or ()
        is_by_rows = len(shape) == 2 and not lookups[0].attribute("axis", 0)
        if is_by_rows and _tables(plan, region, sides.original) - _tables(
            plan, piece.nodes, sides.candidate
        ):
            like = sides.trace.restarted([0]).get([indices])[indices][0]
            parts = math.ceil(math.prod(shape) / _ELEMENTS_AT_ONCE)
            for rows in (
                np.array_split(np.arange(shape[0], dtype=like.dtype), parts) if like.ndim else ()
            ):
                feeds = {indices: [rows.reshape(*[1] * (like.ndim - 1), -1)]}
                yield piece, Trace(replace(sides.trace.executor, count=1), feeds)


def _tables(plan: Plan, nodes: Sequence[Node], program: Program) -> set[Hashable]:
    """Number the stored matrices that the nodes read, directly or by way of other constants."""
    read = [name for node in nodes for name in node.reads if name in program.static]
    read += (name for node in program.ancestry(read) for name in node.reads)
    numbers = plan.sides.numbering.constants(program)
    return {
        numbers[name]
        for name in read
        if name in program.constants and program.constants[name].dims[1:]
    }
