"""Layer normalizations."""

from collections.abc import Sequence

from onnx_ir import DataType, Value

from qpasses.graph.operators import attribute, input_at, operand
from qpasses.graph.sizes import rank
from qpasses.graph.structure import use_count
from qpasses.ops import MICROSOFT
from qpasses.rewrite import ROUNDING, Builder, any_of, known, lowering
from qpasses_rules.common.biases import plus

FLOAT = DataType.FLOAT
_SKIP, _SKIP_SIMPLIFIED = (
    f"{MICROSOFT}.Skip{kind}LayerNormalization" for kind in ("", "Simplified")
)
_FIRST_OPSET = {"LayerNormalization": 17, "RMSNormalization": 23}


@lowering(
    any_of("LayerNormalization", "SimplifiedLayerNormalization", "RMSNormalization"),
    numerics=ROUNDING,
)
def lower_layer_normalization(b: Builder, x: Value) -> Sequence[Value | None]:
    """LayerNormalization is `(x - mean) / sqrt(variance + epsilon) * scale + bias`.

    The simplified and RMS kinds leave the mean in. onnxruntime writes these at any opset, so the
    lowering needs none in particular. The statistics are float32 at least.
    """
    b.ignore("stash_type")  # The statistics are taken in float32 at least.
    axis, centers = attribute(b.root, "axis", -1), b.root.op_type == "LayerNormalization"
    last = 0 if axis < 0 else known(rank(x), "the rank is unknown")
    normal, mean, deviation = _standardize(
        b, x, range(axis, last), attribute(b.root, "epsilon", 1e-5), centers
    )
    result = _affine(b, normal, operand(b.root, 1), input_at(b.root, 2))
    wants_inverse = len(b.root.outputs) > 1 + centers and use_count(b.root.outputs[-1])
    inverse = b.Reciprocal(deviation) if wants_inverse else None
    return [result, mean, inverse] if centers else [result, inverse]


@lowering(any_of(_SKIP, _SKIP_SIMPLIFIED), numerics=ROUNDING)
def lower_skip_normalization(b: Builder, x: Value) -> Sequence[Value | None]:
    """The Skip normalizations add their first two inputs and a bias, then normalize the sum."""
    centers = b.root.op_type == "SkipLayerNormalization"
    beta, bias = (
        (input_at(b.root, 3), input_at(b.root, 4)) if centers else (None, input_at(b.root, 3))
    )
    total = plus(b, b.Add(x, operand(b.root, 1)), bias)
    return [normalize(b, total, operand(b.root, 2), beta, centers), None, None, total]


def normalize(
    b: Builder, x: Value, gamma: Value, beta: Value | None, centers: bool = True
) -> Value:
    """Normalize the last axis with the root's epsilon, in one node if the opset has one."""
    epsilon = attribute(b.root, "epsilon", 1e-12)
    op_type = "LayerNormalization" if centers else "RMSNormalization"
    if b.opset >= _FIRST_OPSET[op_type]:
        return b.op(op_type, x, gamma, beta, epsilon=epsilon)
    normal, _, _ = _standardize(b, x, [-1], epsilon, centers)
    return _affine(b, normal, gamma, beta)


def _standardize(
    b: Builder, x: Value, axes: Sequence[int], epsilon: float, centers: bool
) -> tuple[Value, Value | None, Value]:
    """`x` at unit variance, its mean, and its standard deviation."""
    if x.dtype != DataType.DOUBLE:
        x = b.cast(x, FLOAT)
    mean = b.ReduceMean(x, axes=list(axes)) if centers else None
    offset = x if mean is None else b.Sub(x, mean)
    deviation = b.Sqrt(b.Add(b.ReduceMean(b.Pow(offset, 2), axes=list(axes)), epsilon))
    return b.Div(offset, deviation), mean, deviation


def _affine(b: Builder, normal: Value, gamma: Value, beta: Value | None) -> Value:
    scaled = plus(b, b.Mul(normal, b.cast(gamma, normal.dtype or FLOAT)), beta)
    return b.cast(scaled, gamma.dtype or FLOAT)
