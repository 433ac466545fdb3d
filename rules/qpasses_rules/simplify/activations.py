"""GELU and HardSwish, written out as arithmetic."""

from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import attribute
from qpasses.rewrite import ROUNDING, Builder, Const, Pattern, either, require, rule
from qpasses_rules.common.gelu import GELU_PATTERNS, Gate, require_gelu
from qpasses_rules.common.numbers import once, scalar, times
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


def _hard_swish(op: Pattern, x: Pattern) -> Pattern:
    ramp = once(op.Clip(x + scalar(3), scalar(0), scalar(6)))
    return either(times(x * ramp, 1 / 6), x * times(ramp, 1 / 6))


@rule(_hard_swish, numerics=ROUNDING)
def fuse_clipped_hard_swish(b: Builder, x: Value) -> Value:
    """Replace `x * Clip(x + 3, 0, 6) / 6` by HardSwish, from opset 14 on."""
    require(x.dtype == DataType.FLOAT and keeps_shape(b, x), "it is not float32 of the same shape")
    return b.HardSwish(x)
