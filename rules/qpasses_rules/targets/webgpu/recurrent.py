"""DynamicQuantizeLSTM as the float LSTM that the provider has a kernel for."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from onnx_ir import DataType, Value

from qpasses.graph.operators import attribute, named_input
from qpasses.ops import MICROSOFT
from qpasses.rewrite import LOSSY, Array, Builder, Const, any_of, known, require, rule
from qpasses_rules.lowering.operands import centered

_OPTIONAL = ("B", "sequence_lens", "initial_h", "initial_c")
_OTHER_CELLS = ("activation_alpha", "activation_beta", "clip", "input_forget")
_USUAL_ACTIVATIONS = ["sigmoid", "tanh", "tanh"]


@rule(any_of(f"{MICROSOFT}.DynamicQuantizeLSTM"), numerics=LOSSY)
def drop_lstm_quantizers(b: Builder, x: Value) -> Sequence[Value]:
    """Replace DynamicQuantizeLSTM by an LSTM, which quantizes neither its input nor its state.

    The weights keep their codes, and are dequantized at load.
    """
    activations = [name.lower() for name in attribute(b.root, "activations", ())]
    is_usual = activations == _USUAL_ACTIVATIONS * (len(activations) // 3)
    is_plain = not named_input(b.root, "P") and not any(attribute(b.root, n) for n in _OTHER_CELLS)
    require(is_usual and is_plain, "it has peepholes, a clip or other gates")
    stored = [_stored(b, name) for name in ("W", "R")]
    optional = {name: named_input(b.root, name) for name in _OPTIONAL}
    given = {name: value for name, value in optional.items() if value is not None}
    direction = attribute(b.root, "direction", "forward")
    for output in range(len(b.root.outputs)):
        stated = partial(_stated, output, direction, stored, [*given])
        b.state(stated, x, *given.values(), output=output)
    weights = (b.Transpose(_dequantized(b, *parts), perm=[0, 2, 1]) for parts in stored)
    sizes = {"direction": direction, "hidden_size": attribute(b.root, "hidden_size")}
    return b.multi("LSTM", len(b.root.outputs), x, *weights, *optional.values(), **sizes)


def _stored(b: Builder, weight: str) -> list[Array]:
    """Give the codes, scale and zero point, each with the axes of direction, input and gate."""
    parts = (Const.of(named_input(b.root, weight + part)) for part in ("", "_scale", "_zero_point"))
    codes, *parameters = (known(part, "a weight is not constant").array for part in parts)
    return [codes, *(parameter.reshape(len(codes), 1, -1) for parameter in parameters)]


def _dequantized(b: Builder, codes: Array, scale: Array, zero_point: Array) -> Value:
    return b.Mul(centered(b, b.constant(codes), b.constant(zero_point), DataType.FLOAT), scale)


def _stated(
    output: int, direction: str, stored: list[list[Array]], names: list[str], x: Array, *rest: Array
) -> Array:
    """Compute one output of the LSTM in numpy, for validation."""
    given, (steps, batch, _) = dict(zip(names, rest, strict=True)), x.shape
    w, r = ((codes.astype(float) - zero_point) * scale for codes, scale, zero_point in stored)
    lengths, zeros = given.get("sequence_lens", np.full(batch, steps)), np.zeros((batch, len(r[0])))
    history, last = np.zeros((steps, len(w), *zeros.shape)), []
    for at in range(len(w)):
        bias = given["B"][at].reshape(2, -1).sum(0) if "B" in given else 0
        h, c = (given[name][at] if name in given else zeros for name in ("initial_h", "initial_c"))
        h, c = (np.where(lengths[:, None] > 0, state, 0) for state in (h, c))
        for step in range(steps)[:: -1 if at or direction == "reverse" else 1]:
            *gates, candidate = np.split(x[step] @ w[at] + h @ r[at] + bias, 4, axis=1)
            enter, emit, remain = (1 / (1 + np.exp(-gate)) for gate in gates)
            is_live = step < lengths[:, None]
            c = np.where(is_live, remain * c + enter * np.tanh(candidate), c)
            h = np.where(is_live, emit * np.tanh(c), h)
            history[step, at] = h * is_live
        last.append((h, c))
    return np.asarray([history, *zip(*last, strict=True)][output], x.dtype)
