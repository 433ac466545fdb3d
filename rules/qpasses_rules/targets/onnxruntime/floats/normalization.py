"""Layer and instance normalization."""

from collections.abc import Sequence

from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import input_at, operand
from qpasses.graph.structure import use_count
from qpasses.ops import MICROSOFT
from qpasses.rewrite import ROUNDING, Builder, Const, Pattern, any_of, either, known, require, rule
from qpasses_rules.common.biases import plus
from qpasses_rules.common.numbers import is_number
from qpasses_rules.lowering.normalization import normalize
from qpasses_rules.targets.onnxruntime.channels import Channels


@rule(any_of(f"{MICROSOFT}.SkipLayerNormalization"), numerics=ROUNDING)
def split_skip_layer_norm(b: Builder, x: Value) -> Sequence[Value | None]:
    """Replace SkipLayerNormalization by a sum and a LayerNormalization, whose kernel is vectorized.

    The sum is a Sum, as onnxruntime would fuse an Add back. The bias goes on the first operand,
    where a fused integer matmul can take it. The gain is not worth a different length of output,
    as a speech model would give if one of its rounded durations moved.
    """
    require(x.dtype == DataType.FLOAT, "the type is not float32")
    require(not _reaches(b.root, "Round", "Ceil"), "the result is rounded to whole numbers later")
    skip, gamma = operand(b.root, 1), operand(b.root, 2)
    total = b.Sum(plus(b, x, input_at(b.root, 4)), skip)
    return [normalize(b, total, gamma, input_at(b.root, 3)), None, None, total]


def _reaches(start: Node, *op_types: str) -> bool:
    """Whether the node's values, and not just their shapes, flow into one of these operators."""
    pending, seen = [start], {start}
    while pending:
        readers = {node for node in pending.pop().successors() if node.op_type != "Shape"} - seen
        if any(node.op_type in op_types for node in readers):
            return True
        seen |= readers
        pending += readers
    return False


def _times_reciprocal_rms(
    op: Pattern, x: Pattern, two: Pattern, epsilon: Pattern, one: Pattern
) -> Pattern:
    mean = op.ReduceMean(op.Pow(x, two), _allow_other_inputs=True)
    root = op.Sqrt(mean + epsilon, _outputs=["root"])
    return x * either(op.Reciprocal(root), one / root)


@rule(_times_reciprocal_rms, numerics=ROUNDING)
def rms_norm_as_division(b: Builder, x: Value, root: Value, one: Const | None) -> Value:
    """Divide by the root mean square instead of multiplying by its reciprocal.

    That is the spelling of RMS normalization that onnxruntime fuses into one kernel.
    """
    require(one is None or (is_number(one.value, 1) and not one.shape), "the dividend is not 1")
    return b.Div(x, root)


def _styled(op: Pattern, x: Pattern, gain: Pattern, bias: Pattern, term: Pattern) -> Pattern:
    norm = op.InstanceNormalization(x, gain, bias, _outputs=["norm"])
    return either(norm * term, norm + term)


@rule(_styled, numerics=ROUNDING)
def style_into_instance_norm(
    b: Builder, x: Value, gain: Value, bias: Value, term: Value, norm: Node
) -> Value:
    """Fold a factor or term for each channel into an InstanceNormalization.

    It need not be constant: adaptive normalization computes it from a style vector.
    """
    require(use_count(norm.outputs[0]) == 1, "the normalization has another reader")
    channels = known(Channels.second_axis_of(x), "the number of channels is unknown")
    require(channels.fit(term), "the operand is not per channel")
    vector = channels.vector(b, term)
    if b.root.op_type == "Mul":
        gain = b.Mul(gain, vector)
    return b.like(norm, x, gain, b.like_root(bias, vector))
