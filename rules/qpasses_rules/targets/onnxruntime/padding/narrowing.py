"""`--skip-padding`: cut every way by which a padded position could reach an output."""

from __future__ import annotations

from functools import partial

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import operand
from qpasses.rewrite import LOSSY, Array, Builder, Editor, graph_pass, require
from qpasses.rewrite.target import Narrowing
from qpasses_rules.targets.onnxruntime.floats import softmax
from qpasses_rules.targets.onnxruntime.floats.activations import nan_guard_as_threshold
from qpasses_rules.targets.onnxruntime.padding.attention import HIDDEN, masked_attentions
from qpasses_rules.targets.onnxruntime.padding.demand import Demand
from qpasses_rules.targets.onnxruntime.padding.layouts import Axis, Layout
from qpasses_rules.targets.onnxruntime.padding.region import Region, measures_range


@graph_pass(numerics=LOSSY, when=lambda options: options.skip_padding)
def zero_padding(editor: Editor) -> None:
    """Zero the padded positions of each output, and keep them out of ranges and of attention."""
    pending = masked_attentions(editor.model.graph, may_leak=True)
    while pending:
        region = Region.starting(pending, (), is_narrowing=True)
        reached = region.attentions if region else pending[:1]
        if region and editor.rewrite(pending[0].softmax, partial(_zero, region)):
            return  # The graph is no longer in order. The pass runs again.
        pending = [attention for attention in pending if attention not in reached]


def _zero(region: Region, b: Builder) -> list[Value]:
    b.succeeds_root = False
    region.shrink()
    nodes = [node for node in region.nodes if not region.is_zeroed(node.outputs[0])]
    outputs = [x for node in nodes for x in region.results(node) if x.is_graph_output()]
    ranges = [n for n in nodes if measures_range(n) and not region.is_zeroed(operand(n))]
    leaks = [attention.softmax for attention in region.attentions if attention.leaks]
    require(region.attentions and (outputs or ranges or leaks), "no padding can be cut off")
    demand = Demand(b, region)
    kept = demand.kept()

    def keep(layout: Layout) -> Value:
        return b.Reshape(kept, demand.shape(layout, is_mask=True))

    def copy(node: Node, first: Value) -> None:
        b.like(node, first, *node.inputs[1:])
        b.nodes[-1].name = node.name
        for old, new in zip(node.outputs, b.nodes[-1].outputs, strict=True):
            b.also_replace(old, new)

    for node in (*ranges, *leaks):
        x = operand(node)
        layout, zero = region.layouts[x], _zero_of(x)
        if node in ranges:
            copy(node, b.Mul(x, b.Cast(keep(layout), to=x.dtype)))
        else:
            keys = keep((layout[0], *[Axis()] * (len(layout) - 2), layout[-1]))
            copy(node, b.Add(x, b.Where(keys, zero, np.full_like(zero, 2 * HIDDEN))))
    for value in outputs:
        if (source := value.producer()) and value not in b.other_replacements:
            copy(source, operand(source))
        operands = keep(region.layouts[value]), b.other_replacements[value]
        b.also_replace(value, b.Where(*operands, _zero_of(value)))
        b.state(lambda real, y: np.where(real, y, y.dtype.type()), *operands, output=value)
    return []


def _zero_of(value: Value) -> Array:
    return np.zeros((), (value.dtype or DataType.FLOAT).numpy())


SKIP_PADDING = Narrowing(
    zero_padding, [nan_guard_as_threshold, softmax.softmax_in_place, softmax.fuse_softmax]
)
