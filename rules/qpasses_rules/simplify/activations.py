"""GELU and HardSwish, written out as arithmetic."""

from dataclasses import dataclass
from math import pi, sqrt
from typing import Self

from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import attribute, operand, producer
from qpasses.graph.structure import use_count
from qpasses.rewrite import ROUNDING, Builder, Const, require, rule
from qpasses_rules.simplify.no_ops import keeps_shape
from qpasses_rules.simplify.numbers import is_number, without

_CUBIC = 0.044715


@dataclass(frozen=True)
class Gate:
    """`1 + erf(x / sqrt(2))`, or its approximation by tanh: twice what GELU multiplies x by."""

    value: Value
    x: Value
    approximate: str
    """As the attribute of Gelu has it."""

    @classmethod
    def of(cls, value: Value) -> Self | None:
        sum_ = producer(value, "Add")
        if sum_ is None or use_count(value) > 1:
            return None
        if not any(producer(term, "Erf", "Tanh") for term in sum_.inputs):
            return None
        if (curve := producer(without(value, "Add", 1), "Erf", "Tanh")) is None:
            return None
        if curve.op_type == "Erf":
            x = without(operand(curve), "Mul", sqrt(0.5))
        else:
            x = _cubic_base(without(operand(curve), "Mul", sqrt(2 / pi)))
        return None if x is None else cls(value, x, "none" if curve.op_type == "Erf" else "tanh")


def _cubic_base(value: Value | None) -> Value | None:
    """`x`, if the value is `x + 0.044715 * x ** 3`."""
    sum_ = producer(value, "Add")
    for x, term in (sum_.inputs, sum_.inputs[::-1]) if sum_ else ():
        if _factors(without(term, "Mul", _CUBIC), x) == 3:
            return x
    return None


def _factors(value: Value | None, x: Value | None, depth: int = 2) -> int:
    """How many times `x` is multiplied together to give the value, up to 4; 0 if it is not."""
    if power := producer(value, "Pow"):
        return 3 if power.inputs[0] is x and is_number(power.inputs[1], 3) else 0
    if value is x or not depth or (product := producer(value, "Mul")) is None:
        return int(value is x)
    counts = [_factors(one, x, depth - 1) for one in product.inputs]
    return sum(counts) if all(counts) else 0


GELU_PATTERNS = (
    lambda op, x, gate, half: op.Mul(op.Mul(x, gate), half),
    lambda op, x, gate, half: op.Mul(op.Mul(x, half), gate),
    lambda op, x, gate, half: op.Mul(op.Mul(gate, half), x),
)
"""For a rule with the parameters of `require_gelu`."""


def require_gelu(b: Builder, x: Value, gate: Gate, half: Const) -> None:
    """Decline unless a match of `GELU_PATTERNS` is GELU of `x`."""
    require(gate.x is x and is_number(half.value, 0.5), "it is not x times half of its gate")
    require(x.dtype in (DataType.FLOAT, DataType.FLOAT16), "runtimes have no kernel for the type")
    require(keeps_shape(b, x) or not half.shape, "the constant may broadcast the operand")


@rule(GELU_PATTERNS, numerics=ROUNDING)
def fuse_gelu(b: Builder, x: Value, gate: Gate, half: Const) -> Value:
    """Replace the arithmetic of a GELU, exact or by tanh, by the operator, from opset 20 on."""
    require_gelu(b, x, gate, half)
    return b.Gelu(x, approximate=None if gate.approximate == "none" else gate.approximate)


@rule(lambda op, x: op.Mul(x, op.HardSigmoid(x, _outputs=["gate"])), numerics=ROUNDING)
def fuse_hard_swish(b: Builder, x: Value, gate: Node) -> Value:
    """Replace `x * HardSigmoid(x)` with a slope of a sixth by HardSwish, from opset 14 on."""
    sixth = abs(attribute(gate, "alpha") * 6 - 1) < 1e-6
    require(sixth and attribute(gate, "beta") == 0.5, "the gate has another slope or offset")
    return b.HardSwish(x)


@dataclass(frozen=True)
class Ramp:
    """`Clip(x + 3, 0, 6)`: six times what HardSwish multiplies x by."""

    value: Value
    x: Value

    @classmethod
    def of(cls, value: Value) -> Self | None:
        clip = producer(value, "Clip")
        if clip is None or use_count(value) > 1 or len(clip.inputs) < 3:
            return None
        x = without(operand(clip), "Add", 3)
        bounded = is_number(clip.inputs[1], 0) and is_number(clip.inputs[2], 6)
        return cls(value, x) if x is not None and bounded else None


@rule(
    lambda op, x, ramp, six: op.Div(op.Mul(x, ramp), six),
    lambda op, x, ramp, six: op.Mul(op.Div(ramp, six), x),
    numerics=ROUNDING,
)
def fuse_clipped_hard_swish(b: Builder, x: Value, ramp: Ramp, six: Const) -> Value:
    """Replace `x * Clip(x + 3, 0, 6) / 6` by HardSwish, from opset 14 on."""
    require(ramp.x is x and is_number(six.value, 6), "it is not x times a sixth of its ramp")
    require(x.dtype == DataType.FLOAT and keeps_shape(b, x), "it is not float32 of the same shape")
    return b.HardSwish(x)
