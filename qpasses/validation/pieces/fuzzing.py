"""Fuzzed inputs for pieces, in place of those that the samples happen to give.

A channel that a Relu zeroes, or a clamp that no value reaches, shows nothing on the samples. So the
model's inputs and the results of its layers are replaced by noise, and each piece is also run on
what the original makes of that. Noise goes in no later than a layer, because rules may rely on the
rest: that a Relu's result is not negative, that a mask is a mask, that two tensors have one shape.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from qpasses.base.arrays import Array, is_code, is_float, is_real, real
from qpasses.graph.elementwise import BROADCASTING, COMPARISONS, UNARY
from qpasses.metrics import tolerances
from qpasses.metrics.elements import compare, gap, local_scale
from qpasses.ops import Role, Trait
from qpasses.runtime.executor import Values
from qpasses.runtime.installed import has_sturdy_kernels
from qpasses.runtime.messages import RunFailure
from qpasses.runtime.program import Node, Program
from qpasses.samples.noise import LARGEST, Family, has_dead_channel, spread_of
from qpasses.samples.roles import marks_of, usage_of
from qpasses.validation.alignment.layers import data_readers
from qpasses.validation.alignment.pairs import Alignment, Piece
from qpasses.validation.alignment.structure import CLAMPS, MEASURES, is_step
from qpasses.validation.alignment.trace import Trace
from qpasses.validation.pieces.judge import from_rounded_inputs
from qpasses.validation.pieces.kinds import both_sides, surroundings

_AFFINE = frozenset({"Add", "Cast", "Div", "Mul", "Reshape", "Sub", "Sum", "Transpose"})
_TESTS = frozenset({"IsInf", "IsNaN", *COMPARISONS})
_POINTWISE = frozenset({"Cast", "Clip", "Identity", *UNARY, *BROADCASTING})
_SUMMING_CODES = ("ConvInteger", "MatMulInteger")
_SIZED_BY_DATA = frozenset({"Compress", "If", "Loop", "NonMaxSuppression", "NonZero", "Unique"})
_ENOUGH_ELEMENTS, _MAX_REPEATS = 1024, 4
"""A family is drawn again for smaller tensors, so that each threshold is met from both sides."""
_LARGE_ELEMENTS = 1 << 17
"""Larger tensors are drawn anew only if a channel is dead, or to try a new kind of arithmetic."""
_MAX_DRAWN, _LEAST_FAMILIES = 1 << 21, 2
"""Elements for one piece, which take some 50 ms. Large tensors get the first families alone."""
_CROPPED = 16, 1021
"""The rows and columns of a pointwise piece's noise. No vector register divides a row."""
_EXP_OVERFLOWS = 89.0
_EVERYDAY = (Family.PLAIN, Family.WIDE)
_LARGE_VALUED = (Family.WIDE, Family.PAST_MARKS, Family.HUGE, Family.OFFSET)
_IGNORES_NAN = frozenset({
    "GlobalMaxPool", "HardSigmoid", "HardSwish", "MaxPool", "ReduceMax", "ReduceMin", *CLAMPS,
})  # fmt: skip
"""ONNX does not say what these make of NaN, and onnxruntime's kernels differ."""


class Trial(NamedTuple):
    """Some pieces, with the values that they read and what each should give."""

    pieces: list[Piece]
    trace: Trace
    results: Values
    families: Sequence[Family]
    """Of each of the trace's samples."""


class _Draws(NamedTuple):
    """The noise that a piece gets."""

    families: tuple[Family, ...]
    repeats: int
    is_cropped: bool


