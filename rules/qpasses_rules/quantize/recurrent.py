"""Recurrent layers, whose input and hidden state onnxruntime can quantize as it goes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import attribute, input_at, operand
from qpasses.ops import MICROSOFT
from qpasses.quantization.problem import PLAN, Choice, Site, Tap, name_of_result
from qpasses.rewrite import LOSSY, Array, Builder, any_of, known, rule
from qpasses_rules.quantize.cells import (
    BIAS,
    INITIAL_C,
    INITIAL_H,
    LENGTHS,
    PEEPHOLES,
    Cell,
    R,
    Recurrence,
    W,
)
from qpasses_rules.quantize.costs import Costs
from qpasses_rules.quantize.layers import UNPLANNED, planned
from qpasses_rules.quantize.machine import Machine
from qpasses_rules.quantize.schemes.dynamic import DYNAMIC_MATMUL, DynamicInt8
from qpasses_rules.quantize.weights import Codes

_GATE_PASSES, _SCAN_NODES = 4, 25
"""A step of a Scan takes about as long as this many nodes."""


@dataclass(frozen=True)
class RecurrentRecipe:
    saturates: bool = True

    @classmethod
    def parse(cls, _: Mapping[str, Any]) -> RecurrentRecipe:
        return cls()


@rule(any_of("LSTM"), numerics=LOSSY, when=PLAN)
def quantize_lstm(b: Builder, x: Value) -> Sequence[Value]:
    """Turn an LSTM into DynamicQuantizeLSTM with int8 weights, as `quantize` has planned."""
    cells = _stated_cells(b, x)
    weights = [cell.w for cell in cells], [cell.r for cell in cells]
    codes = [np.stack([matrix.codes for matrix in weight]) for weight in weights]
    scales = [np.concatenate([matrix.scales for matrix in weight]) for weight in weights]
    zero = np.zeros(scales[0].shape, np.int8)
    return b.multi(
        f"{MICROSOFT}.DynamicQuantizeLSTM",
        len(b.root.outputs),
        *(x, *codes, *(input_at(b.root, at) for at in range(BIAS, PEEPHOLES + 1))),
        *(scales[0], zero, scales[1], zero),
        direction=attribute(b.root, "direction"),
        hidden_size=len(cells[0].r.codes),
    )


@rule(any_of("GRU", "RNN"), numerics=LOSSY, when=PLAN)
def quantize_steps(b: Builder, x: Value) -> Sequence[Value]:
    """Turn a GRU or RNN into a Scan over int8 matmuls, as `quantize` has planned."""
    cells, length = _stated_cells(b, x), b.Gather(b.Shape(x), [0])
    # A Scan must take a step, so an empty sequence gets one, whose results are dropped.
    has_steps = b.Min(length, [1])
    x = b.Pad(x, b.Concat([0, 0, 0], b.Sub([1], has_steps), [0, 0], axis=0))
    runs = [_scanned(b, x, cell, side) for side, cell in enumerate(cells)]
    history = b.Concat(*(b.Unsqueeze(states, axes=[1]) for _, states in runs), axis=1)
    last = b.Concat(*(b.Unsqueeze(state, axes=[0]) for state, _ in runs), axis=0)
    history, last = b.Slice(history, [0], length), b.Mul(last, b.Cast(has_steps, to=DataType.FLOAT))
    return [history, last][: len(b.root.outputs)]


def _stated_cells(b: Builder, x: Value) -> list[Cell]:
    """Round the root's weights, and state what each of its outputs is to hold."""
    saturates = known(planned(b, RecurrentRecipe), UNPLANNED).saturates
    layer = known(Recurrence.of(b.root), UNPLANNED)
    resets_after = bool(attribute(b.root, "linear_before_reset"))
    sides = zip(
        layer.runs_backward, layer.rounded(W, saturates), layer.rounded(R, saturates), strict=True
    )
    cells = [Cell(b.root.op_type, resets_after, *side) for side in sides]
    others = {at: v for at in range(BIAS, INITIAL_C + 1) if (v := input_at(b.root, at))}

    def result(output: int, x: Array, *arrays: Array) -> Array:
        runs = (
            cell.run(
                x,
                {at: a if at == LENGTHS else a[side] for at, a in zip(others, arrays, strict=True)},
            )
            for side, cell in enumerate(cells)
        )
        return np.stack([run[output] for run in runs], axis=0 if output else 1)

    for output, value in enumerate(b.root.outputs):
        if value.name:
            b.state(partial(result, output), x, *others.values(), output=output)
    return cells


