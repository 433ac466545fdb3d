"""Constant factors that a kernel nearby can apply for nothing, such as those of smoothing."""

from onnx_ir import Node, Value

from qpasses.graph.operators import input_at, operand
from qpasses.graph.sizes import rank
from qpasses.graph.structure import is_read_once
from qpasses.ops import MICROSOFT
from qpasses.rewrite import ROUNDING, Builder, Const, Pattern, either, require, rule
from qpasses_rules.targets.onnxruntime.kernels.projections import Projection, is_mild

_SCALE, _BIAS = 2, 6
_UNFIT = "the factor has another shape, or could take a scale out of its range"


def _normalized(op: Pattern, x: Pattern, gain: Pattern, square: Pattern) -> Pattern:
    return either(x / op.Sqrt(square) * gain, op.RMSNormalization(x, gain), name="scaled")


@rule(
    lambda op, x, gain, square, factor: _normalized(op, x, gain, square) * factor, numerics=ROUNDING
)
def factor_into_rms_norm(b: Builder, gain: Const, factor: Const, scaled: Node) -> Value:
    """Fold a constant factor per element into the gain of an RMS normalization."""
    is_alone = len(scaled.outputs) == 1 and is_read_once(scaled.outputs[0])
    require(is_alone, "the normalization has other readers")
    require(is_mild(factor) and factor.shape == gain.shape, _UNFIT)
    return b.like(
        scaled, *(gain.array * factor.array if v is gain.value else v for v in scaled.inputs)
    )


@rule(lambda op, gate, up, factor: op.Mul(gate, up, _outputs=["gated"]) * factor, numerics=ROUNDING)
def factor_past_gate(b: Builder, gate: Value, up: Projection, factor: Const, gated: Value) -> Value:
    """Fold a factor that follows a gate into the fused integer matmul that is gated."""
    require(is_read_once(gated), "the gated product has other readers")
    require(is_mild(factor) and up.channels.fit(factor.value), _UNFIT)
    return b.Mul(gate, b.Mul(up.value, factor))


def _product(op: Pattern, x: Pattern, y: Pattern) -> Pattern:
    return op.MatMulIntegerToFloat(
        x, y, _domain=MICROSOFT, _allow_other_inputs=True, _outputs=["product"]
    )


@rule(
    lambda op, x, y, factor: _product(op, x, y) * factor,
    lambda op, x, y, factor: _product(op, x, y) / factor,
    numerics=ROUNDING,
)
def factor_into_scores(b: Builder, y: Value, factor: Const, product: Node) -> Value:
    """Fold the scale of attention's scores into the integer product of queries and keys."""
    is_plain = (rank(y) or 0) > 2 and not input_at(product, _BIAS)
    require(is_plain and is_read_once(product.outputs[0]), "it is no lone product of activations")
    require(is_mild(factor) and not factor.shape, _UNFIT)
    scale = b.like_root(operand(product, _SCALE), factor)
    return b.like(product, *product.inputs[:_SCALE], scale, *product.inputs[_SCALE + 1 :])
