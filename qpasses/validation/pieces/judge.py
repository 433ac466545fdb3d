"""Hold one piece to its class."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import onnx

from qpasses.base.arrays import Array, epsilon, is_float
from qpasses.metrics import tolerances
from qpasses.metrics.elements import Difference, compare, gap
from qpasses.ops import Trait
from qpasses.runtime import tensors
from qpasses.runtime.executor import Executor, Values
from qpasses.runtime.messages import RunFailure
from qpasses.runtime.program import Node, Program
from qpasses.validation.alignment.pairs import Alignment, Piece
from qpasses.validation.alignment.structure import (
    is_step,
    mixes_after_rounding,
    quantizes,
    requantizes,
    sums_products,
    writes_codes,
)
from qpasses.validation.alignment.trace import Trace
from qpasses.validation.history import Statement
from qpasses.validation.numerics import Numerics
from qpasses.validation.pieces import nudging

_MAX_SUMS = 16
"""In a larger region the sums are not nudged one by one, which takes a session each."""


@dataclass(frozen=True)
class Judge:
    alignment: Alignment
    trace: Trace
    """Gives the original's values on the samples that the piece ran on."""
    executor: Executor

    def difference(self, piece: Piece, expected: list[Any], actual: list[Any]) -> Difference:
        """Compare a piece with its match, and look again at each sample that is beyond rounding.

        The values may be held by the child. They are fetched only for that second look.
        """
        if fault := _type_fault(expected[0], actual[0]):
            return Difference.incomparable(fault)
        rounding = self.rounding(piece, expected[0])
        # onnxruntime rounds to half precision only where a piece ends, so there no rule is exact.
        is_exact = piece.numerics == Numerics.EXACT and rounding <= tolerances.FLOAT32
        runtime = self.trace.executor.runtime
        difference = runtime.call(compare, expected, actual, 0 if is_exact else rounding)
        if is_exact or difference.within:
            return difference
        is_rounding = partial(self._is_rounding, piece, rounding)
        expected, actual = runtime.fetch([expected, actual])
        if self.trace.program.outermost.halves:
            expected = from_rounded_inputs(piece, self.alignment, self.trace) or expected
            expected = list(map(_unless_overflowed, expected, actual))
            difference = compare(expected, actual, rounding)
        return _second_look(difference, expected, actual, rounding, is_rounding)

    def stated_difference(self, piece: Piece, operands: Values, actual: list[Any]) -> Difference:
        """Compare a lossy piece with its rule's own statement of what it computes."""
        statement = piece.statement
        assert statement is not None
        rows = [[operands[name][at] for name in statement.operands] for at in range(len(actual))]
        rounding = self.rounding(piece, actual[0])

        def is_rounding(sample: int, wanted: Array, got: Array) -> bool:
            moved = (nudging.trials_of(one, tolerances.ROUNDING_NUDGE) for one in rows[sample])
            trials = [_evaluate(statement, row) for row in zip(*moved, strict=True)]
            return bool(trials) and nudging.is_within_response(
                wanted, got, trials, rounding, _channels(piece.nodes)
            )

        expected = [_evaluate(statement, row) for row in rows]
        difference = compare(expected, actual, rounding)
        return _second_look(difference, expected, actual, rounding, is_rounding)

    def rounding(self, piece: Piece, result: Any) -> float:
        """Give the tolerance of the piece's coarsest type, among those that the original has."""
        halves, stated = self.trace.program.outermost.halves, set[int]()
        is_double = getattr(result, "dtype", None) == np.float64
        if halves or is_double:
            stated = self._types(piece, self.alignment.region(piece), self.trace.program, result)
            if is_double and stated.isdisjoint((*tensors.HALVES, onnx.TensorProto.FLOAT)):
                return tolerances.FLOAT64
            stated = halves & (
                stated | self._types(piece, piece.nodes, self.executor.program, result)
            )
        if any(node.op in self.executor.runtime.backend.half_precision for node in piece.nodes):
            stated.add(onnx.TensorProto.FLOAT16)
        ulps = (tolerances.HALF_ULPS * epsilon(tensors.numpy_type(one)) for one in stated)
        return max(ulps, default=tolerances.FLOAT32)

    def _types(
        self, piece: Piece, nodes: Sequence[Node], program: Program, result: Any
    ) -> set[int]:
        """Collect the types that one side of a piece reads, converts to and gives."""
        constants = (program.constants.get(name) for node in nodes for name in node.reads)
        fed = self.trace.held([self.alignment.matches[name].name for name in piece.inputs])
        arrays = filter(is_float, (result, *(values[0] for values in fed.values())))
        return {
            *(tensor.data_type for tensor in constants if tensor),
            *(node.attribute("to") for node in nodes if node.op == "Cast"),
            *map(tensors.element_type, arrays),
        }

    def _is_rounding(
        self, piece: Piece, rounding: float, sample: int, wanted: Array, got: Array
    ) -> bool:
        """Tell whether nudging the original's floats moves its result as far as the candidate's."""
        region, program = self.alignment.region(piece), self.trace.program
        steps = [node for node in region if is_step(node) and not requantizes(node, program)]
        depth = max(nudging.in_series(region, steps).values(), default=math.inf)
        is_random = any(node.definition.has(Trait.RANDOM) for node in region)
        if depth > tolerances.MAX_STEPS_IN_SERIES or is_random:
            return False
        feeds = {name: one[sample] for name, one in self.trace.get(program.leaves(region)).items()}

        def trials(widening: float = 1, steps_only: bool = False) -> list[Array]:
            windows = self._windows(piece, region, feeds, widening)
            amount = tolerances.SAME_INPUT_NUDGE if steps else tolerances.ROUNDING_NUDGE
            if steps_only:
                windows, amount = {node: windows[node] for node in steps if node in windows}, 0
            run, result = self.trace.executor, piece.match.name
            found = nudging.responses(run, region, feeds, result, windows, amount)
            return [one for one in piece.match.transformed(found) if one.shape == wanted.shape]

        def beyond(found: Sequence[Array]) -> int:
            return nudging.beyond_boundaries(wanted, got, found, rounding)

        spreads = mixes_after_rounding(region, program)
        try:
            if steps and not spreads:
                found = trials(steps_only=True)  # The quickest look, which nearly always serves.
                if not beyond(found):
                    return True
                found += trials()
                if not (count := beyond(found)):
                    return True
                if count <= math.ceil(tolerances.TAIL_SHARE * wanted.size):
                    # A smaller nudge too: a larger one may tip a dynamic zero point the other way.
                    found += trials(1 / tolerances.TAIL_FACTOR, steps_only=True)
                    return not beyond(found) or not beyond(found + trials(tolerances.TAIL_FACTOR))
                # After a step that only handles sizes or masks, a sum may cancel all the same.
                if any(map(quantizes, region)) or not is_float(wanted):
                    return False
            found = trials()
        except RunFailure:
            return False
        channels = _channels(region) if spreads else None
        return bool(found) and nudging.is_within_response(wanted, got, found, rounding, channels)

    def _windows(
        self, piece: Piece, region: list[Node], inputs: Container[str], widening: float
    ) -> dict[Node, float]:
        """Say how near its boundaries the input of each step may lie and round either way."""
        is_coarse = any(node.op == "QLinearSoftmax" for node in (*region, *piece.nodes))
        has_few_layers = sum(map(sums_products, region)) <= _MAX_SUMS
        windows = {}
        for at, node in enumerate(region):
            is_last = quantizes(node) and not mixes_after_rounding(region[at:], self.trace.program)
            if not is_step(node):
                if node.op in ("Add", "Sub") and len(region) <= _MAX_SUMS:
                    windows[node] = tolerances.SUM_NUDGE
                elif sums_products(node) and node.input(0) not in inputs and has_few_layers:
                    windows[node] = tolerances.SAME_INPUT_NUDGE
            elif is_last and is_coarse:
                windows[node] = tolerances.COARSE_NUDGE
            elif is_last and piece.numerics >= Numerics.ONE_STEP:
                windows[node] = widening * tolerances.ONE_STEP_NUDGE
            elif node.input(0) not in inputs or (node.definition.quantized and writes_codes(node)):
                windows[node] = widening * tolerances.ROUNDING_NUDGE
            elif quantizes(node):
                windows[node] = tolerances.SAME_INPUT_NUDGE
        return windows


