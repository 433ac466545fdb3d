"""The forms of float operators that onnx-tensorrt's operator table and checkers rule out."""

from onnx_ir import Node

from qpasses.graph.layout import REDUCTIONS
from qpasses.graph.operators import attribute, integers, operand
from qpasses.graph.sizes import rank
from qpasses.graph.structure import use_count
from qpasses_rules.targets.shared.conditions import has_attribute, has_input, objects_to

_COORDINATE_MODES = (
    "align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn"
)  # fmt: skip


def _is_dilated(pool: Node) -> bool:
    return any(step != 1 for step in attribute(pool, "dilations", ()))


def _has_further_outputs(node: Node) -> bool:
    return any(map(use_count, node.outputs[1:]))


def _has_computed_axes(node: Node) -> bool:
    return integers(node, "axes") is None


def _resizes_unusually(resize: Node) -> bool:
    mode = attribute(resize, "coordinate_transformation_mode", "asymmetric")
    keeps_ratio = attribute(resize, "keep_aspect_ratio_policy", "stretch") != "stretch"
    return bool(mode not in _COORDINATE_MODES or keeps_ratio or attribute(resize, "antialias"))


def _is_beyond_plain_attention(attention: Node) -> bool:
    has_options = has_input(4, 5, 6)(attention) or has_attribute("softcap")(attention)
    is_flat = any(value is not None and rank(value) != 4 for value in attention.inputs[:4])
    return bool(has_options or is_flat or _has_further_outputs(attention))


RESTRICTIONS = [
    objects_to(("AveragePool", "LpPool", "MaxPool"), _is_dilated, "is dilated"),
    objects_to(("LayerNormalization", "MaxPool"), _has_further_outputs, "has further outputs"),
    objects_to((*REDUCTIONS, "Unsqueeze"), _has_computed_axes, "has axes that are not constant"),
    objects_to("Resize", _resizes_unusually, "has a mode that TensorRT lacks"),
    objects_to("Attention", _is_beyond_plain_attention, "is not 4-D, or has a cache or a softcap"),
    objects_to("LSTM", has_attribute("input_forget", "layout"), "has `input_forget` or `layout`"),
    objects_to("GridSample", lambda node: rank(operand(node)) not in (4, None), "is not 4-D"),
    objects_to("ScatterND", lambda node: attribute(node, "reduction", "none") != "none", "reduces"),
]
