"""Observe values on the samples. The graph itself reduces them, so little leaves the runtime."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from math import ceil

import numpy as np
import onnx_ir as ir

from qpasses.base import progress
from qpasses.base.arrays import Array
from qpasses.base.options import Options
from qpasses.graph.inference.engine import Inference
from qpasses.graph.names import Names
from qpasses.graph.sizes import dims, rank, static_size
from qpasses.graph.structure import defined_in, graphs, subgraphs, walk
from qpasses.model.normalize import to_ir
from qpasses.model.stored import StoredModel, read
from qpasses.quantization import unseen
from qpasses.quantization.problem import Statistics, Tap
from qpasses.quantization.trials import deployed_runs
from qpasses.rewrite.builder import Builder, Operand
from qpasses.runtime.client import Runtime
from qpasses.runtime.copies import program_of
from qpasses.runtime.messages import Sample

_LEAST_ROWS, _MOST_ROWS, _MOST_PEAKS = 256, 2048, 64
_PEAK, _LOW, _HIGH, _COUNT = _EXTRA_ROWS = range(-4, 0)
"""A tap gives its picked rows, and then these."""
_LEAST_ROOM = 96 << 20
_EARLIER = 2 / 3
_GOLDEN = (5**0.5 - 1) / 2
_FLOAT = ir.DataType.FLOAT


def calibrate(
    stored: StoredModel,
    taps: Sequence[Tap],
    measured: Sequence[ir.Value],
    samples: Sequence[Sample],
    runtime: Runtime,
) -> tuple[dict[Tap, Statistics], dict[ir.Value, list[int]]]:
    """Give the statistics of the taps, and the shapes of `measured` in the first sample.

    The rows that are kept take a third as much room as the model, or `_LEAST_ROOM`.
    A tap whose range is set by an input that never varies is left out. One on the way to a
    detector's scores has its extremes widened, for the objects that the samples lack.
    """
    kept = max(stored.size // 3, _LEAST_ROOM) // (4 * sum(tap.channels for tap in taps) + 1)
    kept = min(max(kept, _LEAST_ROWS), _MOST_ROWS)
    picked, stride = max(kept // len(samples), 1), ceil(len(samples) / kept)
    model = to_ir(stored)
    unfit = unseen.set_by_fixed_inputs(model.graph, _fixed_inputs(samples) if taps else {})
    scores = {
        Tap(logits, -1, 1): way for logits, way in unseen.detection_logits(model.graph).items()
    }
    tapped, taps = _Tapped(model, picked), [tap for tap in taps if tap.value.name not in unfit]
    outputs = {tap: name for tap in (*taps, *scores) if (name := tapped.summary(tap))}
    # Add one Shape node for each distinct symbolic shape, since each stands in the way of fusions.
    inferred = {value: _shape_or_self(value) for value in measured}
    examples = {shape: value for value, shape in reversed(inferred.items())}
    counters = {shape: tapped.shape(value) for shape, value in examples.items()}
    tallies = {tap: _Tally(np.empty((kept, tap.channels), np.float32), picked) for tap in outputs}
    shapes: dict[ir.Value, list[int]] = {}
    # Multiples of the golden ratio spread evenly, and fall in step with no image's width.
    feeds = (
        {**sample, tapped.places.name or "": (np.arange(picked) + number * picked) * _GOLDEN % 1}
        for number, sample in enumerate(progress.counted(samples, "calibrating"))
    )
    program = program_of(tapped.stored()).giving([*outputs.values(), *counters.values()])
    for number, results in enumerate(deployed_runs(program, feeds, runtime)):
        shapes = shapes or {v: results[counters[inferred[v]]].tolist() for v in measured}
        for tap, name in outputs.items():
            tallies[tap].add(results[name], keeps_rows=number % stride == 0)
            if number + 1 == int(_EARLIER * len(samples)):
                tallies[tap].earlier = tallies[tap].extremes, tallies[tap].peaks
    seen = {tap: tally.statistics() for tap, tally in tallies.items() if tally.runs}
    heads = [
        (seen.pop(tap), tallies[tap].positive_runs, way)
        for tap, way in scores.items()
        if tap in seen
    ]
    for tap in seen:
        name = tap.value.name
        rooms = (
            unseen.headroom(logits, runs, way[name]) for logits, runs, way in heads if name in way
        )
        if (room := max(rooms, default=1)) > 1:
            seen[tap] = unseen.widened(seen[tap], room)
    return seen, shapes


def _fixed_inputs(samples: Sequence[Sample]) -> dict[str, Array]:
    fixed = {name: x for name, x in samples[0].items() if isinstance(x, np.ndarray) and x.size}
    for sample in samples:
        fixed = {name: x for name, x in fixed.items() if np.array_equal(x, sample.get(name, ()))}
        if not fixed:
            break
    return fixed


def _shape_or_self(value: ir.Value) -> Hashable:
    shape = dims(value)
    return value if shape is None else tuple(map(str, shape))


@dataclass
class _Tally:
    rows: Array
    picked: int
    filled: int = 0
    runs: int = 0
    positive_runs: int = 0
    count: float = 0.0
    peaks: list[Array] = field(default_factory=list)
    extremes: Array | None = None
    earlier: tuple[Array | None, Sequence[Array]] = None, ()

    def add(self, summaries: Array, keeps_rows: bool) -> None:
        """Take in one run: a summary for each time that it computed the value."""
        summaries = summaries.reshape(-1, self.picked + len(_EXTRA_ROWS), summaries.shape[-1])
        summaries = summaries[(summaries[:, _COUNT, 0] > 0) & np.isfinite(summaries).all((1, 2))]
        if not len(summaries):
            return
        self.runs += 1
        self.positive_runs += bool(summaries[:, _HIGH].max() > 0)
        self.count += float(summaries[:, _COUNT, 0].sum())
        ends = np.concatenate([summaries[:, _LOW], summaries[:, _HIGH]])
        ends = ends if self.extremes is None else np.concatenate([ends, self.extremes])
        self.extremes = np.stack([ends.min(0), ends.max(0)])
        peaks = [*self.peaks, *(row.copy() for row in summaries[:, _PEAK])]
        self.peaks = sorted(peaks, key=lambda row: -float(row @ row))[:_MOST_PEAKS]
        if keeps_rows or not self.filled:
            room = self.rows[self.filled :][: min(self.picked, int(summaries[:, _COUNT, 0].sum()))]
            turns = np.arange(len(room))
            room[:] = summaries[(turns + self.runs) % len(summaries), turns]
            self.filled += len(room)

    def statistics(self) -> Statistics:
        assert self.extremes is not None
        rows = self.rows[: self.filled]
        low, high = self.extremes
        whole = Statistics(rows, np.stack(self.peaks), low, high, self.count / self.runs)
        (extremes, peaks), early = self.earlier, rows[: int(_EARLIER * len(rows))]
        if extremes is None or not len(early):
            return whole
        low, high = extremes
        return replace(whole, earlier=Statistics(early, np.stack(peaks), low, high, whole.count))


class _NoInference(Inference):
    """The copy has no facts to infer from, and its new nodes need none."""

    def infer(self, node: ir.Node) -> bool:
        return False


class _Tapped:
    """A copy of the model, which gains an output for each thing that is asked of it."""

    def __init__(self, model: ir.Model, picked: int) -> None:
        self._model, self._picked = model, picked
        self._values = {v.name: v for graph in graphs(model.graph) for v in defined_in(graph)}
        nodes = list(walk(model.graph))
        self._owners = {body: node for node in nodes for body in subgraphs(node)}
        self._names = Names([*self._values, *(node.name for node in nodes)])
        self.places = ir.val(self._names.fresh("places"), ir.DataType.DOUBLE, [picked])
        """Where among its rows each tap picks, from 0 to 1."""
        model.graph.inputs.append(self.places)

    def stored(self) -> StoredModel:
        return read(self._model)

    def shape(self, value: ir.Value) -> str:
        b = self._builder()
        shape = b.Shape(self._values[value.name])
        return self._output(b, shape, self._model.graph, ir.DataType.INT64).name or ""

    def summary(self, tap: Tap) -> str | None:
        """Name the output that sums the tap up. None if it is where no value can leave."""
        b, value, axes = self._builder(), self._values[tap.value.name], rank(tap.value) or 0
        graph = value.graph
        assert graph is not None
        if not all(owner.op_type in ("If", "Loop", "Scan") for owner in self._around(graph)):
            return None
        if tap.axis >= axes:  # The rank is unknown, as it is for what a Loop carries.
            value, axes = b.Reshape(value, [*[0] * tap.axis, tap.channels, -1]), tap.axis + 2
        if tap.axis not in (-1, axes - 1):
            value = b.Transpose(value, perm=[*(a for a in range(axes) if a != tap.axis), tap.axis])
        summary = self._output(b, _summary(b, value, tap.channels, self.places), graph)
        for owner in self._around(graph):
            summary = self._handed_out(summary, owner, tap.channels)
        return summary.name

    def _around(self, graph: ir.Graph) -> list[ir.Node]:
        owner = self._owners.get(graph)
        return [owner, *self._around(owner.graph)] if owner and owner.graph else []

    def _handed_out(self, inner: ir.Value, owner: ir.Node, channels: int) -> ir.Value:
        """Pass a subgraph's last output on. The other branch of an If says that it saw no row."""
        for other in subgraphs(owner):
            if other is not inner.graph:
                b, shape = self._builder(), [self._picked + len(_EXTRA_ROWS), channels]
                self._output(b, b.Expand(np.float32(0), shape), other)
        for name in ("scan_output_axes", "scan_output_directions"):
            if stated := owner.attributes.get(name):
                owner.attributes[name] = ir.AttrInt64s(name, [*stated.as_ints(), 0])
        owner.resize_outputs(len(owner.outputs) + 1)
        owner.outputs[-1].name = self._names.fresh("summary")
        assert owner.graph is not None
        b = self._builder()
        return self._output(b, b.Reshape(owner.outputs[-1], [-1, channels]), owner.graph)

    def _builder(self) -> Builder:
        return Builder(self._model.graph[0], self._model, self._names, _NoInference(), Options())

    def _output(
        self, b: Builder, value: ir.Value, graph: ir.Graph, dtype: ir.DataType = _FLOAT
    ) -> ir.Value:
        for constant in b.constants:
            graph.register_initializer(constant)
        graph.extend(b.nodes)
        graph.outputs.append(value)
        value.dtype = dtype
        return value