def from_rounded_inputs(piece: Piece, alignment: Alignment, trace: Trace) -> list[Any] | None:
    """Run the original's side on the very values that the piece got.

    Inside a run, onnxruntime keeps halves as floats. They round and overflow only as inputs.
    """
    region, name = alignment.region(piece), piece.match.name
    with suppress(RunFailure):
        if leaves := trace.get(trace.program.leaves(region)):
            return piece.match.transformed(trace.executor.run(region, leaves, [name])[name])
    return None


def _second_look(
    difference: Difference,
    expected: list[Any],
    actual: list[Any],
    rounding: float,
    is_rounding: Callable[[int, Array, Array], bool],
) -> Difference:
    """Excuse a difference if in each sample it is no more than the original's own rounding."""
    if difference.within or difference.fault or not math.isfinite(difference.largest):
        return difference
    for sample, (wanted, got) in enumerate(zip(expected, actual, strict=True)):
        if not compare([wanted], [got], rounding).within and not (
            isinstance(wanted, np.ndarray)
            and _is_not_erased(wanted, got)
            and is_rounding(sample, wanted, got)
        ):
            return difference
    return replace(difference, within=True, is_excused=True)


def _unless_overflowed(wanted: Any, got: Any) -> Any:
    """Take the candidate's number where a half has become infinite, and rightly so."""
    if not (is_float(wanted) and is_float(got) and wanted.shape == got.shape):
        return wanted
    with np.errstate(over="ignore"):
        return np.where(np.isinf(wanted) & (got.astype(np.float16) == wanted), got, wanted)


def _is_not_erased(wanted: Array, got: Array) -> bool:
    """However touchy the original, zeros do not pass for a tensor of many numbers."""
    return bool(got.any() or np.count_nonzero(gap(wanted, got)) <= max(wanted.size // 2, 4))


def _channels(nodes: Sequence[Node]) -> int:
    return 1 if any(node.definition.has(Trait.CONVOLUTION) for node in nodes) else -1


def _evaluate(statement: Statement, operands: Sequence[Any]) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(statement.compute(*operands))


def _type_fault(expected: Any, actual: Any) -> str:
    if hasattr(expected, "dtype") and hasattr(actual, "dtype"):
        theirs, ours = tensors.element_type(expected), tensors.element_type(actual)
        if theirs != ours:
            return f"has type {ours.name.lower()} instead of {theirs.name.lower()}"
    return ""
