"""The forms that onnxruntime's CPU kernels run fastest, for dynamic quantization and float."""

from qpasses.rewrite import steps_in
from qpasses_rules.fusion import (
    activations,
    attention,
    convolutions,
    layout,
    normalization,
    projections,
    residuals,
)

FUSION = steps_in(
    projections, convolutions, layout, attention, normalization, activations, residuals
)