class Fuzzer:
    def __init__(self, alignment: Alignment, first_of_kind: Collection[Piece]) -> None:
        self._alignment, self._program = alignment, alignment.sides.original
        self._noisy = self._free_values()
        self._first_of_kind = set(first_of_kind)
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

    def needs(self, piece: Piece) -> list[str]:
        """List the original's values that fuzzed ones are modelled on."""
        return self._prelude([piece])[1]

    def trials(self, pieces: Sequence[Piece], values: Values) -> Iterator[Trial]:
        """Draw noise like the first sample of `values`."""
        groups: dict[_Draws, list[Piece]] = defaultdict(list)
        for piece in pieces:
            groups[self._draws(piece, values)].append(piece)
        for draws, some in groups.items():
            if draws.families:
                yield from self._drawn(some, draws, values)

    def fair(
        self, piece: Piece, trial: Trial, rounding: float, expected: list[Any], actual: list[Any]
    ) -> Iterator[tuple[int, Any, Any]]:
        """Give each sample that differs, with the elements that the original has an answer for.

        Among tiny numbers an error counts only if it would beside numbers of an ordinary size, and
        among other extremes only if it is gross.
        """
        trace, region = trial.trace, self._alignment.region(piece)
        if trace.executor.runtime.call(compare, expected, actual, rounding).within:
            return
        for at, pair in enumerate(zip(expected, actual, strict=True)):
            if trace.executor.runtime.call(compare, [pair[0]], [pair[1]], rounding).within:
                continue
            wanted, got = trace.executor.runtime.fetch(list(pair))
            alone = trace.restarted([at])
            written = [name for node in region for name in node.writes]
            leaves = alone.get(self._program.leaves(region))
            inner = leaves | alone.executor.run(region, leaves, written)
            if any(_is_undefined(node, inner) for node in region):
                continue
            if self._program.outermost.halves:
                (wanted,) = from_rounded_inputs(piece, self._alignment, alone) or [wanted]
            if is_float(wanted) and np.shape(got) == wanted.shape:
                counts = np.isfinite(wanted)
                if rounding and is_real(wanted):
                    least: Array | float = rounding * tolerances.FUNCTION_SCALE
                    if trial.families[at] not in _EVERYDAY:
                        # With an offset on every operand, terms cancel inside a kernel.
                        is_offset = trial.families[at] == Family.OFFSET
                        scale = spread_of(wanted, np.inf) if is_offset else local_scale(wanted)
                        least = np.maximum(least, rounding * tolerances.AT_EXTREMES * scale)
                    counts &= (gap(wanted, got) > least).reshape(wanted.shape)
                got = np.where(counts, got, wanted)
            yield at, wanted, got

    def _draws(self, piece: Piece, values: Values) -> _Draws:
        """Give the piece as much noise as its sizes allow."""
        tensors = [values[name][0] for name in (*self._origins(piece), piece.match.name)]
        nodes, leaves = self._prelude([piece])
        likes = [like.size for like in self._likes(leaves, values).values()] or [1]
        size = max(*likes, *(getattr(tensor, "size", 1) for tensor in tensors))
        if is_cropped := size > _LARGE_ELEMENTS and self._is_pointwise(piece, nodes, values):
            tensors, size = [], _LARGE_ELEMENTS
        families, room = self._families(piece, tensors), _MAX_DRAWN // max(size, 1)
        families = families[: max(room, _LEAST_FAMILIES)]
        repeats = min(_ENOUGH_ELEMENTS // min(likes) + 1, room // _MAX_REPEATS**2, _MAX_REPEATS)
        return _Draws(tuple(families), max(repeats, 1), is_cropped)

    def _is_pointwise(self, piece: Piece, prelude: Sequence[Node], values: Values) -> bool:
        """Tell whether both sides treat every element alike, so that any shape will do."""
        leaves = self._program.leaves(prelude)
        shapes = [like.shape for like in self._likes(leaves, values).values()]
        sides = (prelude, self._program), (piece.nodes, self._alignment.sides.candidate)
        matches = (piece.match, *(self._alignment.matches[name] for name in piece.inputs))
        return (
            len(shapes) == len(leaves)
            and len(set(shapes)) == 1
            and all(match.is_plain for match in matches)
            and all(_is_pointwise(node, program) for nodes, program in sides for node in nodes)
        )

    def _likes(self, leaves: Sequence[str], values: Values) -> dict[str, Any]:
        """Give the values that noise replaces."""
        noisy = {name: values[name][0] for name in leaves if name in self._noisy}
        return {name: like for name, like in noisy.items() if _can_be_drawn(like)}

    def _families(self, piece: Piece, tensors: Sequence[Any]) -> list[Family]:
        """Choose all for the first piece of a kind, and everyday noise for the others."""
        runtime = self._alignment.sides.trace.executor.runtime
        nodes = [node for node, _ in both_sides(piece, self._alignment)]
        if piece in self._first_of_kind and not all(map(_only_moves, nodes)):
            families = [f for f in Family if f != Family.PAST_MARKS or self._marks([piece]).size]
        else:
            large = [t for t in tensors if getattr(t, "size", 1) > _LARGE_ELEMENTS]
            is_worth_it = not large or any(runtime.call(has_dead_channel, t) for t in large)
            families = list(_EVERYDAY) if is_worth_it else []
        names = " ".join(node.op for node in nodes)
        if "Attention" in names or ("Softmax" in names and self._adds_mask(piece)):
            # One form of attention adds a large number where another leaves a key out.
            families = [family for family in families if family not in _LARGE_VALUED]
        elif self._program.outermost.halves:  # Their squares overflow from 256.
            families = [family for family in families if family not in _LARGE_VALUED[2:]]
        if "LayerNorm" in names and not has_sturdy_kernels():
            families = [family for family in families if family in _EVERYDAY]
        return families

    def _adds_mask(self, piece: Piece) -> bool:
        nodes = (node for node, _ in both_sides(piece, self._alignment))
        return any(node.op in ("Add", "Where") for node in nodes)

    def _drawn(self, pieces: list[Piece], how: _Draws, values: Values) -> Iterator[Trial]:
        (nodes, leaves), marks = self._prelude(pieces), self._marks(pieces)
        executor, results = self._alignment.sides.trace.executor, [p.match.name for p in pieces]
        draws = how.families * how.repeats
        reach = min(executor.runtime.call(spread_of, values[name][0]) for name in results)
        gain = min(float(np.abs(marks[np.isfinite(marks)]).max(initial=0)) / reach, LARGEST)
        feeds = {name: values[name][:1] * len(draws) for name in leaves}
        for name, like in self._likes(leaves, values).items():
            spread = executor.runtime.call(spread_of, like)
            like = _cropped(like) if how.is_cropped else like
            feeds[name] = [
                family.like(like, f"{name} {at}", spread, marks, max(gain, 1))
                for at, family in enumerate(draws)
            ]
        origins = [name for piece in pieces for name in self._origins(piece) if name not in feeds]
        executor = replace(executor, count=len(draws))
        try:
            wanted = dict.fromkeys([*origins, *results])
            computed = replace(executor, holds=True).run(nodes, feeds, wanted)
        except RunFailure:  # The original takes no such values, but may take the others.
            for family in how.families if how.families[1:] else ():
                yield from self._drawn(pieces, how._replace(families=(family,)), values)
        else:
            # A second look at a piece may need values that no noise reaches.
            given = self._alignment.sides.trace.feeds.items()
            sample = {name: arrays[:1] * len(draws) for name, arrays in given}
            yield Trial(pieces, Trace(executor, sample | computed | feeds), computed, draws)

    def _behind(self, name: str) -> frozenset[str]:
        return frozenset([name]) if name in self._noisy else self._sources.get(name, frozenset())

    def _origins(self, piece: Piece) -> list[str]:
        return [self._alignment.matches[name].name for name in piece.inputs]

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
        program, feeds = self._program, self._alignment.sides.trace.feeds
        readers = (node for node in program.nodes if node.definition.scale_positions)
        scales = {node.input(at) for node in readers for at in node.definition.scale_positions}
        free = {
            name
            for name, values in feeds.items()
            if is_real(values[0]) and not program.outer
            if usage_of(name, program, True).role <= Role.POSITIVE and name not in scales
        }
        matched = {match.name for match in self._alignment.matches.values()}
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
            # An affine step is free only in place of a layer that the candidate no longer shows,
            # and that nothing else reads: noise would break the tie between the two.
            stands_in = len(data) == 1 and data[0] in free and data[0] not in matched
            stands_in = stands_in and len(data_readers(data[0], program)) == 1
            follows = not free.isdisjoint(data) if is_sum else stands_in
            if (
                node.is_layer
                or "Norm" in node.op
                or is_residual
                or (reads_sums and node.op == "Mul")
                or (node.op in _AFFINE and follows)
            ):
                free.add(node.writes[0])
        return (free & matched) - _deciding_sizes(program)

    def _after_layers(self, piece: Piece) -> set[Node]:
        """Find the replaced nodes that read what a layer among them has made."""
        found, made = set(), set[str]()
        for node in self._alignment.region(piece):
            if not made.isdisjoint(node.reads):
                found.add(node)
            if node in found or node.is_layer:
                made.update(node.writes)
        return found

    def _marks(self, pieces: Sequence[Piece]) -> Array:
        """Collect the numbers at which either side of a piece changes its behaviour."""
        marks: list[float] = []
        for piece in pieces:
            after_layers = self._after_layers(piece)
            for node, program in surroundings(piece, self._alignment):
                # A test for NaN after a layer guards against what that makes, not what it is fed.
                is_guard = program is not self._program or node in after_layers
                marks += (m for m in marks_of(node, program) if np.isfinite(m) or not is_guard)
            region = self._alignment.region(piece)
            if any(n.op == "Exp" for n in piece.nodes) and not any(n.op == "Exp" for n in region):
                marks.append(_EXP_OVERFLOWS)
        return np.sort(
            [*{np.nan if np.isnan(m) else m for m in marks if not LARGEST < abs(m) < np.inf}]
        )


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


def _only_moves(node: Node) -> bool:
    return node.op in MEASURES or node.definition.has(Trait.MOVES_DATA)


def _is_pointwise(node: Node, program: Program) -> bool:
    stored = (program.constants.get(name) for name in node.reads if name in program.static)
    is_plain = node.op in _POINTWISE and not node.proto.domain
    return is_plain and all(tensor and math.prod(tensor.dims) == 1 for tensor in stored)


def _cropped(like: Any) -> Array:
    """Give a stand-in of the same rank and type, with `_CROPPED` for its last sizes."""
    shape = ((1,) * like.ndim + _CROPPED)[-like.ndim :]
    return np.broadcast_to(np.zeros((), like.dtype), shape)


def _can_be_drawn(value: Any) -> bool:
    return (is_real(value) or (is_code(value) and not is_float(value))) and bool(value.size)


def _is_undefined(node: Node, values: Values) -> bool:
    """Tell whether the node reads a value for which ONNX gives it no one result."""
    read = [
        real(values[name][0]) for name in node.reads if name in values and is_float(values[name][0])
    ]
    if node.op == "Cast" and is_step(node) and read:
        limits = ir.DataType(node.attribute("to"))
        return limits.is_integer() and not ((limits.min <= read[0]) & (read[0] <= limits.max)).all()
    terms = [values[name][0] for name in node.inputs if name in values]
    if node.op == "Add" and terms and terms[0].dtype == np.int32:
        # A bias that is quantized at run time fills all its bits if the activation is tiny.
        return bool((np.abs(sum(term.astype(np.int64) for term in terms)) >= 2**31).any())
    if "Normalization" in node.op and read and read[0].any():
        # Of a tensor that a quantizer has saturated, only the rounding of its mean is left.
        return bool(read[0].min() == read[0].max())
    if node.op in _IGNORES_NAN or (is_step(node) and node.op not in _TESTS):
        return any(np.isnan(array).any() for array in read)
    return False
