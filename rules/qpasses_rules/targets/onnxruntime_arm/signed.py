"""Store activations as int8, which onnxruntime's quickest kernels take on ARM.

In its source, `QDQIsInt8Allowed` holds only on ARM, so int8 Q/DQ node units are fused as they are.
MLAS has a symmetric GEMM (`MlasSymmQgemmPackBSize`) for signed activations alone, and its
dot-product convolution must first shift unsigned ones (`MlasConvSymU8DispatchDot`).
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnx_ir import Node

from qpasses.graph.operators import definition, operand, producer
from qpasses.graph.quantization import DEQUANTIZE, QUANTIZE
from qpasses.ops import Trait
from qpasses.rewrite import EXACT, Const, Dequantized, Editor, graph_pass
from qpasses_rules.qdq.recoding import node_order, recode
from qpasses_rules.qdq.regions import Region, regions
from qpasses_rules.qdq.signedness import FLIP, INT8, UINT8
from qpasses_rules.targets.onnxruntime.analysis.node_units import eventual_quantizer
from qpasses_rules.targets.onnxruntime.node_units.unsigned import activations_to_uint8


@graph_pass(numerics=EXACT)
def inner_activations_to_uint8(editor: Editor) -> None:
    """Store int8 activations as uint8 where a Conv has no quantizer after it.

    The rules that give such a layer an integer kernel need uint8. Otherwise int8 stays, as it does
    where the model takes or gives int8 codes, which would have to be converted on every run.
    """
    graph = editor.model.graph
    has_unfused_conv = any(
        node.op_type == "Conv"
        and Dequantized.of(operand(node))
        and not eventual_quantizer(node.outputs[0])
        for node in editor.nodes()
    )
    if has_unfused_conv and all(value.dtype != INT8 for value in (*graph.inputs, *graph.outputs)):
        activations_to_uint8.function(editor)


@graph_pass(numerics=EXACT)
def activations_to_int8(editor: Editor) -> None:
    """Store uint8 activations as int8, with the weights that they meet.

    A node unit is fused only if its operands and result have one type. So tensors that meet in one
    change together, and none does if one of them must stay uint8, as a model's input must.
    """
    order = node_order(editor)
    for group, nodes in _groups(list(regions(order, UINT8))):
        has_layer = any(definition(node).has(Trait.CONVOLUTION | Trait.MATMUL) for node in nodes)
        has_activation = any(region.nodes(*QUANTIZE) for region in group)
        if has_layer and has_activation and all(_can_change(editor, region) for region in group):
            for region in group:
                recode(editor, region, order, FLIP)


def _can_change(editor: Editor, region: Region) -> bool:
    is_fixed = all(point is None or Const.of(point) for point in region.zero_points())
    return is_fixed and not region.border and not any(map(editor.is_kept, region.ties))


def _groups(found: Sequence[Region]) -> Iterator[tuple[list[Region], list[Node]]]:
    """Join the regions that meet at a node; give each group with those nodes."""
    from networkx.utils import UnionFind  # Late, since every run loads this module.

    joined: UnionFind[object] = UnionFind()
    for region in found:
        joined.union(region, *_neighbours(region))
    groups: dict[object, list[Region]] = {}
    for region in found:
        groups.setdefault(joined[region], []).append(region)
    for group in groups.values():
        yield group, [node for region in group for node in _neighbours(region)]


def _neighbours(region: Region) -> Iterator[Node]:
    """Give the region's nodes, and the float operators on the far side of its quantizers."""
    yield from region.ties
    for dequantize in region.nodes(*DEQUANTIZE):
        yield from dequantize.outputs[0].consumers()
    for quantize in region.nodes(*QUANTIZE):
        real = operand(quantize)
        # onnxruntime folds a clamp into the quantizer, and a bias into its MatMul.
        while step := producer(real, "Clip", "Relu"):
            real = operand(step)
        if step := real.producer():
            yield step
            yield from filter(
                None, (producer(x, "MatMul") for x in step.inputs if step.op_type == "Add")
            )
