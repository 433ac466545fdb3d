"""Recognise a GELU that is written out as arithmetic."""

from math import pi, sqrt

from onnx_ir import DataType, Value

from qpasses.graph.sizes import dims
from qpasses.rewrite import Builder, Const, Pattern, SubPattern, either, require
from qpasses_rules.common.numbers import is_number, once, scalar, times
from qpasses_rules.common.shapes import keeps_shape


class Gate(SubPattern):
    """`1 + erf(x / sqrt(2))`, or its approximation by tanh: twice what GELU multiplies x by."""

    x: Value
    tanh: Value | None

    @staticmethod
    def pattern(op: Pattern, x: Pattern) -> Pattern:
        cube = either(op.Pow(x, scalar(3)), x * x * x)
        tanh = op.Tanh(times(x + times(cube, 0.044715), sqrt(2 / pi)), _outputs=["tanh"])
        return once(scalar(1) + either(op.Erf(times(x, sqrt(0.5))), tanh))

    @property
    def approximate(self) -> str:
        """Give the value of Gelu's attribute of this name."""
        return "tanh" if self.tanh else "none"


GELU_PATTERNS = (
    lambda op, x, gate, half: x * gate * half,
    lambda op, x, gate, half: x * half * gate,
    lambda op, x, gate, half: gate * half * x,
)
"""For a rule with the parameters of `require_gelu`."""


def require_gelu(b: Builder, x: Value, gate: Gate, half: Const) -> None:
    """Decline unless a match of `GELU_PATTERNS` is GELU of `x`."""
    require(gate.x is x and is_number(half.value, 0.5), "it is not x times half of its gate")
    require(x.dtype in (DataType.FLOAT, DataType.FLOAT16), "runtimes have no kernel for the type")
    fits = not half.shape if dims(x) is None else keeps_shape(b, x)
    require(fits, "the constant may broadcast the operand")
