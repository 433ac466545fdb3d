"""Other spellings of the single operators that OpenCV gets wrong."""

from collections.abc import Sequence

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.graph.clamps import clamp_bounds
from qpasses.graph.operators import attribute, operand, producer
from qpasses.model.interface import declare_like
from qpasses.rewrite import (
    EXACT,
    Builder,
    any_of,
    lowering,
    require,
)
from qpasses_rules.targets.shared.barriers import behind_barriers
from qpasses_rules.targets.shared.conditions import is_float, readers


@lowering(any_of("MaxPool"), numerics=EXACT)
def shield_max_pool(b: Builder, x: Value) -> Sequence[Value]:
    """Have a float MaxPool read `Max(-inf, x)`, which is `x`.

    OpenCV follows first inputs back from the pool, and if it meets a DequantizeLinear, however far
    away, expects codes. The constant ends that search.
    """
    require(x.dtype is not None and x.dtype.is_floating_point(), "the pool reads codes")
    return b.multi("MaxPool", len(b.root.outputs), b.Max(-np.inf, x), **b.root.attributes)


@lowering(lambda op, x, pads, fill: op.Pad(x, pads, fill, _allow_other_inputs=True), numerics=EXACT)
def pad_in_float(b: Builder, x: Value, pads: Value, fill: Value) -> Value:
    """Pad int8 codes as floats. OpenCV pads int8 with the wrong value when that is negative."""
    require(x.dtype == DataType.INT8, "the type is not int8")
    wide, wide_fill = (b.cast(value, DataType.FLOAT) for value in (x, fill))
    return b.cast(b.like_root(wide, pads, wide_fill, *b.root.inputs[3:]), DataType.INT8)


@lowering(any_of("Resize"), numerics=EXACT)
def state_resize_mode(b: Builder) -> Value:
    """Write out the default mode of a Resize, without which OpenCV refuses it."""
    require("mode" not in b.root.attributes, "the mode is given")
    return b.like_root(*b.root.inputs, mode="nearest")


def has_inverted_bounds(clip: Node) -> bool:
    low, high = clamp_bounds(clip) or (0, 0)
    return low > high


@lowering(any_of("Clip"), numerics=EXACT)
def clip_by_max_and_min(b: Builder, x: Value) -> Value:
    """Write a Clip as Max and Min. OpenCV refuses one whose least value is above its greatest."""
    require(has_inverted_bounds(b.root), "the bounds are not known to be inverted")
    low, high = clamp_bounds(b.root) or (0, 0)
    return b.Min(b.Max(x, low), high)


def writes_an_output(loop: Node) -> bool:
    return any(result.is_graph_output() for result in loop.outputs)


@lowering(any_of("Loop"), numerics=EXACT)
def copy_loop_results(b: Builder) -> Sequence[Value]:
    """Pass the outputs that a Loop writes through `Max(-inf, x)`. OpenCV has no buffer for them."""
    outputs = [result for result in b.root.outputs if result.is_graph_output()]
    require(outputs and all(map(is_float, outputs)), "it writes no outputs that are all float")
    body = attribute(b.root, "body")
    declare_like(copy := body.clone(allow_outer_scope_values=True), body)
    results = b.multi("Loop", len(b.root.outputs), *b.root.inputs, body=copy)
    pairs = zip(b.root.outputs, results, strict=True)
    return [b.Max(-np.inf, new) if old in outputs else new for old, new in pairs]


def is_tanh_of_a_cubic(tanh: Node) -> bool:
    """Tell whether this is the Tanh of a GELU whose cube is written as products, as JAX does."""
    scaled = producer(operand(tanh), "Mul")
    sums = _sources([scaled] if scaled else [], "Add")
    return bool(_sources(_sources(sums, "Mul"), "Mul") and readers(tanh, "Add"))


@lowering(any_of("Tanh"), numerics=EXACT)
def shield_gelu_tanh(b: Builder) -> Sequence[Value]:
    """Have the Tanh of a GELU read `Max(-inf, x)`. OpenCV crashes as it tries to fuse the whole."""
    require(is_tanh_of_a_cubic(b.root), "it is not part of a GELU with a cube of products")
    return behind_barriers(b)


def _sources(nodes: Sequence[Node], op_type: str) -> list[Node]:
    return [source for node in nodes for x in node.inputs if (source := producer(x, op_type))]
