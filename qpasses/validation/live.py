"""Live inputs for pieces, in place of those that the samples happen to give.

A channel that a Relu zeroes, or a clamp that no value reaches, shows nothing on the samples. So the
results of the original's layers are replaced by noise, and each piece is also run on what the
original makes of that. Noise goes in no later than a layer, because rules may rely on the rest:
that a Relu's result is not negative, that a mask is a mask, that two tensors have one shape.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import onnx_ir as ir

from qpasses.execution import tensors
from qpasses.execution.executor import Values
from qpasses.execution.program import Node, Program
from qpasses.graph.constants import Array
from qpasses.graph.elementwise import COMPARISONS
from qpasses.ops import Role, Trait
from qpasses.runtime.messages import RunFailure
from qpasses.samples.roles import usage_of
from qpasses.validation.difference import energy, real
from qpasses.validation.plan import Piece, Plan
from qpasses.validation.structure import CLAMPS, MEASURES, is_layer
from qpasses.validation.trace import Trace

_AFFINE = frozenset({"Add", "Cast", "Div", "Mul", "Reshape", "Sub", "Sum", "Transpose"})
_SUMMING_CODES = ("ConvInteger", "MatMulInteger")
_SIZED_BY_DATA = frozenset({"Compress", "If", "Loop", "NonMaxSuppression", "NonZero", "Unique"})
_ENOUGH_ELEMENTS, _MAX_SAMPLES = 4096, 16
_LARGE_ELEMENTS = 1 << 17
"""Larger tensors are drawn anew only if a channel is dead, or the piece has a threshold."""
_WIDE = 8
_MAX_THRESHOLD = 1e6
"""Beyond this a constant is a mask, or stands for infinity."""
_EXP_OVERFLOWS = 89.0
_POOL = 65_521


class Live:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._program = plan, plan.sides.original
        self._noisy = self._free_values()
        self._sources: dict[str, frozenset[str]] = {}
        """For each value, the nearest noisy ones that it is computed from."""
        for node in self._program.nodes:
            read = () if node.op in MEASURES else node.reads
            sources = frozenset().union(*map(self._behind, read))
            self._sources.update(dict.fromkeys(node.writes, sources))

    def suits(self, piece: Piece) -> bool:
        """Tell whether noise reaches both sides of the piece alike."""
        if piece.statement or any(node.bodies for node in piece.nodes):
            return False
        ours = frozenset().union(*map(self._behind, self._origins(piece)))
        theirs = self._sources.get(piece.match.name, frozenset())
        # The candidate may do without a value only if it could not have worked that one out.
        unread = (self._sources.get(name) for name in theirs - ours)
        return bool(ours) and ours <= theirs and all(one and one.isdisjoint(ours) for one in unread)

    def needs(self, pieces: Sequence[Piece]) -> list[str]:
        """List the original's values that live ones are made from."""
        return self._prelude(pieces)[1]

    def trace(
        self, pieces: Sequence[Piece], values: Values
    ) -> tuple[list[Piece], Trace, Values] | None:
        """Draw noise like the first sample of `values`.

        Give the pieces that it is for, the values that they read, and what each should give.
        """
        thresholds = {piece: list(self._thresholds(piece)) for piece in pieces}
        pieces = [one for one in pieces if thresholds[one] or self._is_cheap_or_dead(one, values)]
        if not pieces:
            return None
        nodes, leaves = self._prelude(pieces)
        marks = np.array(sorted({mark for piece in pieces for mark in thresholds[piece]}))
        size = sum(np.size(values[name][0]) for name in leaves if name in self._noisy)
        count = min(max(4 if marks.size else 2, _ENOUGH_ELEMENTS // max(size, 1)), _MAX_SAMPLES)
        # A threshold may lie behind a layer, so one sample is scaled up to carry results past it.
        reach = min(_spread(values[piece.match.name][0]) for piece in pieces)
        gain = min(float(np.abs(marks).max(initial=0)) / reach, _MAX_THRESHOLD)
        feeds = {
            name: [_noise(name, values[name][0], at, marks, gain) for at in range(count)]
            if name in self._noisy
            else values[name][:1] * count
            for name in leaves
        }
        executor = replace(self._plan.sides.trace.executor, count=count)
        origins = [name for piece in pieces for name in self._origins(piece) if name not in feeds]
        results = [piece.match.name for piece in pieces]
        try:
            computed = executor.run(nodes, feeds, dict.fromkeys([*origins, *results]))
        except RunFailure:
            return None
        return pieces, Trace(executor, computed | feeds), {name: computed[name] for name in results}

    def fair_samples(self, piece: Piece, trace: Trace) -> list[int]:
        """List the samples on which a difference would count.

        Noise may lead to NaN, which rules need not keep. And attention adds a large number where
        another form of it leaves a key out, which the wide samples would outweigh.
        """
        region = self._plan.region(piece)
        leaves = trace.get(self._program.leaves(region))
        inner = trace.executor.run(
            region, leaves, [name for node in region for name in node.writes]
        )
        names = " ".join(node.op for node in region)
        attends = "Attention" in names or ("Softmax" in names and len(region) > 1)
        return [
            at
            for at in range(0, trace.executor.count, 2 if attends else 1)
            if not any(_is_undefined(values[at]) for values in (leaves | inner).values())
        ]

    def _behind(self, name: str) -> frozenset[str]:
        return frozenset([name]) if name in self._noisy else self._sources.get(name, frozenset())

    def _origins(self, piece: Piece) -> list[str]:
        return [self._plan.matches[name].name for name in piece.inputs]

    def _prelude(self, pieces: Sequence[Piece]) -> tuple[list[Node], list[str]]:
        """Give the original's nodes from the noise to the pieces' results, and what they read."""

        def is_leaf(name: str) -> bool:
            return name in self._noisy or not self._sources.get(name)

        origins = [name for piece in pieces for name in self._origins(piece)]
        wanted = [*(name for name in origins if not is_leaf(name)), *(p.match.name for p in pieces)]
        nodes = self._program.ancestry(wanted, is_leaf)
        read = dict.fromkeys([*origins, *(name for node in nodes for name in node.reads)])
        return nodes, [name for name in read if is_leaf(name) and name not in self._program.static]

    def _free_values(self) -> set[str]:
        """Find the matched values that could hold any numbers, as far as a rule can know."""
        program, feeds = self._program, self._plan.sides.trace.feeds
        free = {
            name
            for name, values in feeds.items()
            if tensors.is_float(values[0]) and not tensors.is_code(values[0]) and not program.outer
            if usage_of(name, program, True).role in (Role.DATA, Role.FACTOR, Role.QUANTIZED)
        }
        matched = {match.name for match in self._plan.matches.values()}
        sums: set[str] = set()
        for node in (node for node in program.nodes if node.writes[0] not in program.static):
            data = program.leaves([node])
            # A layer that sums codes has its result only once a Mul has scaled the sums.
            reads_sums = not sums.isdisjoint(data)
            if node.op in _SUMMING_CODES or (reads_sums and node.op in ("Add", "Cast")):
                sums.add(node.writes[0])
            is_sum = node.op in ("Add", "Sum") and len(data) > 1
            sources = [program.producers.get(name) for name in data]
            is_residual = is_sum and all(one and one.op == "DequantizeLinear" for one in sources)
            # An affine step is free only in place of a layer that the candidate no longer shows.
            follows = (
                not free.isdisjoint(data)
                if is_sum
                else len(data) == 1 and data[0] in free - matched
            )
            if (
                is_layer(node)
                or "Norm" in node.op
                or is_residual
                or (reads_sums and node.op == "Mul")
                or (node.op in _AFFINE and follows)
            ):
                free.add(node.writes[0])
        return (free & matched) - _deciding_sizes(program)

    def _thresholds(self, piece: Piece) -> Iterator[float]:
        """Give the numbers at which either side of the piece changes its behaviour."""
        sides = (piece.nodes, self._plan.sides.candidate), (self._plan.region(piece), self._program)
        if {"Exp"} & {node.op for node in piece.nodes} - {node.op for node in sides[1][0]}:
            yield _EXP_OVERFLOWS
        for nodes, program in sides:
            for node in (
                node for node in nodes if node.op in (*CLAMPS, *COMPARISONS, "ThresholdedRelu")
            ):
                stored = (program.constants.get(name) for name in node.inputs)
                scalars = [
                    tensors.load(t, program.folder) for t in stored if t and math.prod(t.dims) == 1
                ]
                numbers = [one.f for one in node.proto.attribute]
                numbers += (float(one.item()) for one in scalars if tensors.is_float(one))
                yield from (number for number in numbers if 0 < abs(number) < _MAX_THRESHOLD)

    def _is_cheap_or_dead(self, piece: Piece, values: Values) -> bool:
        arrays = [values[name][0] for name in (*self._origins(piece), piece.match.name)]
        large = [
            one for one in arrays if isinstance(one, np.ndarray) and one.size > _LARGE_ELEMENTS
        ]
        return not large or any(map(_has_dead_channel, large))


def _deciding_sizes(program: Program) -> set[str]:
    """Find the values whose numbers decide some size, which must stay as it is in the sample."""
    deciding: set[str] = set()
    for node in reversed(program.nodes):
        roles = node.definition.role_positions
        if node.op in _SIZED_BY_DATA or node.op == "Slice":
            deciding.update(node.inputs[node.op == "Slice" :])
        deciding.update(node.input(at) for at, role in roles.items() if role == Role.COUNT)
        if node.definition.has(Trait.RANDOM) or node.op == "Range":
            deciding.update(node.reads)
        if node.op not in MEASURES and not deciding.isdisjoint(node.writes):
            deciding.update(node.reads)
    return deciding


def _has_dead_channel(array: Array) -> bool:
    """Channels are on the second axis of an image, and otherwise on the last."""
    is_image = array.ndim == 4
    rows = (
        array[0].reshape(array.shape[1], -1).T if is_image else array.reshape(-1, array.shape[-1])
    )
    suspects = rows[:, (rows[0] == rows[-1]) & (rows[0] == rows[len(rows) // 2])]
    return bool((suspects == suspects[0]).all(axis=0).any())


def _is_undefined(value: Any) -> bool:
    return tensors.is_float(value) and not (real(value) < np.inf).all()


def _noise(name: str, like: Any, sample: int, thresholds: Array, gain: float) -> Any:
    """Even samples have the spread of `like`. Odd ones are wide, and lie about the thresholds."""
    is_code = tensors.is_code(like) and not tensors.is_float(like)
    if not is_code and (not tensors.is_float(like) or tensors.is_code(like) or not like.size):
        return like
    start = zlib.crc32(f"{name} {sample}".encode()) % _POOL
    normal, uniform = (np.roll(pool, start)[: like.size] for pool in _pools())
    if is_code:
        dtype = ir.DataType.from_numpy(like.dtype)
        drawn = np.floor(dtype.min + uniform * (dtype.max - dtype.min + 1))
    else:
        drawn = normal * _spread(like)
        if sample % 4 == 3 and gain > 1:
            drawn = drawn * gain
        elif sample % 2:
            drawn = drawn * _WIDE ** (3 * uniform - 2)
            if thresholds.size:
                near = thresholds[(uniform * _POOL).astype(int) % thresholds.size] * (1 + normal)
                drawn = np.where(uniform < 0.3, near, drawn)
    with np.errstate(over="ignore"):
        return np.resize(drawn.astype(like.dtype), like.shape)


def _spread(value: Any) -> float:
    """Give the root mean square of a float tensor; 1 if that is 0, a mask's, or not to be had."""
    if not tensors.is_float(value) or not value.size:
        return 1.0
    some = np.nan_to_num(real(value.flat[:_POOL]), posinf=0, neginf=0)
    spread = math.sqrt(energy(some) / some.size)
    return spread if 0 < spread < _MAX_THRESHOLD else 1.0


@cache
def _pools() -> tuple[Array, Array]:
    """Drawing millions of numbers would take longer than the piece. The length is a prime."""
    rng = np.random.default_rng(0)
    return rng.standard_normal(_POOL, np.float32), rng.random(_POOL, np.float32)
