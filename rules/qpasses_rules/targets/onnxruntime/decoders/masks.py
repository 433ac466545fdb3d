"""The attention mask, which every layer would otherwise prepare for itself."""

from onnx_ir import Node, Value

from qpasses.graph.structure import use_count
from qpasses.rewrite import EXACT, Builder, Pattern, require, rule
from qpasses_rules.common.numbers import once, scalar


def _bias_of_part(op: Pattern, mask: Pattern) -> Pattern:
    part = once(op.Slice(mask, _allow_other_inputs=True, _outputs=["cut"]))
    return op.Where(part, scalar(name="seen"), scalar(name="hidden"))


@rule(_bias_of_part, numerics=EXACT)
def mask_to_bias_before_slice(
    b: Builder, mask: Value, cut: Node, seen: Value, hidden: Value
) -> Value:
    """Turn a boolean mask into numbers once, ahead of the Slice that each layer takes of it."""
    require(use_count(mask) > 1, "no other layer reads the mask")
    return b.like(cut, b.Where(mask, seen, hidden), *cut.inputs[1:])