def _summary(b: Builder, x: ir.Value, channels: int, places: ir.Value) -> ir.Value:
    rows = b.Reshape(b.Cast(x, to=_FLOAT), [-1, channels])
    rows = _finite(b, rows) if channels > 1 else rows  # Single numbers are too slow to sift.
    count = b.Gather(b.Shape(rows), [0])
    picks = b.Cast(b.Mul(places, b.Cast(count, to=ir.DataType.DOUBLE)), to=ir.DataType.INT64)
    peak: Operand = [0]
    if channels > 1:
        spans = b.Sub(*(f(rows, axes=[1], keepdims=0) for f in (b.ReduceMax, b.ReduceMin)))
        peak = b.ArgMax(b.Pad(spans, [0, 1]))
    # An empty tensor has no row to pick, and gives zeros instead.
    wanted = [(static_size(places, 0) or 0) + 1]
    present = b.Mul(b.Min(count, [1]), wanted)
    picked = b.Gather(rows, b.Slice(b.Concat(picks, peak, axis=0), [0], present))
    picked = b.Pad(picked, b.Concat([0, 0], b.Sub(wanted, present), [0], axis=0))
    low, high = b.ReduceMin(rows, axes=[0]), b.ReduceMax(rows, axes=[0])
    return b.Concat(picked, low, high, b.Expand(b.Cast(count, to=_FLOAT), [1, channels]), axis=0)


def _finite(b: Builder, rows: ir.Value) -> ir.Value:
    """Leave out the rows with a NaN or an infinity, such as those that a later mask discards."""
    sums = b.ReduceSum(rows, axes=[1], keepdims=0)
    is_finite = b.Equal(b.Sub(sums, sums), np.float32(0))
    return b.Gather(rows, b.Reshape(b.NonZero(is_finite), [-1]))
