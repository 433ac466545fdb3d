"""The one fusion that onnxruntime makes to its own cost."""

from onnx_ir import Value

from qpasses.graph.operators import operand
from qpasses.ops import MICROSOFT
from qpasses.rewrite import EXACT, ONE_STEP, Builder, Dequantized, any_of, require, rule
from qpasses.rewrite.steps import Replacement
from qpasses_rules.lowering.qlinear import lower_qlinear_softmax
from qpasses_rules.targets.onnxruntime.analysis.node_units import EIGHT_BIT


@rule(
    lambda op, x: op.QuantizeLinear(op.Softmax(x), _allow_other_inputs=True),
    lambda op, x: op.QuantizeLinear(op.Softmax(x), _allow_other_inputs=True, _domain=MICROSOFT),
    numerics=EXACT,
)
def keep_softmax_in_float(b: Builder, x: Dequantized) -> Value:
    """Part a Softmax from its quantizer with an Abs, which changes no probability.

    onnxruntime would fuse the node unit into QLinearSoftmax, a scalar loop that is several times
    slower than the float kernel with its conversions, and that rounds differently.
    """
    require(x.codes.dtype in EIGHT_BIT, "the codes are not 8-bit integers")
    return b.like_root(b.Abs(operand(b.root)), *b.root.inputs[1:])


@rule(any_of(f"{MICROSOFT}.QLinearSoftmax"), numerics=ONE_STEP)
def unfuse_qlinear_softmax(b: Builder) -> Replacement:
    """Run a QLinearSoftmax as Softmax between DQ and Q, which is several times quicker."""
    return lower_qlinear_softmax.function(b)