def _scanned(b: Builder, x: Value, cell: Cell, side: int) -> Sequence[Value]:
    """Give the last hidden state of one direction, and all of them."""
    size, bias, first = len(cell.r.codes), input_at(b.root, BIAS), input_at(b.root, INITIAL_H)
    w_bias, r_bias = (
        b.multi("Split", 2, b.Gather(bias, side), split=[cell.r.codes.shape[1]] * 2)
        if bias
        else (None, None)
    )
    if first:
        hidden = b.Gather(first, side)
    else:
        hidden = b.Expand(np.float32(0), b.Concat(b.Gather(b.Shape(x), [1]), [size], axis=0))

    def product(x: Value, weight: Codes, bias: Value | None, part: slice = slice(None)) -> Value:
        start, stop, _ = part.indices(weight.codes.shape[1])
        own = bias and b.Slice(bias, [start], [stop])
        return b.op(DYNAMIC_MATMUL, x, weight.codes[:, part], weight.scales[0, part], None, own)

    def step(hidden: Value, *inputs: Value) -> list[Value]:
        if cell.kind == "RNN":
            new = b.Tanh(b.Add(inputs[0], product(hidden, cell.r, r_bias)))
        else:
            gates = b.Sigmoid(b.Add(inputs[0], product(hidden, cell.r, r_bias, parts[0])))
            remain, reset = b.multi("Split", 2, gates, axis=1, split=[size, size])
            if cell.resets_after:
                recalled = b.Mul(reset, product(hidden, cell.r, r_bias, parts[1]))
            else:
                recalled = product(b.Mul(reset, hidden), cell.r, r_bias, parts[1])
            update = b.Tanh(b.Add(inputs[1], recalled))
            new = b.Add(update, b.Mul(remain, b.Sub(hidden, update)))
        return [new, b.Identity(new)]

    parts = [slice(None)] if cell.kind == "RNN" else [slice(2 * size), slice(2 * size, None)]
    projected = [product(x, cell.w, w_bias, part) for part in parts]
    body = b.subgraph(step, hidden, *(b.Gather(each, 0) for each in projected))
    return b.multi(
        "Scan", 2, hidden, *projected, body=body, num_scan_inputs=len(parts),
        scan_input_directions=[int(cell.is_backward)] * len(parts),
        scan_output_directions=[int(cell.is_backward)],
    )  # fmt: skip


def _find(nodes: Iterable[Node], machine: Machine) -> dict[Recurrence, Tap]:
    return {
        layer: Tap(operand(layer.node), -1, layer.size(W, 2))
        for layer in filter(None, map(Recurrence.of, nodes))
        if (quantize_lstm if layer.node.op_type == "LSTM" else quantize_steps) in machine.rules
    }


def taps(nodes: Iterable[Node], machine: Machine) -> Iterable[Tap]:
    return _find(nodes, machine).values()


def sites(nodes: Iterable[Node], machine: Machine, costs: Costs) -> Iterator[Site | None]:
    return (_site(*layer, machine, costs) for layer in _find(nodes, machine).items())


def _site(layer: Recurrence, tap: Tap, machine: Machine, costs: Costs) -> Site | None:
    if (seen := costs.seen.statistics.get(tap)) is None:
        return None
    node, (directions, columns, size) = layer.node, (layer.size(R, axis) for axis in range(3))
    gates = seen.count * columns * _GATE_PASSES * costs.rates.element
    in_float, in_codes = (
        directions * (gates + product(seen.count, tap.channels, columns))
        + directions * seen.count * costs.step(size, columns, is_integer)
        for product, is_integer in ((costs.float_product, False), (costs.int8_product, True))
    )
    if node.op_type != "LSTM":
        in_codes += directions * seen.count * _SCAN_NODES * costs.rates.node
    choice = Choice(
        DynamicInt8.kind, in_codes, 1, {name_of_result(node): RecurrentRecipe(machine.saturates)}
    )
    return Site([node.name or ""], in_float, [choice], choice) if in_codes < in_float else None
