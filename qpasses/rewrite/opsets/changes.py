"""The operators that an opset redefined, and how each says the same thing afterwards.

Every other new version only adds types, or attributes whose defaults keep the old meaning.
An adapter reads `b.root` as the opset before defined it, and gives None if it may stay as it is.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from qpasses.graph.constants import Const
from qpasses.graph.layout import REDUCTIONS
from qpasses.graph.operators import attribute, input_at, operand
from qpasses.graph.sizes import dims, static_size
from qpasses.rewrite.builder import Builder
from qpasses.rewrite.opsets.softmax import softmax_from
from qpasses.rewrite.refusal import Refusal, known, require
from qpasses.rewrite.steps import Replacement

Adapter: TypeAlias = Callable[[Builder], Replacement | None]

CHANGES: dict[int, dict[str, Adapter]] = defaultdict(dict)
"""By the opset that made the change, then by operator."""

ROUND_DIFFERENTLY = frozenset({(19, "AveragePool")})
"""The definition is the same, but onnxruntime's kernel is another."""


def _changed(opset: int, *op_types: str) -> Callable[[Adapter], Adapter]:
    def register(adapter: Adapter) -> Adapter:
        CHANGES[opset].update(dict.fromkeys(op_types, adapter))
        return adapter

    return register


def _restated(b: Builder, **changes: Any) -> Replacement:
    """Build the root again. The builder makes an input of each attribute that became one."""
    stated = {name: attr.value for name, attr in b.root.attributes.items()}
    return b.multi(b.root.op_type, len(b.root.outputs), *b.root.inputs, **stated | changes)


@_changed(10, "Slice")
@_changed(13, "ReduceSum", "Split", "Squeeze", "Unsqueeze")
@_changed(18, *(name for name in REDUCTIONS if name != "ReduceSum"))
def _lists_become_inputs(b: Builder) -> Replacement | None:
    lists = [attr for attr in b.root.attributes.values() if attr.type == ir.AttributeType.INTS]
    return (
        _restated(b, **{attr.name: list(attr.value) or None for attr in lists}) if lists else None
    )


@_changed(9, "BatchNormalization")
def _spatial_is_implied(b: Builder) -> Replacement | None:
    require(attribute(b.root, "spatial"), "it has statistics for each position")
    return _restated(b, spatial=None) if "spatial" in b.root.attributes else None


@_changed(9, "Scan")
def _scan_loses_its_batch_axis(b: Builder) -> None:
    raise Refusal("later opsets have no Scan over a batch")


@_changed(9, "Upsample")
def _scales_become_an_input(b: Builder) -> Replacement:
    return _restated(b)


@_changed(10, "Upsample")
def _upsample_becomes_resize(b: Builder) -> Replacement:
    return b.Resize(*b.root.inputs, **b.root.attributes)


@_changed(10, "TopK")
def _k_becomes_an_input(b: Builder) -> Replacement:
    return _restated(b, k=None, K=[attribute(b.root, "k")])


@_changed(10, "Dropout")
def _mask_becomes_boolean(b: Builder) -> Replacement | None:
    return operand(b.root) if len(b.root.outputs) > 1 else None


@_changed(11, "Clip")
def _bounds_become_inputs(b: Builder) -> Replacement:
    # An absent bound is the largest float32, whatever the type.
    is_double = operand(b.root).dtype == ir.DataType.DOUBLE
    with np.errstate(over="ignore"):
        return _restated(b, **{end: attribute(b.root, end) for end in ("min", "max") if is_double})


@_changed(11, "Pad")
def _pads_become_inputs(b: Builder) -> Replacement:
    return _restated(b, value=None, constant_value=attribute(b.root, "value") or None)


@_changed(11, "Scatter")
def _scatter_is_renamed(b: Builder) -> Replacement:
    return b.ScatterElements(*b.root.inputs, **b.root.attributes)


@_changed(11, "Resize")
def _resize_states_its_coordinates(b: Builder) -> Replacement:
    """State the old rounding: to the pixel below on an axis that grows, else the one above."""
    x, scales, mode = operand(b.root), operand(b.root, 1), attribute(b.root, "mode")

    def resize(image: ir.Value, factors: ir.Value, nearest: str | None) -> ir.Value:
        return b.Resize(
            image,
            np.zeros(0, np.float32),
            factors,
            mode=mode,
            nearest_mode=nearest,
            coordinate_transformation_mode="asymmetric",
        )

    if mode != "nearest":
        return resize(x, scales, None)
    constant = Const.of(scales)
    if constant and (constant.array >= 1).all():
        return resize(x, scales, "floor")
    return resize(resize(x, b.Min(scales, 1.0), "ceil"), b.Max(scales, 1.0), "floor")


@_changed(12, "Dropout")
def _ratio_becomes_an_input(b: Builder) -> Replacement | None:
    return _restated(b) if "ratio" in b.root.attributes else None


@_changed(13, "Hardmax", "LogSoftmax", "Softmax")
def _softmax_keeps_flattening(b: Builder) -> Replacement:
    return softmax_from(b, b.root.op_type, operand(b.root), attribute(b.root, "axis"))


@_changed(13, "Resize")
def _empty_inputs_become_absent(b: Builder) -> Replacement | None:
    mode = attribute(b.root, "coordinate_transformation_mode")
    require(mode != "tf_half_pixel_for_nn", "later opsets have no tf_half_pixel_for_nn")
    x, roi, scales, sizes = (input_at(b.root, position) for position in range(4))
    roi = roi if mode == "tf_crop_and_resize" else None
    return b.like_root(x, roi, scales if dims(sizes) == (0,) or sizes is None else None, sizes)


@_changed(14, "BatchNormalization")
def _training_is_an_attribute(b: Builder) -> None:
    require(len(b.root.outputs) == 1, "it computes statistics for training")


@_changed(16, "RoiAlign")
def _boxes_stay_unshifted(b: Builder) -> Replacement:
    return _restated(b, coordinate_transformation_mode="output_half_pixel")


@_changed(18, "Split")
def _equal_parts_are_counted(b: Builder) -> Replacement | None:
    return None if input_at(b.root, 1) else _restated(b, num_outputs=len(b.root.outputs))


@_changed(19, "AveragePool")
def _sums_in_another_order(b: Builder) -> Replacement:
    require(not b.options.exact, "onnxruntime rounds it differently there, which --exact forbids")
    return _restated(b)


@_changed(20, "DFT")
def _axis_becomes_an_input(b: Builder) -> Replacement:
    return _restated(b, axis=attribute(b.root, "axis"))


@_changed(20, "GridSample")
def _modes_are_renamed(b: Builder) -> Replacement:
    return _restated(b, mode=attribute(b.root, "mode").removeprefix("bi"))


@_changed(21, "GroupNormalization")
def _scale_is_per_channel(b: Builder) -> Replacement:
    x, groups = operand(b.root), attribute(b.root, "num_groups")
    count = known(static_size(x, 1), "its channels are unknown")
    group_of = np.arange(count) // (count // groups)
    return b.like_root(x, *(b.Gather(per_group, group_of) for per_group in b.root.inputs[1:]))


@_changed(23, "QuantizeLinear")
def _division_stays_float32(b: Builder) -> Replacement | None:
    """Keep dividing in float32. The scale's own type, if float16, would change codes."""
    is_float32 = operand(b.root, 1).dtype == ir.DataType.FLOAT
    return None if is_float32 else _restated(b, precision=ir.DataType.FLOAT)
