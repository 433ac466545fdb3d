"""Recurrent layers in numpy, with each product rounded as dynamic int8 rounds it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from onnx_ir import Node

from qpasses.graph.operators import attribute, input_at, operand, operator
from qpasses.graph.sizes import static_size
from qpasses.rewrite import Array, Const
from qpasses_rules.quantize.layers import float_constant
from qpasses_rules.quantize.schemes import DynamicInt8
from qpasses_rules.quantize.weights import Codes, per_column

W, R, BIAS, LENGTHS, INITIAL_H, INITIAL_C, PEEPHOLES = range(1, 8)
_RUNS_BACKWARD = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_ACTIVATIONS = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"], "RNN": ["tanh"]}
_product = DynamicInt8().reference


@dataclass(frozen=True)
class Recurrence:
    """An LSTM, GRU or RNN with stored weights and its usual functions."""

    node: Node

    @classmethod
    def of(cls, node: Node) -> Recurrence | None:
        usual = _ACTIVATIONS.get(operator(node))
        if usual is None or any(
            attribute(node, name) for name in ("clip", "input_forget", "layout")
        ):
            return None
        stated = [name.lower() for name in attribute(node, "activations", usual)]
        if stated not in (usual, usual * 2) or input_at(node, PEEPHOLES):
            return None
        if node.op_type != "LSTM" and input_at(node, LENGTHS):
            return None
        weights = [float_constant(operand(node, position)) for position in (W, R)]
        return cls(node) if all(w and np.isfinite(w.array).all() for w in weights) else None

    @property
    def runs_backward(self) -> list[bool]:
        """For each direction."""
        return _RUNS_BACKWARD[attribute(self.node, "direction")]

    def size(self, position: int, axis: int) -> int:
        return static_size(operand(self.node, position), axis) or 0

    def rounded(self, position: int, saturates: bool) -> list[Codes]:
        """Give a weight for each direction, with a column for each gate of each unit."""
        weight = Const.of(operand(self.node, position))
        assert weight is not None
        return [per_column(matrix.T, saturates) for matrix in weight.array]


@dataclass(frozen=True)
class Cell:
    """One direction of a layer."""

    kind: str
    resets_after: bool
    is_backward: bool
    w: Codes
    r: Codes

    def run(self, x: Array, given: Mapping[int, Array]) -> tuple[Array, Array, Array]:
        """Give every hidden state, the last one, and the last cell state."""
        zeros = np.zeros((x.shape[1], len(self.r.codes)), np.float32)
        hidden, cell = given.get(INITIAL_H, zeros), given.get(INITIAL_C, zeros)
        w_bias, r_bias = np.split(given.get(BIAS, np.zeros(2 * self.r.codes.shape[1], "f")), 2)
        lengths, steps = given.get(LENGTHS, np.full(x.shape[1], len(x))), np.arange(len(x))[:, None]
        # As in onnxruntime, which rounds all rows of a step alike: every sequence starts at once.
        order = np.where(self.is_backward & (steps < lengths), lengths - 1 - steps, steps)[
            ..., None
        ]
        x = np.take_along_axis(x, order, 0)[: lengths.max(initial=0)]
        history, lasts = np.zeros((len(steps), *zeros.shape), np.float32), np.stack([zeros, zeros])
        for step, projected in enumerate(_product(x, self.w) + w_bias):
            hidden, cell = self._step(projected, hidden, cell, r_bias)
            history[step] = hidden = hidden * (step < lengths[:, None])
            lasts = np.where(step + 1 == lengths[:, None], [hidden, cell], lasts)
        return np.take_along_axis(history, order, 0), lasts[0], lasts[1]

    def _step(self, x: Array, hidden: Array, cell: Array, bias: Array) -> tuple[Array, Array]:
        recurrent = _product(hidden, self.r) + bias
        if self.kind == "RNN":
            return np.tanh(x + recurrent), cell
        if self.kind == "LSTM":
            *gates, update = np.split(x + recurrent, 4, axis=1)
            enter, show, remain = map(_sigmoid, gates)
            cell = remain * cell + enter * np.tanh(update)
            return show * np.tanh(cell), cell
        remain, reset, _ = np.split(_sigmoid(x + recurrent), 3, axis=1)
        last = slice(-hidden.shape[1], None)
        if self.resets_after:
            recalled = reset * recurrent[:, last]
        else:
            recalled = (_product(reset * hidden, self.r) + bias)[:, last]
        return (1 - remain) * np.tanh(x[:, last] + recalled) + remain * hidden, cell


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))
