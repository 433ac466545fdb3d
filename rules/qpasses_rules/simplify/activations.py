"""GELU and HardSwish, written out as arithmetic."""

from dataclasses import dataclass
from typing import Self

from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import attribute, operand, producer
from qpasses.graph.structure import is_read_once
from qpasses.rewrite import ROUNDING, Builder, Const, require, rule
from qpasses_rules.common.gelu import GELU_PATTERNS, Gate, require_gelu
from qpasses_rules.common.numbers import is_number, without
from qpasses_rules.common.shapes import keeps_shape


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
        if clip is None or not is_read_once(value) or len(clip.inputs) < 3:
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
