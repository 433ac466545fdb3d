"""DynamicQuantizeLSTM, which no LSTM on dequantized weights matches: it quantizes every step."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType, Value

from qpasses.graph.operators import attribute, input_at, operand
from qpasses.ops import MICROSOFT
from qpasses.rewrite import ROUNDING, Builder, Const, any_of, lowering, require
from qpasses_rules.common.biases import plus

FLOAT = DataType.FLOAT
_X, _W, _R, _BIAS, _LENGTHS, _INITIAL_H, _INITIAL_C, _PEEPHOLES, _W_SCALE, _, _R_SCALE = range(11)
_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_ACTIVATIONS = {"sigmoid": "Sigmoid", "tanh": "Tanh", "relu": "Relu"}


@lowering(any_of(f"{MICROSOFT}.DynamicQuantizeLSTM"), numerics=ROUNDING)
def lower_dynamic_quantize_lstm(b: Builder, x: Value) -> Sequence[Value]:
    """DynamicQuantizeLSTM is a Scan of LSTM cells whose products are DynamicQuantizeMatMul.

    The input is quantized once for the whole sequence, and the hidden state afresh at each step.
    The cell adds in the kernel's order, since one rounding could change a code of the next step.
    """
    lengths = input_at(b.root, _LENGTHS)
    if lengths is not None:  # Steps past the longest sequence have no part in the input's range.
        longest = b.Cast(b.ReduceMax(lengths), to=DataType.INT64)
        x = b.Slice(x, [0], b.Where(b.Less(longest, 1), 1, longest))
    directions = enumerate(_REVERSED[attribute(b.root, "direction", "forward")])
    runs = [_Direction(b, index, backward, lengths).run(x) for index, backward in directions]
    history, hidden, cell = (
        b.Concat(*(b.Unsqueeze(part, axes=[axis]) for part in parts), axis=axis)
        for axis, parts in zip((1, 0, 0), zip(*runs, strict=True), strict=True)
    )
    if lengths is not None:
        missing = b.Gather(b.Sub(b.Shape(operand(b.root)), b.Shape(x)), [0])
        history = b.Pad(history, b.Concat([0] * 4, missing, [0] * 3, axis=0))
    return history, hidden, cell


@dataclass(frozen=True)
class _Direction:
    b: Builder
    index: int
    backward: bool
    lengths: Value | None

    def run(self, x: Value) -> tuple[Value, Value, Value]:
        """Every hidden state, the last one, and the last cell state."""
        b, projected = self.b, self._product(x, _W, _W_SCALE)
        states = [self._initial(position, x) for position in (_INITIAL_H, _INITIAL_C)]
        if self.lengths is None:
            body = b.subgraph(self._step, *states, b.Gather(projected, 0))
            order = [int(self.backward)]
            hidden, cell, history = b.multi(
                "Scan",
                3,
                *states,
                projected,
                body=body,
                num_scan_inputs=1,
                scan_input_directions=order,
                scan_output_directions=order,
            )
            # Shape inference does not see through a Scan.
            shape = b.Concat(b.Gather(b.Shape(x), [0, 1]), [self._size], axis=0)
            return b.Reshape(history, shape, allowzero=1 if b.opset >= 14 else None), hidden, cell
        steps = b.Range(0, b.Gather(b.Shape(x), 0), 1)
        lengths = b.Cast(self.lengths, to=DataType.INT64)
        live = b.Less(b.Reshape(steps, [-1, 1, 1]), b.Reshape(lengths, [-1, 1]))
        # A sequence with no steps ends in zeros, not in its initial state.
        last = [b.Where(b.Gather(live, 0), state, 0.0) for state in states]
        scanned = [self._in_order(projected, lengths), live]
        rows = [b.Gather(sequence, 0) for sequence in scanned]
        body = b.subgraph(self._masked_step, states[0], *last, *rows)
        _, hidden, cell, history = b.multi(
            "Scan", 4, states[0], *last, *scanned, body=body, num_scan_inputs=2
        )
        return self._in_order(history, lengths), hidden, cell

    def _in_order(self, sequence: Value, lengths: Value) -> Value:
        return self.b.ReverseSequence(sequence, lengths) if self.backward else sequence

    def _step(self, hidden: Value, cell: Value, projected: Value) -> Sequence[Value]:
        hidden, cell = self._cell(hidden, cell, projected)
        return hidden, cell, self.b.Identity(hidden)

    def _masked_step(
        self, hidden: Value, last_hidden: Value, cell: Value, projected: Value, live: Value
    ) -> Sequence[Value]:
        """A sequence that has ended keeps its last states, and shows zeros.

        Its row still shares a quantizer with the others: as those zeros, if they are an output.
        """
        b = self.b
        new_hidden, new_cell = self._cell(hidden, cell, projected)
        shown = b.Where(live, new_hidden, 0.0)
        kept = b.Where(live, new_hidden, last_hidden), b.Where(live, new_cell, cell)
        carried = shown if b.root.outputs[0].name else b.Identity(kept[0])
        return carried, *kept, b.Identity(shown)

    def _cell(self, hidden: Value, cell: Value, projected: Value) -> tuple[Value, Value]:
        b, (gate, squash, emit) = self.b, self._activations()
        sums = b.Add(projected, self._product(hidden, _R, _R_SCALE))
        i, o, f, c = b.multi("Split", 4, sums, split=[self._size] * 4, axis=1)
        enter = b.op(gate, self._gate_input(i, 0, cell))
        if attribute(b.root, "input_forget"):
            remain = b.Sub(1.0, enter)
        else:
            remain = b.op(gate, self._gate_input(f, 2, cell))
        candidate = b.op(squash, self._gate_input(c, 3, None))
        cell = b.Add(b.Mul(cell, remain), b.Mul(enter, candidate))
        return b.Mul(b.op(emit, cell), b.op(gate, self._gate_input(o, 1, cell))), cell

    def _gate_input(self, sums: Value, gate: int, cell: Value | None) -> Value:
        b = self.b
        if cell is not None and (peephole := self._share(_PEEPHOLES, gate)) is not None:
            sums = b.Add(sums, b.Mul(cell, peephole))
        if (bias := self._share(_BIAS, gate)) is not None:
            sums = b.Add(sums, plus(b, bias, self._share(_BIAS, gate + 4)))
        limit = attribute(b.root, "clip")
        return sums if limit is None else b.Clip(sums, min=-limit, max=limit)

    def _product(self, x: Value, weight: int, scale: int) -> Value:
        parts = (self._own(position) for position in (weight, scale, scale + 1))
        return self.b.op(f"{MICROSOFT}.DynamicQuantizeMatMul", x, *parts)

    def _initial(self, position: int, x: Value) -> Value:
        if (given := self._own(position)) is not None:
            return given
        b = self.b
        shape = b.Concat(b.Gather(b.Shape(x), [1]), [self._size], axis=0)
        return b.ConstantOfShape(shape, value=ir.tensor(np.zeros(1, np.float32)))

    def _own(self, position: int) -> Value | None:
        """This direction's part of an input."""
        both = input_at(self.b.root, position)
        if constant := Const.of(both):
            return self.b.constant(constant.array[self.index])
        return both and self.b.Gather(both, self.index)

    def _share(self, position: int, gate: int) -> Value | None:
        """One gate's part of the bias or the peepholes."""
        start, gates = gate * self._size, self._own(position)
        if constant := Const.of(gates):
            return self.b.constant(constant.array[start : start + self._size])
        return gates and self.b.Slice(gates, [start], [start + self._size])

    def _activations(self) -> list[str]:
        names = attribute(self.b.root, "activations", ["sigmoid", "tanh", "tanh"] * 2)
        own = [name.lower() for name in names[3 * self.index : 3 * self.index + 3]]
        require(set(own) <= set(_ACTIVATIONS), "an activation is not Sigmoid, Tanh or Relu")
        return [_ACTIVATIONS[name] for name in own]

    @property
    def _size(self) -> int:
        size: int = attribute(self.b.root, "hidden_size")
        return size
