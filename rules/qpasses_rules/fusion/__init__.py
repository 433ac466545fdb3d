"""The forms that onnxruntime's CPU kernels run fastest, for dynamic quantization and float."""

from qpasses.rewrite import steps_in
from qpasses_rules.fusion import attention, convolutions, elementwise, layout, projections

FUSION = steps_in(projections, convolutions, layout, attention, elementwise)
