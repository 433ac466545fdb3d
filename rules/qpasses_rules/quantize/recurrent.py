"""LSTM layers, whose input and hidden state onnxruntime can quantize as it goes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from onnx_ir import Node, Value

from qpasses.graph.operators import attribute, input_at, operand, operator
from qpasses.graph.structure import use_count
from qpasses.ops import MICROSOFT
from qpasses.planning.problem import PLAN, Choice, Site, Tap, name_of_result
from qpasses.rewrite import LOSSY, Array, Builder, Const, any_of, known, require, rule
from qpasses_rules.quantize.costs import Costs
from qpasses_rules.quantize.forms import DYNAMIC
from qpasses_rules.quantize.layers import UNPLANNED, float_constant, planned
from qpasses_rules.quantize.recipes import Intake
from qpasses_rules.quantize.weights import Codes, per_column

_W, _R, _BIAS, _LENGTHS, _INITIAL_H, _INITIAL_C, _PEEPHOLES = range(1, 8)
_RUNS_BACKWARD = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_UNUSUAL = ("activations", "clip", "input_forget", "layout")
_LARGEST_CODE, _USUAL_CODE = 255, 176
_GATE_PASSES = 4


class LstmRecipe:
    @classmethod
    def parse(cls, _: Mapping[str, Any]) -> LstmRecipe:
        return cls()


@rule(any_of("LSTM"), numerics=LOSSY, when=PLAN)
def quantize_lstm(b: Builder, x: Value) -> Value:
    """Turn an LSTM into DynamicQuantizeLSTM with int8 weights, as `quantize` has planned."""
    known(planned(b, LstmRecipe), UNPLANNED)
    require(_is_plain(b.root), UNPLANNED)
    w, r = (_rounded(b.root, position) for position in (_W, _R))
    direction, size = attribute(b.root, "direction"), len(r[0].codes)
    others = {at: v for at in (_BIAS, _INITIAL_H, _INITIAL_C) if (v := input_at(b.root, at))}

    def result(x: Array, *arrays: Array) -> Array:
        given, zeros = dict(zip(others, arrays, strict=True)), np.zeros((2, x.shape[1], size), "f")
        biases = given.get(_BIAS, np.zeros((2, 8 * size), "f")).reshape(-1, 2, 4 * size).sum(1)
        states = given.get(_INITIAL_H, zeros), given.get(_INITIAL_C, zeros)
        runs = zip(_RUNS_BACKWARD[direction], w, r, biases, *states, strict=False)
        return np.stack([_one_direction(x, *run) for run in runs], axis=1)

    b.state(result, x, *others.values())
    codes = [np.stack([matrix.codes for matrix in weight]) for weight in (w, r)]
    scales = [np.concatenate([matrix.scales for matrix in weight]) for weight in (w, r)]
    zero = np.zeros(scales[0].shape, np.int8)
    return b.op(
        f"{MICROSOFT}.DynamicQuantizeLSTM",
        *(x, *codes, *(others.get(at) for at in range(_BIAS, _PEEPHOLES + 1))),
        *(scales[0], zero, scales[1], zero),
        direction=direction,
        hidden_size=size,
    )


def _is_plain(node: Node) -> bool:
    """Tell whether it is an ordinary LSTM of which only the sequence of hidden states is read."""
    if operator(node) != "LSTM" or any(attribute(node, name) for name in _UNUSUAL):
        return False
    if input_at(node, _LENGTHS) or input_at(node, _PEEPHOLES):
        return False
    weights = [float_constant(operand(node, position)) for position in (_W, _R)]
    is_stored = all(weight and np.isfinite(weight.array).all() for weight in weights)
    return is_stored and not any(map(use_count, node.outputs[1:]))


def _weight(node: Node, position: int) -> Const:
    weight = Const.of(operand(node, position))
    assert weight is not None
    return weight


def _rounded(node: Node, position: int) -> list[Codes]:
    weight = _weight(node, position).array
    largest, usual = (np.full(weight.shape[2], code, "f") for code in (_LARGEST_CODE, _USUAL_CODE))
    return [per_column(matrix.T, (largest, usual)) for matrix in weight]


def _one_direction(
    x: Array, is_backward: bool, w: Codes, r: Codes, bias: Array, hidden: Array, cell: Array
) -> Array:
    product, order = Intake(DYNAMIC).product, slice(None, None, -1 if is_backward else 1)
    history = np.empty((len(x), *hidden.shape), np.float32)
    for step, projected in enumerate((product(x, w) + bias)[order]):
        *gates, update = np.split(projected + product(hidden, r), 4, axis=1)
        enter, show, remain = (1 / (1 + np.exp(-gate)) for gate in gates)
        cell = remain * cell + enter * np.tanh(update)
        history[step] = hidden = show * np.tanh(cell)
    return history[order]


def find(nodes: Iterable[Node]) -> dict[Node, Tap]:
    layers = filter(_is_plain, nodes)
    return {node: Tap(operand(node), -1, _weight(node, _W).shape[2]) for node in layers}


def lstm_site(node: Node, tap: Tap, costs: Costs) -> Site | None:
    if (seen := costs.seen.statistics.get(tap)) is None:
        return None
    directions, columns, size = _weight(node, _R).shape
    gates = seen.count * columns * _GATE_PASSES * costs.rates.element
    in_float, in_codes = (
        directions * (gates + costs.product(seen.count, tap.channels, columns, form))
        + directions * seen.count * costs.step(size, columns, in_codes=form is not None)
        for form in (None, DYNAMIC)
    )
    choice = Choice(str(DYNAMIC), in_codes, 1, {name_of_result(node): LstmRecipe()})
    return Site([node.name or ""], in_float, [choice], choice) if in_codes < in_float else None
