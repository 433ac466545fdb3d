"""A sample reads few rows of an embedding table, so a table that has changed is read in full."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from qpasses.base.arrays import Array
from qpasses.runtime.program import Node, Program
from qpasses.samples.roles import static_shape
from qpasses.validation.alignment.pairs import Alignment, Piece
from qpasses.validation.alignment.trace import Trace

_ELEMENTS_AT_ONCE = 1 << 23
_MAX_RUNS = 1024


def every_row(alignment: Alignment) -> Iterator[tuple[Piece, Trace]]:
    """Give each lookup in a changed table, with indices that between them reach all its rows."""
    sides = alignment.sides
    for piece in (piece for piece in alignment.pieces if len(piece.inputs) == 1):
        region, indices = alignment.region(piece), alignment.matches[piece.inputs[0]].name
        lookups = [node for node in region if node.input(1) == indices and node.definition.tables]
        if not lookups or piece.statement or sides.original.leaves(region) != [indices]:
            continue
        shape = static_shape(lookups[0].input(0), sides.original) or ()
        is_by_rows = len(shape) == 2 and not lookups[0].attribute("axis", 0)
        if is_by_rows and _tables(alignment, region, sides.original) - _tables(
            alignment, piece.nodes, sides.candidate
        ):
            seen = sides.trace.restarted().get([indices])[indices]
            for batch in _covering(seen, *shape):
                executor = replace(sides.trace.executor, count=len(batch))
                yield piece, Trace(executor, {indices: batch})


def _covering(seen: Sequence[Array], rows: int, width: int) -> Iterator[list[Array]]:
    """Give batches of indices. Only an axis that was seen to vary grows; rules fix the rest."""
    shape, at_once = list(max(seen, key=np.size).shape), max(_ELEMENTS_AT_ONCE // width, 1)
    if not math.prod(shape):
        return
    sizes = zip(*(one.shape for one in seen), strict=False)
    if free := [axis for axis, along in enumerate(sizes) if len(set(along)) > 1]:
        shape[free[-1]] = 1
        shape[free[-1]] = math.ceil(min(rows, at_once) / math.prod(shape))
    size = math.prod(shape)
    runs = min(math.ceil(rows / size), _MAX_RUNS)
    indices = np.linspace(0, rows - 1, runs * size).round().astype(seen[0].dtype)
    samples, step = [np.asarray(one) for one in indices.reshape(runs, *shape)], at_once // size or 1
    yield from (samples[start : start + step] for start in range(0, runs, step))


def _tables(alignment: Alignment, nodes: Sequence[Node], program: Program) -> set[Hashable]:
    """Number the stored matrices that the nodes read, directly or by way of other constants."""
    read = [name for node in nodes for name in node.reads if name in program.static]
    read += (name for node in program.ancestry(read) for name in node.reads)
    numbers = alignment.sides.numbering.constants(program)
    return {
        numbers[name]
        for name in read
        if name in program.constants and program.constants[name].dims[1:]
    }
