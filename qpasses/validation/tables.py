"""A sample reads only a few rows of an embedding table, so aim one at any rows that differ."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
import onnx
import onnx_ir as ir

from qpasses.execution import tensors
from qpasses.execution.operators import TABLES
from qpasses.execution.program import Program
from qpasses.graph.constants import Array
from qpasses.history import History
from qpasses.ops import Role
from qpasses.runtime.messages import Sample
from qpasses.samples.generator import Generator

_MIN_ROWS = 3
_MAX_POSITION = 2048
_POSITION_OFFSET = 3
"""Some models start counting positions after their padding token."""
_MAX_AIMED = 4


def aimed_samples(
    original: Program,
    candidate: Program,
    history: History | None,
    generator: Generator,
    base: Sample,
) -> Iterator[Sample]:
    """Samples that reach the rows in which a table is nearly, but not quite, the original's."""
    theirs = list(_tables(original, None))
    aimed = 0
    for table in _tables(candidate, history):
        alike = (
            one for one in theirs if (one.data_type, one.dims) == (table.data_type, table.dims)
        )
        differing = (_differing_rows(one, original, table, candidate) for one in alike)
        rows = min(differing, key=len, default=np.zeros(0, np.int64))
        if 0 < len(rows) < table.dims[0] and aimed < _MAX_AIMED:
            aimed += 1
            yield from _reaching(rows, table.dims[0], generator, base)


def _tables(program: Program, history: History | None) -> Iterator[onnx.TensorProto]:
    """The constants that lookups read, directly or dequantized; with a history, the rewritten."""
    found = {}
    for part in program.nested:
        for node in part.nodes:
            positions = {0} if node.op == "Slice" else set(TABLES.get(node.op, {}).values())
            if not positions or node.writes[0] in part.static:
                continue
            sources = [name for name in map(node.input, positions) if name in part.static]
            if node.op == "GatherBlockQuantized":
                sources += node.inputs[2:]
            makers = part.ancestry(sources)
            if history and not any(one.writes[0] in history.touched for one in (node, *makers)):
                continue
            for name in (*sources, *(name for one in makers for name in one.reads)):
                if (tensor := part.constants.get(name)) and tensor.dims[:1] >= [_MIN_ROWS]:
                    found[name] = tensor
    return iter(found.values())


def _differing_rows(
    theirs: onnx.TensorProto, original: Program, ours: onnx.TensorProto, candidate: Program
) -> Array:
    if ours.data_type == onnx.TensorProto.STRING or not math.prod(ours.dims):
        return np.zeros(0, np.int64)
    row_bits = math.prod(ours.dims[1:]) * ir.DataType(ours.data_type).bitwidth
    chunks = zip(
        tensors.chunks(theirs, original.folder),
        tensors.chunks(ours, candidate.folder),
        strict=True,
    )
    rows = [np.zeros(0, np.int64)]
    for number, (first, second) in enumerate(chunks):
        if first != second:
            at = np.flatnonzero(np.frombuffer(first, np.uint8) != np.frombuffer(second, np.uint8))
            rows.append(np.unique((at + number * tensors.CHUNK_BYTES) * 8 // row_bits))
    return np.unique(np.concatenate(rows))


def _reaching(rows: Array, height: int, generator: Generator, base: Sample) -> Iterator[Sample]:
    """Put the rows in each input that indexes such a table; failing that, they are positions."""
    indices = [
        name
        for name, usage in generator.usages.items()
        if usage.role == Role.INDEX and usage.rows == height and isinstance(base[name], np.ndarray)
    ]
    for name in indices:
        spread = rows[np.linspace(0, len(rows) - 1, base[name].size).astype(np.int64)]
        yield {**base, name: spread.reshape(base[name].shape).astype(base[name].dtype)}
    length = min(int(rows[0]) + _POSITION_OFFSET, height)
    if not indices and length <= _MAX_POSITION and (sample := generator.long(length)):
        yield sample
