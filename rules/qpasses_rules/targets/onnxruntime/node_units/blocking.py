"""Stop the fusions that onnxruntime gets wrong. It looks for them only around a Q or DQ."""

from collections.abc import Hashable, Set
from functools import partial

from onnx_ir import DataType, Model, Node, Value

from qpasses.graph.operators import operand, operator
from qpasses.graph.quantization import QUANTIZE
from qpasses.rewrite import EXACT, Builder, Dequantized, Editor, graph_pass, require, rule
from qpasses_rules.lowering.quantizers import lower_dequantize, lower_quantize
from qpasses_rules.targets.onnxruntime.analysis.hazards import hazards
from qpasses_rules.targets.onnxruntime.analysis.node_units import (
    EIGHT_BIT,
    bias_of,
    has_kernel_bias,
    has_kernel_layout,
    quantizer,
)
from qpasses_rules.targets.onnxruntime.node_units.operands import LAYERS, any_layer, in_arithmetic


@rule(any_layer(*LAYERS), numerics=EXACT)
def part_unsound_unit(b: Builder, x: Dequantized, w: Dequantized) -> Value:
    """Keep onnxruntime from fusing a layer that its integer kernels would get wrong.

    Without always checking, it takes activations to have one scale, a vector of weight scales to
    run along the output channels, and a Gemm's bias to be in steps of the sums. Dequantized by
    arithmetic, the operands form no Q/DQ node unit.
    """
    require({x.codes.dtype, w.codes.dtype} <= {*EIGHT_BIT}, "the codes are not 8-bit integers")
    result = quantizer(b.root.outputs[0]) if b.root.op_type == "Conv" else None
    is_laid_out = has_kernel_layout(b.root) and (result is None or result.params.per_tensor)
    require(not is_laid_out or _has_misscaled_bias(b.root), "the unit is sound")
    return b.like_root(in_arithmetic(b, x), in_arithmetic(b, w), *b.root.inputs[2:])


def _has_misscaled_bias(node: Node) -> bool:
    """Only Conv checks the scale. Scales that callers give cannot be judged."""
    operands = list(map(Dequantized.of, (*node.inputs[:2], bias_of(node))))
    is_known = all(real and real.params.constant_scale is not None for real in operands)
    is_int32 = operands[2] is not None and operands[2].codes.dtype == DataType.INT32
    return node.op_type != "Conv" and is_known and is_int32 and not has_kernel_bias(node)


def _hazards_as_given(model: Model) -> Set[Hashable]:
    return {hazard.identity for hazard in hazards(model.graph)} - {None}


@graph_pass(numerics=EXACT, survey=_hazards_as_given)
def part_new_hazards(editor: Editor, accepted: Set[Hashable]) -> None:
    """Spell out a quantizer around which onnxruntime would newly lose accuracy, or would fail.

    Its optimizer merges two different pairs, quantizes what is float between two quantizers, and
    drops a clamp before a negative scale. Where the given model let it, it still may, since that
    is quicker. Where only other rewrites have cleared the way, it is stopped.
    """
    for node, identity in hazards(editor.model.graph):
        if identity not in accepted and node.graph is not None:
            lower = lower_quantize if operator(node) in QUANTIZE else lower_dequantize
            editor.rewrite(node, partial(lower.function, x=operand(node)))
