"""The `onnxruntime` target, with ARM's choice of signs."""

from dataclasses import replace

from qpasses_rules.targets.onnxruntime.kernels.pairing import choose_weight_signedness
from qpasses_rules.targets.onnxruntime.node_units.depthwise import keep_depthwise_conv_in_float
from qpasses_rules.targets.onnxruntime.node_units.unsigned import activations_to_uint8
from qpasses_rules.targets.onnxruntime.target import ONNXRUNTIME
from qpasses_rules.targets.onnxruntime_arm.signed import (
    activations_to_int8,
    inner_activations_to_uint8,
)

# No ARM kernel saturates, and its depthwise kernels have other limits.
_FOR_X86_KERNELS = (choose_weight_signedness, keep_depthwise_conv_in_float)

# Some shared rules need uint8, so the signs are chosen once they are done.
ONNXRUNTIME_ARM = replace(
    ONNXRUNTIME,
    name="onnxruntime-arm",
    summary="for onnxruntime on ARM, whose quickest kernels take int8; by its source, not timed",
    stages=[
        [inner_activations_to_uint8 if step is activations_to_uint8 else step for step in stage]
        for stage in ONNXRUNTIME.keeping(lambda step: step not in _FOR_X86_KERNELS).stages
    ],
    afterwards=[activations_to_int8],
    check_deployed=False,  # Its fusions are those of another processor.
)
